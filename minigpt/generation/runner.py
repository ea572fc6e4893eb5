"""Run one forward pass over the new tokens of several sequences, using their KV cache."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from minigpt.generation.capture import is_capturable
from minigpt.model.batch import Batch
from minigpt.model.context import ForwardContext
from minigpt.model.forward import compute_logits
from minigpt.model.kv_cache import KVCache
from minigpt.model.params import Params
from minigpt.ops.arrays import Array

MAX_CAPTURED_STEPS = 16  # each holds its own activations


class Chunk(NamedTuple):
    """The new tokens of one sequence."""

    slot: int
    start: int  # the position of the first token
    tokens: list[int]
    logit_count: int  # how many of the last tokens need logits


class CapturedStep(NamedTuple):
    params: Params  # referenced so that its id stays unique
    inputs: Array
    replay: Callable[[], Array]


class ModelRunner:
    """Owns the KV cache, and the decode steps that the backend has captured."""

    def __init__(self, ctx: ForwardContext, slot_count: int, capacity: int, kv_dtype: DTypeLike) -> None:
        self.ctx, self.ops = ctx, ctx.ops
        host_layers = ctx.hooks.pattern_layers if ctx.hooks else ()
        self.cache = KVCache(ctx.ops, ctx.config, slot_count, capacity, kv_dtype, host_layers)
        self._captured_steps: dict[tuple[int, int, int], CapturedStep] = {}

    def run_forward(self, params: Params, chunks: list[Chunk], capture: bool = True) -> Array:
        """Run the model on `chunks`, and return logits that are valid until the next call.  -> (Σ logit_count, V)"""
        ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        logit_indices: list[int] = []
        offsets = [0]
        for slot, start, tokens, logit_count in chunks:
            ids += tokens
            positions += range(start, start + len(tokens))
            slots += [slot] * len(tokens)
            logit_indices += range(len(ids) - logit_count, len(ids))
            offsets.append(len(ids))
        inputs = self.ops.from_numpy(np.array(ids + positions + slots + offsets, np.int32))  # one transfer
        if len(logit_indices) < len(ids):
            indices = self.ops.from_numpy(np.array(logit_indices, np.int32))
            return compute_logits(self.ctx, params, self._unpack_batch(inputs, len(ids), indices))
        if not capture or self.ctx.hooks is not None:  # a replay would skip the hooks
            return compute_logits(self.ctx, params, self._unpack_batch(inputs, len(ids)))
        return self._run_decode_step(params, inputs, len(ids))

    def _unpack_batch(self, inputs: Array, token_count: int, logit_indices: Array | None = None) -> Batch:
        ids, positions, slots = inputs[: 3 * token_count].reshape(3, token_count)
        return Batch(ids, positions, inputs[3 * token_count :], token_count, logit_indices, self.cache, slots)

    def _run_decode_step(self, params: Params, inputs: Array, token_count: int) -> Array:
        """Run a decode step on `inputs`. The first call per `token_count` is captured, and later calls replay it."""
        key = id(params), token_count, len(inputs)
        if step := self._captured_steps.get(key):
            step.inputs[...] = inputs
            return step.replay()
        batch = self._unpack_batch(inputs, token_count)
        replay: Callable[[], Array] = partial(compute_logits, self.ctx, params, batch)
        if is_capturable(self.ctx, params, batch):
            replay = self.ops.capture(replay)
        if len(self._captured_steps) == MAX_CAPTURED_STEPS:
            del self._captured_steps[next(iter(self._captured_steps))]
        self._captured_steps[key] = CapturedStep(params, inputs, replay)
        return replay()

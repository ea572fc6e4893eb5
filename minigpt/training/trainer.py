"""One optimisation step: accumulate a batch's gradient, clip it, and apply the AdamW update."""

import fnmatch
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from minigpt.api import Model
from minigpt.errors import MiniGPTError
from minigpt.model.buffer import ParamBuffer, generalise_name
from minigpt.model.context import DropoutState, ForwardContext
from minigpt.model.loss import backpropagate_cross_entropy, create_next_token_examples
from minigpt.model.variant import check_training_code
from minigpt.ops.adam import AdamStep
from minigpt.ops.arrays import Array
from minigpt.ops.randomness import derive_key
from minigpt.training.process_group import SINGLE_PROCESS, ProcessGroup
from minigpt.validation import validate_float, validate_integer

EPSILON = 1e-8


class ParameterGroup(NamedTuple):
    """A flat array of trainable parameters, with their gradients and AdamW's two moments."""

    values: Array
    grads: Array
    mean: Array
    mean_square: Array
    decayed_count: int  # weight decay applies to values[:decayed_count]
    is_in_model: bool  # whether `model.save` stores the values


class Trainer:
    """AdamW on a model's weights, which are updated in place. `learning_rate` may be changed between steps.

    `step` trains on next-token prediction. Any other loss runs the model with `params`, adds its gradient to `grads`,
    and then calls `apply_gradients`. Parameters whose names match a glob pattern in `freeze` are not trained.
    """

    def __init__(
        self,
        model: Model,
        learning_rate: float = 1e-4,
        betas: Sequence[float] = (0.9, 0.95),
        weight_decay: float = 0.1,
        clip: float | None = 1.0,
        *,
        seed: int = 0,
        freeze: str | Iterable[str] = (),
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        if not isinstance(model, Model):
            raise MiniGPTError(f"Trainer needs a model from minigpt.load or minigpt.create, not {type(model).__name__}")
        self.learning_rate = validate_float("learning_rate", learning_rate, lambda rate: rate >= 0, "of at least 0")
        self.betas = validate_betas(betas)
        self.weight_decay = validate_float("weight_decay", weight_decay, lambda decay: decay >= 0, "of at least 0")
        self.clip = validate_float("clip", 0 if clip is None else clip, lambda norm: norm >= 0, "of at least 0")
        self.seed = validate_integer("seed", seed, minimum=0)
        self.model, self.ops, self.process_group = model, model.ops, process_group
        self.params = model.get_training_params()
        frozen = match_frozen_names(freeze, list(model.weights.named))
        check_training_code(self.ops, model.config)
        model.quantised_params.clear_entries()  # the first update would make them stale
        grads = ParamBuffer(self.ops, model.config, model.precision_config.weight_dtype, frozen)
        self.grads = grads.params
        self.parameter_groups: dict[str, ParameterGroup] = {}
        self._add_model_groups(model.weights, grads)
        self.update_count = 0
        self.grad_norm = 0.0  # of the latest update, before clipping

    def step(self, *batches: Any) -> float:
        """Run one optimisation step on a (B, T + 1) batch of ids, and return the cross-entropy before the update.

        The gradients of several batches, of any shapes, are accumulated with equal weight on every target.
        """
        if not batches:
            raise MiniGPTError("step needs at least one batch of token ids, but got none")
        batches = tuple(map(self.model.validate_training_batch, batches))
        target_count = sum(batch[:, 1:].size for batch in batches)
        loss, first_token = 0.0, 0
        try:
            for batch in batches:
                loss += self.accumulate_gradients(batch, 1 / target_count, first_token)
                first_token += batch[:, 1:].size
        except BaseException:  # a partial gradient must not reach the next step
            self._zero_gradients()
            raise
        self.apply_gradients()
        return loss

    def accumulate_gradients(self, batch: Array, weights: float | Array, first_token: int = 0) -> float:
        """Accumulate the gradient of -Σ `weights` · log p(target) over `batch`, and return that loss.

        `batch` is (B, T + 1), and `weights` a scalar or (B, T). Every rank passes the same `batch`, and computes its
        own shard of the rows.
        """
        shard, loss = self.process_group.get_shard(len(batch)), 0.0
        if shard.start < shard.stop:
            ctx = self._create_context(first_token + shard.start * (batch.shape[1] - 1))
            examples = create_next_token_examples(batch[shard])
            shard_weights = np.broadcast_to(weights, batch[:, 1:].shape)[shard].ravel()
            loss = backpropagate_cross_entropy(ctx, self.params, examples, shard_weights, self.grads)
        return self.process_group.all_reduce_scalar(loss)

    def apply_gradients(self) -> None:
        """All-reduce the accumulated gradient, clip it, apply the AdamW update, and zero the gradient."""
        ops, groups = self.ops, self.parameter_groups.values()
        for group in groups:
            self.process_group.all_reduce(ops, group.grads)
        self.grad_norm = math.sqrt(sum(ops.squared_norm(group.grads) for group in groups))
        if not math.isfinite(self.grad_norm):
            self._zero_gradients()
            raise MiniGPTError(
                f"the gradient is not finite at step {self.update_count + 1}, so the weights were not updated: "
                f"reduce learning_rate (currently {self.learning_rate:g})"
            )
        scale = min(self.clip / (self.grad_norm + 1e-6), 1.0) if self.clip else 1.0
        self.update_count += 1
        for group in groups:
            for span, decay in (slice(group.decayed_count), self.weight_decay), (slice(group.decayed_count, None), 0.0):
                if group.values[span].size:
                    step = AdamStep(self.update_count, float(self.learning_rate), *self.betas, EPSILON, decay, scale)
                    ops.adamw(group.values[span], group.grads[span], group.mean[span], group.mean_square[span], step)
        self.model.weights.version += 1

    def add_parameter_group(self, name: str, parameter: Array) -> Array:
        """Register the non-model `parameter` as `name` for training and checkpointing. Return its gradient buffer."""
        assert name not in self.parameter_groups
        assert parameter.flags.c_contiguous
        grads = self.ops.zeros(parameter.shape, parameter.dtype)
        decayed_count = parameter.size if parameter.ndim >= 2 else 0
        self._add_group(name, parameter.reshape(-1), grads.reshape(-1), decayed_count, is_in_model=False)
        return grads

    def _add_model_groups(self, weights: ParamBuffer, grads: ParamBuffer) -> None:
        """Add a group per contiguous range of trainable `weights`: a single group, unless some are frozen."""
        for is_trainable, run in groupby(weights.spans, key=grads.spans.__contains__):
            names = list(run)
            if is_trainable:
                start, stop = weights.spans[names[0]].start, weights.spans[names[-1]].stop
                run_grads = grads.flat[grads.spans[names[0]].start : grads.spans[names[-1]].stop]
                decayed_count = max(min(weights.decayed_count, stop) - start, 0)
                name = "model" if start == 0 else f"model.{names[0]}"
                self._add_group(name, weights.flat[start:stop], run_grads, decayed_count, is_in_model=True)

    def _add_group(self, name: str, values: Array, grads: Array, decayed_count: int, is_in_model: bool) -> None:
        mean, mean_square = (self.ops.zeros(values.size, values.dtype) for _ in range(2))
        self.parameter_groups[name] = ParameterGroup(values, grads, mean, mean_square, decayed_count, is_in_model)

    def _create_context(self, first_token: int) -> ForwardContext:
        """Return a `ForwardContext` with this step's dropout state. `first_token` is the token offset in the step."""
        ctx = self.model.create_training_context(requires_grad=True)
        if not ctx.config.dropout:
            return ctx
        return replace(ctx, dropout=DropoutState(derive_key(self.seed, self.update_count), first_token))

    def _zero_gradients(self) -> None:
        for group in self.parameter_groups.values():
            group.grads[...] = 0


def match_frozen_names(freeze: Any, names: list[str]) -> set[str]:
    """Return the `names` that match the glob patterns in `freeze`. Raise if a pattern has no match."""
    frozen: set[str] = set()
    for pattern in freeze if isinstance(freeze, Iterable) and not isinstance(freeze, str) else [freeze]:
        matches = fnmatch.filter(names, pattern) if isinstance(pattern, str) else []
        if not matches:
            valid_names = ", ".join(dict.fromkeys(map(generalise_name, names)))
            raise MiniGPTError(f"freeze pattern {pattern!r} matches no parameter: the names are {valid_names}")
        frozen.update(matches)
    if len(frozen) == len(names):
        raise MiniGPTError(f"freeze={freeze!r} matches every parameter, so nothing would be trained")
    return frozen


def validate_betas(betas: Any) -> tuple[float, float]:
    if not isinstance(betas, tuple | list) or len(betas) != 2:
        raise MiniGPTError(f"betas must be two numbers, not {betas!r}")
    first, second = (validate_float("each of betas", beta, lambda b: 0 <= b < 1, "from 0 to below 1") for beta in betas)
    return first, second

"""Attention heads: attention patterns, zero ablation and induction scores."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from minigpt.api import Model, Prompt
from minigpt.errors import MiniGPTError
from minigpt.interpret.predictions import get_vocab_size, surprise
from minigpt.model.hooks import HookFunction
from minigpt.ops.arrays import Array
from minigpt.validation import validate_index, validate_integer

ProgressWrapper = Callable[[list[Any]], Iterable[Any]]  # iterates over a list of tasks, like rich.progress.track


def attention_maps(model: Model, text: Prompt) -> Array:
    """Return the attention weights for `text`, indexed by [layer, head, query, key].  (n_layer, H, T, T)"""
    return np.stack(list(model.activations(model.encode_sequence(text), "blocks.*.attn.pattern").values()))


def ablation(model: Model, heads: Iterable[tuple[int, int]]) -> dict[str, HookFunction]:
    """Create a hook for `logits`, `score` or `generate` that zeroes the output of each (layer, head) in `heads`."""
    heads_by_hook_name: dict[str, list[int]] = {}
    for pair in heads:
        if np.shape(pair) != (2,):
            raise MiniGPTError(f"heads must be a list of (layer, head) pairs, but it contains {pair!r}")
        layer = validate_index("layer", pair[0], model.config.n_layer)
        head = validate_index("head", pair[1], model.config.n_head)
        heads_by_hook_name.setdefault(f"blocks.{layer}.attn.z", []).append(head)

    def zero_heads(name: str, z: Array) -> None:
        z[:, :, heads_by_hook_name[name]] = 0

    return dict.fromkeys(heads_by_hook_name, zero_heads)


def ablation_costs(model: Model, text: Prompt, progress: ProgressWrapper = iter) -> Array:
    """Return the increase in the mean surprisal of `text`, in bits per token, on ablating each head.  (n_layer, H)"""
    baseline = surprise(model, text)
    if not len(baseline):
        raise MiniGPTError("text must have at least 2 tokens, not 1: the first token is not predicted")
    costs = np.empty((model.config.n_layer, model.config.n_head))
    for head in progress(list(np.ndindex(costs.shape))):
        costs[head] = np.mean(surprise(model, text, ablation(model, [head])) - baseline)
    return costs


def create_repeated_tokens(model: Model, length: int | None = None, count: int = 4, seed: int = 0) -> Array:
    """Return `count` sequences of `length` random tokens, each followed by a copy of itself.  (count, 2 · length)"""
    max_length = model.config.n_positions // 2
    length = validate_integer("length", min(32, max_length) if length is None else length, minimum=2)
    if length > max_length:
        raise MiniGPTError(f"length must be at most {max_length}, half the model's context length, not {length}")
    rng = np.random.default_rng(validate_integer("seed", seed, minimum=0))
    shape = validate_integer("count", count, minimum=1), length
    return np.tile(rng.integers(get_vocab_size(model), size=shape, dtype=np.int32), 2)


def induction_scores(model: Model, length: int | None = None, count: int = 4, seed: int = 0) -> Array:
    """Return each head's mean attention weight from the second A to B in sequences A B ... A.  (n_layer, H)

    An induction head has a high score: it attends to B in order to copy it.
    """
    ids = create_repeated_tokens(model, length, count, seed)
    period = ids.shape[1] // 2
    query_positions = np.arange(period, 2 * period)
    key_positions = query_positions - period + 1
    patterns = model.activations(ids, "blocks.*.attn.pattern").values()
    return np.stack([pattern[:, :, query_positions, key_positions].mean(axis=(0, 2)) for pattern in patterns])

"""Hooks: every `ctx.hook` in gpt2.py can pass its activation to a user-defined callback, which may modify it.

A hook is `hook(name, x)`. It receives a NumPy array on every backend, and mutates it or returns a replacement. The
names are TransformerLens's. T counts a sequence's tokens in this pass, and S also those in the KV cache.
"""

import copy
import fnmatch
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import Any, Self

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.model.batch import Batch
from minigpt.model.config import Config
from minigpt.model.unfused import apply_attention_weights, compute_attention_weights
from minigpt.ops.arrays import Array, flatten_tokens
from minigpt.ops.attention import merge_heads, split_qkv
from minigpt.ops.backend import Backend

type HookFunction = Callable[[str, Array], Array | None]
type Hook = HookFunction | Mapping[str, HookFunction]  # for every activation, or by name pattern

BLOCK_ACTIVATIONS = (
    "resid_pre",  # (B, T, C): the residual stream before the block
    "attn.q",  # (B, T, H, D)
    "attn.k",
    "attn.v",
    "attn.pattern",  # (B, H, T, S): the attention weights
    "attn.z",  # (B, T, H, D): the heads' outputs
    "attn_out",  # (B, T, C)
    "resid_mid",
    "mlp.pre",  # (B, T, 4C): before GELU
    "mlp.post",
    "mlp_out",  # (B, T, C)
    "resid_post",
)
# The model concatenates these along the channels. Hooks get them separately, with an axis for the heads.
PER_HEAD_ACTIVATIONS = {"attn.qkv": ("attn.q", "attn.k", "attn.v"), "attn.z": ("attn.z",)}


def qualify_name(name: str, layer: int | None) -> str:
    return name if layer is None else f"blocks.{layer}.{name}"


def match_activation_names(config: Config, patterns: str | Iterable[str] = "*") -> dict[str, list[str]]:
    """Return the activation names that match each glob in `patterns`: "blocks.*.resid_post" matches one per layer."""
    block_names = [qualify_name(name, layer) for layer in range(config.n_layer) for name in BLOCK_ACTIVATIONS]
    all_names = dict.fromkeys(["embed", "pos_embed", *block_names, "ln_final"])
    matches = {}
    for pattern in patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]:
        if isinstance(pattern, str):
            matches[pattern] = [pattern] if pattern in all_names else fnmatch.filter(all_names, pattern)
        if not isinstance(pattern, str) or not matches[pattern]:
            raise MiniGPTError(
                f"no activation is named {pattern!r}: the names are embed, pos_embed, ln_final and blocks.LAYER.NAME, "
                f"with LAYER from 0 to {config.n_layer - 1} and NAME one of {', '.join(BLOCK_ACTIVATIONS)}"
            )
    return matches


class Hooks:
    """The hook functions of one call, by activation name. `bind_batch` prepares them for one forward pass."""

    batch: Batch
    called_names: set[str]
    groups: list[tuple[slice, int]]  # the rows of each call to a hook, and the B sequences of equal length in them

    def __init__(self, hook: Hook, ops: Backend, config: Config) -> None:
        self.ops, self.config = ops, config
        functions_by_pattern = hook if isinstance(hook, Mapping) else {"*": hook}
        for function in functions_by_pattern.values():
            if not callable(function):
                raise MiniGPTError(
                    f"hook must be a function of (name, x) or a dict of such functions, not a {type(function).__name__}"
                )
        self.matches = match_activation_names(config, functions_by_pattern)
        self.functions: dict[str, list[HookFunction]] = {}
        for pattern, names in self.matches.items():
            for name in names:
                self.functions.setdefault(name, []).append(functions_by_pattern[pattern])
        # These layers must materialise their attention weights.
        self.pattern_layers = {n for n in range(config.n_layer) if qualify_name("attn.pattern", n) in self.functions}

    def bind_batch(self, batch: Batch) -> Self:
        """Return a copy that splits activations into the sequences of `batch`."""
        bound = copy.copy(self)
        bound.batch = batch
        bound.called_names = set()
        offsets = self.ops.to_numpy(batch.sequence_offsets).tolist()
        sequence_count = len(offsets) - 1
        if batch.cache is None and offsets[-1] == sequence_count * batch.max_length:
            bound.groups = [(slice(None), sequence_count)]
        else:
            bound.groups = [(slice(start, end), 1) for start, end in pairwise(offsets)]
        return bound

    def check_all_hooks_called(self) -> None:
        """Raise MiniGPTError if a hook pattern matched no activation that the forward pass computed."""
        for pattern, names in self.matches.items():
            if self.called_names.isdisjoint(names):
                raise MiniGPTError(f"the model computes no activation {pattern!r}: its code has no such `ctx.hook`")

    def apply_hooks(self, name: str, layer: int | None, x: Array) -> Array:
        """Call the hooks on the activation `name` of `layer`, and return the modified `x`.  (N, C) -> (N, C)"""
        full_names = [qualify_name(part, layer) for part in PER_HEAD_ACTIVATIONS.get(name, [name])]
        if self.functions.keys().isdisjoint(full_names):
            return x
        host_x = self.ops.to_numpy(x)
        if name == "resid_pre":  # the same array is the previous block's resid_post, which a hook may have stored
            host_x = host_x.copy()
        channel_shape = (self.config.n_head, self.config.head_size) if name in PER_HEAD_ACTIVATIONS else (-1,)
        parts = host_x.reshape(len(x), len(full_names), *channel_shape)
        result = parts
        for index, full_name in enumerate(full_names):
            for rows, sequence_count in self.groups:
                view = parts[rows, index].reshape(sequence_count, -1, *parts.shape[2:], copy=False)
                replacement = self._call_functions(full_name, view)
                if replacement is not view:
                    result = parts.copy() if result is parts else result  # a hook may have stored its input
                if result is not parts:
                    result[rows, index] = replacement.reshape(-1, *parts.shape[2:])
        return self.ops.from_numpy(np.ascontiguousarray(result.reshape(x.shape)))

    def compute_attention(self, layer: int, qkv: Array) -> Array:
        """Compute unfused attention from `qkv`, and call the hooks on the attention weights.  (N, 3C) -> (N, C)"""
        ops, batch, host_qkv = self.ops, self.batch, self.ops.to_numpy(qkv)
        outputs = []
        for rows, sequence_count in self.groups:
            q, k, v = split_qkv(host_qkv[rows].reshape(sequence_count, -1, qkv.shape[-1]), self.config.n_head)
            if batch.cache is not None:
                slot, start = ops.to_numpy(batch.slots)[rows.start], ops.to_numpy(batch.positions)[rows.start]
                keys, values = batch.cache.update_layer(layer, slot, start, k[0], v[0])
                k, v = keys[None], values[None]
            pattern = self._call_functions(qualify_name("attn.pattern", layer), compute_attention_weights(ops, q, k))
            outputs.append(flatten_tokens(merge_heads(apply_attention_weights(ops, pattern, v))))
        return ops.from_numpy(np.concatenate(outputs))

    def _call_functions(self, name: str, x: Array) -> Array:
        """Return `x`, or the array that the hooks on `name` replace it with."""
        self.called_names.add(name)
        for function in self.functions.get(name, ()):
            replacement = function(name, x)
            if replacement is not None:
                x = _validate_replacement(name, replacement, x)
        return x


def _validate_replacement(name: str, replacement: Any, x: Array) -> Array:
    is_array = isinstance(replacement, np.ndarray)
    if not is_array or replacement.dtype.kind not in "fiub" or replacement.shape != x.shape:
        actual = f"{replacement.dtype} of shape {replacement.shape}" if is_array else f"a {type(replacement).__name__}"
        raise MiniGPTError(f"a hook on {name} must return None or a NumPy array of shape {x.shape}, not {actual}")
    return np.asarray(replacement, x.dtype)

"""Causal multi-head self-attention: the only operation that moves information between tokens.

Each token has a query, a key and a value in every head. Its output is an average of the values of itself and the
earlier tokens, weighted by the softmax of its query's dot products with their keys.
"""

import math
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigpt.ops.arrays import Array
from minigpt.ops.softmax import softmax, softmax_backward


def split_heads(x: Array, n_head: int) -> Array:
    """Split the channels of `x` into `n_head` heads.  (..., T, C) -> (..., H, T, D)"""
    return x.reshape(*x.shape[:-1], n_head, -1).swapaxes(-2, -3)


def merge_heads(x: Array) -> Array:
    """Concatenate the heads of `x` along the channel axis.  (..., H, T, D) -> (..., T, C)"""
    return x.swapaxes(-2, -3).reshape(*x.shape[:-3], x.shape[-2], -1)


def split_qkv(qkv: Array, n_head: int) -> tuple[Array, Array, Array]:
    """Split `qkv` into queries, keys and values.  (..., T, 3C) -> three of (..., H, T, D)"""
    C = qkv.shape[-1] // 3
    q, k, v = (split_heads(qkv[..., start : start + C], n_head) for start in (0, C, 2 * C))
    return q, k, v


def attention_pattern(q: Array, k: Array) -> Array:
    """The attention weights, softmax(q kᵀ / √D) under a causal mask. The queries are the last T of the S tokens.

    (..., T, D), (..., S, D) -> (..., T, S)
    """
    (T, D), S = q.shape[-2:], k.shape[-2]
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(D)  # the standard deviation of a sum of D products grows as √D
    causal_mask = np.tri(T, S, S - T, dtype=bool)
    return softmax(np.where(causal_mask, scores, -np.inf))


def attention(
    qkv: Array, n_head: int, sequence_offsets: Array, max_length: int, operand_dtype: DTypeLike
) -> tuple[Array, Any]:
    """out = pattern · v in each head of each sequence, and the state saved for the backward.  (N, 3C) -> (N, C)

    Sequence b spans the rows from `sequence_offsets[b]` to `sequence_offsets[b + 1]`. For kernels, `max_length` is an
    upper bound on the sequence length, and the matrix products may round their operands to `operand_dtype`.
    """
    outputs, saved = [], []
    for start, end in pairwise(sequence_offsets):
        q, k, v = split_qkv(qkv[start:end], n_head)
        pattern = attention_pattern(q, k)
        outputs.append(merge_heads(pattern @ v))
        saved.append((start, end, pattern))
    return np.concatenate(outputs), saved


def attention_backward(d_out: Array, qkv: Array, n_head: int, saved: Any) -> Array:
    """Backpropagate through the weighted sum, the softmax and the scores.  (N, C) -> (N, 3C)"""
    d_qkv = np.empty_like(qkv)
    for start, end, pattern in saved:
        q, k, v = split_qkv(qkv[start:end], n_head)
        d_heads = split_heads(d_out[start:end], n_head)
        d_v = pattern.swapaxes(-1, -2) @ d_heads
        d_scores = softmax_backward(d_heads @ v.swapaxes(-1, -2), pattern) / math.sqrt(q.shape[-1])
        d_q = d_scores @ k
        d_k = d_scores.swapaxes(-1, -2) @ q
        d_qkv[start:end] = np.hstack([merge_heads(d_q), merge_heads(d_k), merge_heads(d_v)])
    return d_qkv


def new_cache(n_slots: int, n_head: int, capacity: int, head_size: int, dtype: DTypeLike) -> Array:
    """Allocate one layer's KV cache of `n_slots` sequences of `capacity` tokens. The layout is backend-specific."""
    return np.zeros((n_slots, n_head, 2, capacity, head_size), dtype)


def update_cache(cache: Array, slot: int, start: int, k: Array, v: Array) -> tuple[Array, Array]:
    """Store `k` and `v` from position `start`, and return all keys and values of `slot`.  (H, T, D) -> (H, S, D)"""
    keys, values = cache[slot].swapaxes(0, 1)
    end = start + k.shape[1]
    keys[:, start:end] = k
    values[:, start:end] = v
    return keys[:, :end], values[:, :end]


def cached_attention(qkv: Array, cache: Array, slots: Array, positions: Array) -> Array:
    """Attention for new tokens only: the keys and values of earlier tokens are read from `cache`.  (N, 3C) -> (N, C)

    Token n is at `positions[n]` of the sequence in `slots[n]`. A sequence's tokens are contiguous and in order.
    """
    outputs = []
    for slot, group in groupby(range(len(slots)), key=slots.item):
        rows = list(group)
        q, k, v = split_qkv(qkv[rows], n_head=cache.shape[1])
        keys, values = update_cache(cache, slot, positions[rows[0]], k, v)
        outputs.append(merge_heads(attention_pattern(q, keys) @ values))
    return np.concatenate(outputs)

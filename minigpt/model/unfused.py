"""Unfused attention, which exposes the attention weights to hooks. Inputs and outputs are NumPy arrays.

It is equivalent to ops/attention.py. For a long sequence, a backend with kernels uses its own operations and threads.
"""

import math

import numpy as np

from minigpt.model.batch import split_range
from minigpt.ops.arrays import Array, Linear
from minigpt.ops.attention import attention_pattern
from minigpt.ops.backend import Backend

MAX_NUMPY_SCORES = 64 * 64  # per head: up to here, one NumPy call for all heads is faster than a kernel for each
QUERY_BLOCK_SIZE = 256  # blocks of queries skip most masked keys, which are nearly half of the scores


def compute_attention_weights(ops: Backend, q: Array, k: Array) -> Array:
    """softmax(q kᵀ / √D) under the causal mask.  (B, H, T, D), (B, H, S, D) -> (B, H, T, S)"""
    (B, H, T, D), S = q.shape, k.shape[-2]
    if not _should_use_kernels(ops, T * S):
        return attention_pattern(q, k)
    mask = np.where(np.tri(T, S, S - T, dtype=bool), q.dtype.type(0), -np.inf)
    mask_rows = np.tile(np.arange(T, dtype=np.int32), B * H)
    scores = ops.gather(_upload_array(ops, mask), _upload_array(ops, mask_rows)).reshape(
        B, H, T, S
    )  # a mask for each head
    q, k = _upload_array(ops, q / math.sqrt(D)), _upload_array(ops, k)
    for head in np.ndindex(B, H):
        for queries in split_range(T, QUERY_BLOCK_SIZE):
            key_count = S - T + queries.stop
            scores[head][queries, :key_count] += ops.linear(q[head][queries], Linear(k[head][:key_count].T, None))
    return ops.to_numpy(ops.softmax(scores))


def apply_attention_weights(ops: Backend, pattern: Array, v: Array) -> Array:
    """pattern · v in each head.  (B, H, T, S), (B, H, S, D) -> (B, H, T, D)"""
    if not _should_use_kernels(ops, pattern[0, 0].size):
        return pattern @ v
    pattern, v = _upload_array(ops, pattern), _upload_array(ops, v)
    outputs = [ops.to_numpy(ops.linear(pattern[head], Linear(v[head], None))) for head in np.ndindex(v.shape[:2])]
    return np.reshape(outputs, (*pattern.shape[:-1], -1))


def _should_use_kernels(ops: Backend, score_count: int) -> bool:
    return score_count > MAX_NUMPY_SCORES and ops.attention is not Backend.attention


def _upload_array(ops: Backend, x: Array) -> Array:
    return ops.from_numpy(np.ascontiguousarray(x))

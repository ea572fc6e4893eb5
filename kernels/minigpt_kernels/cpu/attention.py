"""Causal attention, tiled by head and by block of queries. The T × T matrix is not materialised.

Prefill is compute-bound: both products use the GEMM macro-kernel, and fully masked keys are skipped. A query
block's scores fit in cache, so it needs no online softmax. Decode is bound by reading the KV cache, which is stored
packed: for each head, the keys in blocks of (D, LANES), then the values as (capacity, D padded to full vectors).
"""

import math

import numpy as np
from numpy.typing import DTypeLike

from minigpt.ops.arrays import Array
from minigpt_kernels.cpu.jit import jit_inline
from minigpt_kernels.cpu.launch import Kernel, ceil_div, round_up
from minigpt_kernels.cpu.macrokernel import MACROKERNELS, ZEROS
from minigpt_kernels.cpu.memory import as_float32, as_int32, empty, validate_output, zeros
from minigpt_kernels.cpu.panel_packing import FLOAT32, pack_panel
from minigpt_kernels.cpu.pointers import Address, Floats, Ints, call_routine, min_int, prefetch
from minigpt_kernels.cpu.routine import Routine
from minigpt_kernels.cpu.target import BLOCK_WIDTH, LANES, LINE_WORDS, PANEL_WIDTH, TILE_ROWS
from minigpt_kernels.cpu.vectors import INFINITY, exp, find_max, load, reduce_sum, splat, store

QUERY_BLOCK_SIZE = 24
TOKENS_PER_TASK = 8


@jit_inline
def _pad_to_lanes(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@jit_inline
def _pack_keys(
    pack_panel: Address, keys: Floats, source: Floats, source_stride: int, start: int, end: int, head_size: int
) -> None:
    """Pack the keys of positions `start` to `end` into transposed blocks of (D, LANES)."""
    position = start
    while position < end:
        key_block = keys + position // LANES * LANES * _pad_to_lanes(head_size)
        key = source + (position - start) * source_stride
        if position % LANES == 0 and end - position > 2:
            call_routine(
                pack_panel, key_block, LANES, key, source_stride, min_int(LANES, end - position), head_size, FLOAT32, 1
            )
            position += LANES
        else:
            for d in range(head_size):
                key_block[d * LANES + position % LANES] = key[d]
            position += 1


@jit_inline
def _compute_scores(
    macrokernel: Address, zeros: Floats, out: Floats, out_stride: int, x: Floats, x_stride: int, row_count: int,
    keys: Floats, key_count: int, head_size: int, next_prefetch: Floats,
) -> None:
    """out = x keysᵀ, padded to full vectors. With few rows, prefetch the next key block, then `next_prefetch`."""
    padded_size = _pad_to_lanes(head_size)
    for first in range(0, key_count, BLOCK_WIDTH):
        panel, width = keys + first * padded_size, min_int(BLOCK_WIDTH, _pad_to_lanes(key_count) - first)
        call_routine(
            macrokernel, row_count, width, head_size, x, x_stride, 1, panel,
            LANES, LANES * padded_size, PANEL_WIDTH * padded_size,
            zeros, 0, out + first, out_stride,
            panel + BLOCK_WIDTH * padded_size if first + BLOCK_WIDTH < key_count else next_prefetch,
            padded_size, width if row_count <= TILE_ROWS else 0, padded_size,
            zeros, 0, zeros,
        )


@jit_inline
def _multiply_values(
    macrokernel: Address, zeros: Floats, out: Floats, out_stride: int, accumulate: bool,
    weights: Floats, weights_stride: int, weights_step: int, row_count: int, values: Floats, value_count: int,
    head_size: int, next_prefetch: Floats,
) -> None:
    """out = weights @ values, added to `out` if `accumulate`. Prefetching is as in `_compute_scores`."""
    padded_size = _pad_to_lanes(head_size)
    block = BLOCK_WIDTH if row_count <= TILE_ROWS else value_count
    for first in range(0, value_count, block):
        length = min_int(block, value_count - first)
        prefetch_base = values + (first + block) * padded_size if first + block < value_count else next_prefetch
        for j in range(0, head_size, BLOCK_WIDTH):
            panel, has_partial_sums = values + first * padded_size + j, accumulate or first > 0
            call_routine(
                macrokernel, row_count, min_int(BLOCK_WIDTH, head_size - j), length,
                weights + first * weights_step, weights_stride, weights_step, panel, padded_size, LANES, PANEL_WIDTH,
                out + j if has_partial_sums else zeros, out_stride if has_partial_sums else 0, out + j, out_stride,
                prefetch_base + j, padded_size, length if row_count <= TILE_ROWS else 0,
                min_int(BLOCK_WIDTH, padded_size - j), zeros, 0, zeros,
            )


@jit_inline
def _exponentiate_scores(scores: Floats, visible_count: int, key_count: int, head_size: int) -> float:
    """Replace `scores` by the unnormalised softmax, with 0 at masked positions. Return 1 / sum."""
    row_max, scale, total = find_max(scores, visible_count), 1 / math.sqrt(head_size), splat(0)
    for j in range(0, visible_count, LANES):
        weights = exp((load(scores + j, visible_count - j, -INFINITY) - row_max) * scale)
        store(scores + j, weights)
        total += weights
    for j in range(_pad_to_lanes(visible_count), key_count, LANES):
        store(scores + j, splat(0))
    inverse_sum: float = np.float32(1) / reduce_sum(total)
    return inverse_sum


@Routine
def _attend_head(
    macrokernel: Address, pack_panel: Address, zeros: Floats, scratch: Floats, out: Floats, qkv: Floats, width: int,
    head_size: int, keys: Floats, values: Floats, start: int, end: int, next_keys: Floats,
) -> None:
    """Store one head's keys and values for positions `start` to `end` of a sequence, and compute its outputs."""
    padded_size, scores_stride = _pad_to_lanes(head_size), _pad_to_lanes(end) + LINE_WORDS
    inverse_sums, scores = scratch, scratch + _pad_to_lanes(QUERY_BLOCK_SIZE)
    if end - start <= TILE_ROWS:
        for j in range(0, min_int(BLOCK_WIDTH, _pad_to_lanes(end)) * padded_size, LINE_WORDS):
            prefetch(keys + j)
    _pack_keys(pack_panel, keys, qkv + width, 3 * width, start, end, head_size)
    call_routine(
        pack_panel, values + start * padded_size, padded_size,
        qkv + 2 * width, 3 * width, end - start, head_size, FLOAT32, 0,
    )
    for first in range(0, end - start, QUERY_BLOCK_SIZE):
        row_count = min_int(QUERY_BLOCK_SIZE, end - start - first)
        key_count, queries, destination = start + first + row_count, qkv + first * 3 * width, out + first * width
        _compute_scores(
            macrokernel, zeros, scores, scores_stride, queries, 3 * width, row_count, keys, key_count, head_size, values
        )
        for i in range(row_count):
            for j in range(0, head_size if first + QUERY_BLOCK_SIZE + i < end - start else 0, LINE_WORDS):
                prefetch(queries + (QUERY_BLOCK_SIZE + i) * 3 * width + j)
            inverse_sums[i] = _exponentiate_scores(
                scores + i * scores_stride, start + first + i + 1, key_count, head_size
            )
        _multiply_values(
            macrokernel, zeros, destination, width, False, scores,
            scores_stride, 1, row_count, values, key_count, head_size, next_keys,
        )
        for i in range(row_count):
            for j in range(0, head_size, LANES):
                store(
                    destination + i * width + j,
                    load(destination + i * width + j, head_size - j) * inverse_sums[i], head_size - j,
                )


@Kernel
def _cached_attention(
    task: int, scratch: Floats, attend_head: Address, macrokernel: Address, pack_panel: Address, zeros: Floats,
    out: Floats, qkv: Floats, cache: Floats, slots: Ints, positions: Ints,
    token_count: int, n_head: int, head_size: int, head_words: int,
) -> None:
    """Compute one head of attention for each sequence whose first new token is in the token block of `task`."""
    block_count = (token_count + TOKENS_PER_TASK - 1) // TOKENS_PER_TASK
    head, block, width = task // block_count, task % block_count, n_head * head_size
    for first in range(block * TOKENS_PER_TASK, min_int((block + 1) * TOKENS_PER_TASK, token_count)):
        if first and slots[first - 1] == slots[first]:
            continue
        last = first
        while last + 1 < token_count and slots[last + 1] == slots[first]:
            last += 1
        keys = cache + (slots[first] * n_head + head) * 2 * head_words
        next_head = slots[(last + 1) % token_count] * n_head + head + (last + 1) // token_count
        next_keys = cache + next_head * 2 * head_words
        call_routine(
            attend_head, macrokernel, pack_panel, zeros, scratch, out + first * width + head * head_size,
            qkv + first * 3 * width + head * head_size, width, head_size, keys, keys + head_words,
            positions[first], positions[last] + 1, next_keys,
        )


@Kernel
def _attention(
    task: int, scratch: Floats, attend_head: Address, macrokernel: Address, pack_panel: Address, zeros: Floats,
    out: Floats, qkv: Floats, offsets: Ints, n_head: int, head_size: int,
) -> None:
    first, length = offsets[task // n_head], offsets[task // n_head + 1] - offsets[task // n_head]
    head, width, head_words = task % n_head, n_head * head_size, _pad_to_lanes(length) * _pad_to_lanes(head_size)
    call_routine(
        attend_head, macrokernel, pack_panel, zeros, scratch + 2 * head_words, out + first * width + head * head_size,
        qkv + first * 3 * width + head * head_size, width, head_size, scratch, scratch + head_words, 0, length, scratch,
    )


@Kernel
def _attention_backward(
    task: int, scratch: Floats, macrokernel: Address, pack_panel: Address, zeros: Floats,
    d_qkv: Floats, d_out: Floats, qkv: Floats, offsets: Ints, n_head: int, head_size: int,
) -> None:
    """Compute one head's gradients, recomputing the attention weights of each query block."""
    first, length = offsets[task // n_head], offsets[task // n_head + 1] - offsets[task // n_head]
    head, width, padded_size = task % n_head, n_head * head_size, _pad_to_lanes(head_size)
    qkv, d_qkv = qkv + first * 3 * width + head * head_size, d_qkv + first * 3 * width + head * head_size
    head_words, scores_stride = _pad_to_lanes(length) * padded_size, _pad_to_lanes(length) + LINE_WORDS
    key_blocks, value_blocks, q, k = scratch, scratch + head_words, scratch + 2 * head_words, scratch + 3 * head_words
    d_heads, d_k, d_v = scratch + 4 * head_words, scratch + 5 * head_words, scratch + 6 * head_words
    probs, d_scores = scratch + 7 * head_words, scratch + 7 * head_words + QUERY_BLOCK_SIZE * scores_stride
    call_routine(pack_panel, q, padded_size, qkv, 3 * width, length, head_size, FLOAT32, 0)
    call_routine(pack_panel, k, padded_size, qkv + width, 3 * width, length, head_size, FLOAT32, 0)
    call_routine(
        pack_panel, d_heads, padded_size, d_out + first * width + head * head_size, width, length, head_size, FLOAT32, 0
    )
    _pack_keys(pack_panel, key_blocks, k, padded_size, 0, length, head_size)
    _pack_keys(pack_panel, value_blocks, qkv + 2 * width, 3 * width, 0, length, head_size)
    for j in range(0, 2 * head_words, LANES):
        store(d_k + j, splat(0))
    for start in range(0, length, QUERY_BLOCK_SIZE):
        row_count = min_int(QUERY_BLOCK_SIZE, length - start)
        key_count, queries, d_block = start + row_count, q + start * padded_size, d_heads + start * padded_size
        _compute_scores(
            macrokernel, zeros, probs, scores_stride, queries,
            padded_size, row_count, key_blocks, key_count, head_size, k,
        )
        _compute_scores(
            macrokernel, zeros, d_scores, scores_stride, d_block,
            padded_size, row_count, value_blocks, key_count, head_size, k,
        )
        for i in range(row_count):
            p, d_p, weighted_sums = probs + i * scores_stride, d_scores + i * scores_stride, splat(0)
            inverse_sum = _exponentiate_scores(p, start + i + 1, key_count, head_size)
            for j in range(0, key_count, LANES):
                store(p + j, load(p + j) * inverse_sum)
                weighted_sums += load(p + j) * load(d_p + j, key_count - j)
            mean = reduce_sum(weighted_sums)
            for j in range(0, key_count, LANES):
                store(d_p + j, load(p + j) * (load(d_p + j) - mean) * (1 / math.sqrt(head_size)))
        _multiply_values(
            macrokernel, zeros, d_qkv + start * 3 * width, 3 * width, False,
            d_scores, scores_stride, 1, row_count, k, key_count, head_size, k,
        )
        _multiply_values(
            macrokernel, zeros, d_k, padded_size, True, d_scores, 1,
            scores_stride, key_count, queries, row_count, head_size, k,
        )
        _multiply_values(
            macrokernel, zeros, d_v, padded_size, True, probs, 1,
            scores_stride, key_count, d_block, row_count, head_size, k,
        )
    for i in range(length):
        for j in range(0, head_size, LANES):
            store(d_qkv + (3 * i + 1) * width + j, load(d_k + i * padded_size + j), head_size - j)
            store(d_qkv + (3 * i + 2) * width + j, load(d_v + i * padded_size + j), head_size - j)


def _get_shared_arguments() -> tuple[int, int, Array]:
    return MACROKERNELS[32].address, pack_panel.address, ZEROS


def _get_scratch_size(length: int, head_size: int, array_count: int, block_count: int) -> int:
    """Return the float count of `array_count` (T, D) arrays and `block_count` blocks of scores."""
    length, head_size = round_up(length, LANES), round_up(head_size, LANES)
    score_words = block_count * QUERY_BLOCK_SIZE * (length + LINE_WORDS)
    return array_count * length * head_size + score_words + round_up(QUERY_BLOCK_SIZE, LANES)


def attention(
    qkv: Array, n_head: int, sequence_offsets: Array, max_length: int, operand_dtype: DTypeLike
) -> tuple[Array, tuple[Array, int]]:
    """Compute causal self-attention. Products are in float32 for every `operand_dtype`."""
    offsets, width = as_int32(sequence_offsets), qkv.shape[1] // 3
    out, head_size = empty(len(qkv), width), width // n_head
    _attention(
        (len(offsets) - 1) * n_head, _attend_head.address, *_get_shared_arguments(), out, as_float32(qkv), offsets,
        n_head, head_size, scratch_size=_get_scratch_size(max_length, head_size, 2, 1),
    )
    return out, (offsets, max_length)


def attention_backward(d_out: Array, qkv: Array, n_head: int, saved: tuple[Array, int]) -> Array:
    offsets, max_length = saved
    d_qkv, head_size = empty(*qkv.shape), d_out.shape[1] // n_head
    _attention_backward(
        (len(offsets) - 1) * n_head, *_get_shared_arguments(), d_qkv, as_float32(d_out), as_float32(qkv), offsets,
        n_head, head_size, scratch_size=_get_scratch_size(max_length, head_size, 7, 2),
    )
    return d_qkv


def new_cache(n_slots: int, n_head: int, capacity: int, head_size: int, dtype: DTypeLike) -> Array:
    return zeros((n_slots, n_head, 2, round_up(capacity, LANES), round_up(head_size, LANES)), dtype)


def cached_attention(qkv: Array, cache: Array, slots: Array, positions: Array) -> Array:
    (token_count, width), (_, n_head, _, capacity, padded_size) = (len(qkv), qkv.shape[1] // 3), cache.shape
    out, head_size = empty(token_count, width), width // n_head
    _cached_attention(
        n_head * ceil_div(token_count, TOKENS_PER_TASK), _attend_head.address,
        *_get_shared_arguments(), out, as_float32(qkv), validate_output(cache),
        as_int32(slots), as_int32(positions), token_count, n_head, head_size,
        capacity * padded_size, scratch_size=_get_scratch_size(capacity, head_size, 0, 1),
    )
    return out

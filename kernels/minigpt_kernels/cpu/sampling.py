"""Sampling. Bound by cache bandwidth: a few vector passes over the logits, with no sort and few logarithms.

The sampled token minimises -log(1 - u) / weight (the exponential form of the Gumbel-max trick). Since -log(1 - u) ≥ u,
one comparison rejects nearly every token. Top-p uses rejection sampling: if the sampled token is outside the nucleus,
the kernel resamples among the tokens that rank above it.
"""

import math
from collections.abc import Sequence

import numpy as np

from minigpt.ops.arrays import Array
from minigpt.ops.sampling import MIN_TEMPERATURE, TOP_P_TOLERANCE, SamplingParams
from minigpt_kernels.cpu.jit import jit_inline
from minigpt_kernels.cpu.launch import Kernel, round_up
from minigpt_kernels.cpu.memory import as_float32, as_int32, validate_output
from minigpt_kernels.cpu.pointers import (
    Address,
    Doubles,
    FloatBits,
    Floats,
    Ints,
    Longs,
    allocate_stack_tile,
    as_float64,
    as_int_pointer,
    call_routine,
    min_int,
)
from minigpt_kernels.cpu.randomness import generate_random_words
from minigpt_kernels.cpu.selection import get_top_k_scratch_size, select_top_k
from minigpt_kernels.cpu.target import LANES
from minigpt_kernels.cpu.vectors import (
    INFINITY,
    SUM_BLOCK_SIZE,
    Vector,
    exp,
    find_max,
    int_to_float,
    iota,
    load,
    reduce_any,
    reduce_sum,
    splat,
    store,
    where,
)


@jit_inline
def _find_first_index(logits: Floats, count: int, value: float) -> int:
    for first in range(0, count, LANES):
        if reduce_any(load(logits + first, count - first) == value):
            for i in range(first, min_int(first + LANES, count)):
                if logits[i] == value:
                    return i
    return 0


@jit_inline
def _keep_top_k(
    select_top_k: Address, logits: Floats, count: int, k: int, weights: Floats, indices: Ints, saved_weights: Floats
) -> None:
    """Set `weights` to 0 for all tokens but those with the `k` largest logits."""
    call_routine(select_top_k, logits, count, k, indices)
    threshold, excess_count = np.float32(INFINITY), indices[0] - k
    for n in range(1, indices[0] + 1):
        saved_weights[n] = weights[indices[n]]
        threshold = logits[indices[n]] if logits[indices[n]] < threshold else threshold
    for i in range(0, count, LANES):
        store(weights + i, splat(0))
    for n in range(indices[0], 0, -1):  # ties at the threshold keep the lowest ids
        if excess_count > 0 and logits[indices[n]] == threshold:
            excess_count -= 1
        else:
            weights[indices[n]] = saved_weights[n]


@jit_inline
def _sample_token(weights: Floats, count: int, key: int, argmax: int) -> int:
    """Sample a token id from `weights`: the argmin of exponential noise / weight, with the noise seeded by `key`."""
    words = allocate_stack_tile()
    token, min_ratio = argmax, INFINITY
    for start in range(-LANES, count, LANES):
        first = start if start >= 0 else argmax - argmax % LANES  # start at the argmax, for a tight initial bound
        random_bits = generate_random_words(key, first)
        if reduce_any(int_to_float(random_bits >> 8) < load(weights + first) * (min_ratio * 2.0**24 * 1.001)):
            store(words, random_bits)
            for j in range(LANES):
                u, weight = ((as_int_pointer(words)[j] & 0xFFFFFFFF) + 0.5) / 2.0**32, weights[first + j]
                if u < min_ratio * weight and -math.log1p(-u) < min_ratio * weight:
                    token, min_ratio = first + j, -math.log1p(-u) / weight
    return token


@jit_inline
def _load_higher_rank_weights(logits: Floats, weights: Floats, count: int, i: int, token: int) -> Vector:
    """Load a vector of `weights` at index `i`, with 0 for `token` and for all tokens that rank below it."""
    x, token_logit = load(logits + i, count - i), logits[token]
    return where((x > token_logit) | ((x == token_logit) & (iota(i) < token)), load(weights + i), 0)


@Kernel
def _sample(
    row: int, weights: Floats, select_top_k: Address, tokens: Ints, logits: Floats, logits_stride: int, count: int,
    padded_count: int, params_table: Doubles, keys: Longs,
) -> None:
    logits = logits + row * logits_stride
    temperature, top_k, top_p = params_table[3 * row], int(params_table[3 * row + 1]), params_table[3 * row + 2]
    row_max = find_max(logits, count)
    argmax = tokens[row] = _find_first_index(logits, count, row_max)
    if temperature < MIN_TEMPERATURE:
        return
    for i in range(0, count, LANES):
        x = load(logits + i, count - i, -INFINITY)
        store(weights + i, where(x > -INFINITY, exp((x - row_max) * (1 / temperature)), 0))
    if top_k < count:
        _keep_top_k(
            select_top_k, logits, count, top_k, weights,
            as_int_pointer(weights + 2 * padded_count), weights + padded_count,
        )
    mass_limit = -1.0
    while True:
        token = tokens[row] = _sample_token(weights, count, keys[row], argmax)
        if top_p >= 1 or token == argmax:
            return
        total = higher_mass = 0.0
        for first in range(0, count, SUM_BLOCK_SIZE):
            partial_total = partial_higher = splat(0)
            for i in range(first, min_int(first + SUM_BLOCK_SIZE, count), LANES):
                kept = _load_higher_rank_weights(logits, weights, count, i, token)
                partial_total, partial_higher = partial_total + load(weights + i), partial_higher + kept
                store(weights + i, kept)
            total, higher_mass = total + reduce_sum(partial_total), higher_mass + reduce_sum(partial_higher)
        if mass_limit == -1:
            mass_limit = (top_p - TOP_P_TOLERANCE) * total if top_p > TOP_P_TOLERANCE else 0.0
        if higher_mass < mass_limit:
            return


@Kernel
def _apply_penalty(task: int, scratch: Floats, logits: Floats, seen: Ints, count: int, penalty: FloatBits) -> None:
    factor = np.float32(as_float64(penalty))
    for n in range(count):
        logit = logits[seen[n]]
        logits[seen[n]] = logit / factor if logit > 0 else logit * factor


def penalise(logits: Array, seen: Array, penalty: float) -> None:
    _apply_penalty(1, validate_output(logits), as_int32(seen), len(seen), penalty)


def sample(logits: Array, params: Sequence[SamplingParams]) -> list[int]:
    if logits.dtype != np.float32 or logits.strides[1] != 4:
        logits = as_float32(logits)
    (row_count, count), padded_count = logits.shape, round_up(logits.shape[1] + 1, LANES)
    params_table = np.array([row_params[:3] for row_params in params], np.float64).reshape(row_count, 3)
    keys, tokens = np.array([row_params.key for row_params in params], np.uint64), np.empty(row_count, np.int32)
    _sample(
        row_count, select_top_k.address, tokens, logits, logits.strides[0] // 4, count, padded_count, params_table,
        keys, scratch_size=2 * padded_count + get_top_k_scratch_size(count),
    )
    token_ids: list[int] = tokens.tolist()
    return token_ids

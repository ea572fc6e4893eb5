"""Top-k selection without sorting. Bound by cache bandwidth: two passes over the values, then a search of about k."""

import numpy as np

from minigpt_kernels.cpu.jit import jit_inline
from minigpt_kernels.cpu.pointers import Floats, Ints, as_float_pointer, min_int
from minigpt_kernels.cpu.routine import Routine
from minigpt_kernels.cpu.target import LANES
from minigpt_kernels.cpu.vectors import INFINITY, load, maximum, reduce_any, reduce_sum, splat, store, where


def get_top_k_scratch_size(count: int) -> int:
    return 2 * count + 4 * LANES


@jit_inline
def _find_kth_largest(values: Floats, count: int, k: int, scratch: Ints) -> float:
    """Return the `k`-th largest of `values`, by bisection on an order-preserving integer encoding of float32."""
    low, high = -0x7F800000, 0x7F800000
    while True:
        middle = (low + high + 1) >> 1
        scratch[0] = middle if middle >= 0 else -middle - 2**31
        threshold: float = as_float_pointer(scratch)[0]
        if low == high:
            return threshold
        counts = splat(0)
        for i in range(0, count, LANES):
            counts += where(load(values + i, count - i, np.nan) >= threshold, 1, 0)
        low, high = (middle, high) if reduce_sum(counts) >= k else (low, middle - 1)


@Routine
def select_top_k(values: Floats, count: int, k: int, indices: Ints) -> None:
    """Write the ascending indices of all `values` ≥ the `k`-th largest to indices[1:], and the count to indices[0]."""
    # Split the values into buckets. The k-th largest bucket maximum is a tight lower bound on the k-th largest value.
    candidates = as_float_pointer(indices + count + LANES)
    bucket_count = min_int(4 * k + LANES - 1, count + LANES - 1) // LANES * LANES
    for j in range(0, bucket_count, LANES):
        store(candidates + j, splat(-INFINITY))
    for start in range(0, count, bucket_count):
        for j in range(0, bucket_count, LANES):
            store(candidates + j, maximum(load(values + start + j, count - start - j, -INFINITY), load(candidates + j)))
    threshold, candidate_count = _find_kth_largest(candidates, bucket_count, k, indices), 0
    for start in range(0, count, LANES):
        if reduce_any(load(values + start, count - start, -INFINITY) >= threshold):
            for i in range(start, min_int(start + LANES, count)):
                candidates[candidate_count], indices[candidate_count + 1] = values[i], i
                candidate_count += values[i] >= threshold
    threshold, selected_count = _find_kth_largest(candidates, candidate_count, k, indices), 0
    for n in range(candidate_count):
        indices[selected_count + 1] = indices[n + 1]
        selected_count += candidates[n] >= threshold
    indices[0] = selected_count

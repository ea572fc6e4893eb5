"""GEMM and GEMV with weights packed in 16, 8 or 4 bits.

With few rows it is memory-bound: the weights and their scales are packed in the order that the micro-kernel reads
them, so each thread streams one contiguous range. With many rows it is compute-bound: a dot-product instruction
performs two or four multiply-adds per lane. A separate kernel first centres and quantises the activations.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from minigpt.ops.arrays import Array
from minigpt.ops.precision import GROUP_SIZE
from minigpt_kernels.cpu.gemm import MAX_BLOCK_STEPS, partition_gemm
from minigpt_kernels.cpu.launch import Kernel, ceil_div, round_up, split_rows
from minigpt_kernels.cpu.macrokernel import MACROKERNELS, SMALL_ROW_COUNT, ZEROS
from minigpt_kernels.cpu.memory import as_float32, empty
from minigpt_kernels.cpu.microkernel import FORMATS
from minigpt_kernels.cpu.panel_packing import pack_upper_halves, round_to_bfloat16
from minigpt_kernels.cpu.pointers import (
    Address,
    Floats,
    allocate_stack_tile,
    as_int_pointer,
    call_routine,
    create_typer,
    define_intrinsic,
    is_non_null,
    min_int,
    prefetch,
)
from minigpt_kernels.cpu.selection import get_top_k_scratch_size, select_top_k
from minigpt_kernels.cpu.target import BLOCK_WIDTH, LANES, LINE_WORDS, PANEL_WIDTH
from minigpt_kernels.cpu.vectors import (
    FLOAT,
    ROUNDING_BIAS,
    absolute,
    emit_shuffle,
    emit_store,
    float_to_bits,
    fma,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from minigpt_kernels.cpu.weight_packing import PackedRescoredWeight, PackedWeight

PER_INTEGER_DOT = FORMATS[8].per_dot
PER_BFLOAT16_DOT = FORMATS[16].per_dot
PREFETCH_DISTANCE = 4096  # in words
L1_BLOCK_STEPS = 8192 // max(PANEL_WIDTH, 32)


@define_intrinsic(create_typer(types.void))
def _store_integers(builder: Any, pointer: Any, words: Any) -> None:
    """Truncate `words` to the operand width of the dot-product instruction, and store them at `pointer`."""
    emit_store(builder, pointer, builder.trunc(words, ir.VectorType(ir.IntType(32 // PER_INTEGER_DOT), LANES)))


@define_intrinsic(create_typer(FLOAT))
def _swap_adjacent_lanes(builder: Any, x: Any) -> Any:
    return emit_shuffle(builder, x, x, (lane ^ 1 for lane in range(LANES)))


@Kernel
def _quantise_activations(
    task: int, scratch: Floats, x: Floats, input_mean: Floats, smoothing_scale: Floats, weight_mean: Floats,
    out: Floats, out_stride: int, scales_offset: int, row_count: int,
    depth: int, rows_per_task: int, bits: int, zero_point: int,
) -> None:
    """Write each row of `out` as quantised z, then z · weight_mean, then each group's scale and correction.

    Here z = (x - input_mean) · smoothing_scale, and the correction is the sum of the group's codes times -zero_point.
    """
    z = allocate_stack_tile()
    for row in range(task * rows_per_task, min_int(task * rows_per_task + rows_per_task, row_count)):
        source, destination, addend = x + row * depth, out + row * out_stride, splat(0)
        for group_start in range(0, depth, GROUP_SIZE):
            abs_max = splat(1e-30)
            for j in range(0, GROUP_SIZE, LANES):
                k, remaining = group_start + j, depth - group_start - j
                centred = load(source + k, remaining) - load(input_mean + k, remaining)
                value = centred * load(smoothing_scale + k, remaining)
                addend = fma(value, load(weight_mean + k, remaining), addend)
                abs_max = maximum(maximum(absolute(value), absolute(value + _swap_adjacent_lanes(value))), abs_max)
                store(z + j, value)
            if bits == 16:
                for j in range(0, GROUP_SIZE, LANES * PER_BFLOAT16_DOT):
                    words = round_to_bfloat16(load(z + j))
                    if PER_BFLOAT16_DOT == 2:
                        words = pack_upper_halves(words, round_to_bfloat16(load(z + j + LANES)))
                    store(destination + (group_start + j) // PER_BFLOAT16_DOT, words)
                continue
            scale = reduce_max(abs_max) / np.float32(127)
            inverse_scale, total = np.float32(1) / scale, splat(0)
            for j in range(0, GROUP_SIZE, LANES):
                shifted = load(z + j) * inverse_scale + ROUNDING_BIAS
                total += shifted - ROUNDING_BIAS
                _store_integers(destination + (group_start + j) // PER_INTEGER_DOT, float_to_bits(shifted))
            scales = destination + scales_offset + 2 * (group_start // GROUP_SIZE)
            scales[0], as_int_pointer(scales)[1] = scale, np.int32(reduce_sum(total)) * -zero_point
        destination[scales_offset - 1] = reduce_sum(addend)


@Kernel
def _multiply_packed_weight(
    task: int, scratch: Floats, macrokernel: Address, a: Floats, a_stride: int, a_group_words: int, scales_offset: int,
    b: Floats, b_group_words: int, group_steps: int, offset: Floats, bias: Floats, out: Floats,
    row_count: int, column_count: int, group_count: int, rows_per_task: int, strip_width: int, block_groups: int,
    zeros: Floats, block_width: int, prefetch_distance: int,
) -> None:
    strip_count = (column_count + strip_width - 1) // strip_width
    row, first_column = task // strip_count * rows_per_task, task % strip_count * strip_width
    rows, a, initial = min_int(rows_per_task, row_count - row), a + row * a_stride, allocate_stack_tile()
    for column in range(first_column, min_int(first_column + strip_width, column_count), block_width):
        width, destination = min_int(block_width, column_count - column), out + row * column_count + column
        for j in range(0, width, LANES):
            bias_vector = load(bias + column + j, width - j if is_non_null(bias) else 0)
            store(initial + j, load(offset + column + j, width - j) + bias_vector)
        for group in range(0, group_count, block_groups):
            groups = min_int(block_groups, group_count - group)
            panel = b + (column // PANEL_WIDTH * group_count + group) * b_group_words
            call_routine(
                macrokernel, rows, width, groups * group_steps, a + group * a_group_words, a_stride, 1,
                panel, PANEL_WIDTH, LANES, group_count * b_group_words,
                destination if group else initial, column_count if group else 0, destination, column_count,
                panel + prefetch_distance, PANEL_WIDTH,
                (groups * b_group_words * (block_width // PANEL_WIDTH) + PANEL_WIDTH - 1) // PANEL_WIDTH, PANEL_WIDTH,
                zeros if group else a + (scales_offset - 1), 0 if group else a_stride, a + scales_offset + 2 * group,
            )


def multiply_packed_weight(x: Array, weight: PackedWeight, bias: Array | None) -> Array:
    """Return x @ weight + bias.  (M, K) -> (M, N)"""
    fmt = FORMATS[weight.bits]
    row_count = len(x)
    depth, column_count = weight.shape
    _, group_count, b_group_words = weight.words.shape
    if x.shape[1] != depth:
        raise ValueError(f"cannot multiply {x.shape} by {weight.shape}: x must have {depth} columns")
    a_group_words, group_steps = GROUP_SIZE // fmt.per_dot, GROUP_SIZE // fmt.values_per_word
    scales_offset = group_count * a_group_words + 1
    a = empty(row_count, round_up(scales_offset + 2 * group_count, LINE_WORDS))
    task_count, rows_per_task = split_rows(row_count, depth)
    _quantise_activations(
        task_count, x, weight.input_mean, weight.smoothing_scale, weight.weight_mean,
        a, a.shape[1], scales_offset, row_count, depth, rows_per_task,
        weight.bits, fmt.zero_point,
    )

    # With a few tiles, all of them reuse one block from the L1 cache, and each prefetches a fraction of the next.
    reuses_l1_block = fmt.tile_rows < row_count <= SMALL_ROW_COUNT
    max_block_groups = max((L1_BLOCK_STEPS if reuses_l1_block else MAX_BLOCK_STEPS) // group_steps, 1)
    block_groups = ceil_div(group_count, ceil_div(group_count, max_block_groups))
    is_wide_block = row_count > SMALL_ROW_COUNT or (block_groups == group_count and not reuses_l1_block)
    block_width = BLOCK_WIDTH if is_wide_block else PANEL_WIDTH
    block_words = block_groups * b_group_words * block_width // PANEL_WIDTH
    prefetch_distance = max(PREFETCH_DISTANCE, block_words if row_count > fmt.tile_rows else 0)
    out = empty(row_count, column_count)
    task_count, rows_per_task, strip_width = partition_gemm(row_count, column_count, depth)
    _multiply_packed_weight(
        task_count, MACROKERNELS[weight.bits].address, a, a.shape[1], a_group_words, scales_offset,
        weight.words, b_group_words, group_steps, weight.offset, None if bias is None else as_float32(bias), out,
        row_count, column_count, group_count, rows_per_task, strip_width, block_groups, ZEROS,
        block_width, prefetch_distance, prefetch_weights=weight.words,
    )
    return out


@Kernel
def _rescore_top_k(
    row: int, scratch: Floats, select_top_k: Address, logits: Floats, x: Floats, table: Floats, bias: Floats,
    token_count: int, width: int, top_k: int,
) -> None:
    """Recompute the `top_k` largest logits of one row from the float32 `table`, then add `bias`."""
    logits, x, top_ids = logits + row * token_count, x + row * width, as_int_pointer(scratch)
    call_routine(select_top_k, logits, token_count, top_k, top_ids)
    for n in range(1, top_ids[0] + 1):
        embedding = table + top_ids[n] * width
        next_embedding = table + top_ids[min_int(n + 2, top_ids[0])] * width
        total = splat(0)
        for j in range(0, width, LANES):
            prefetch(next_embedding + j)
            total = fma(load(x + j, width - j), load(embedding + j, width - j), total)
        logits[top_ids[n]] = reduce_sum(total)
    if is_non_null(bias):
        for j in range(0, token_count, LANES):
            store(logits + j, load(logits + j, token_count - j) + load(bias + j, token_count - j), token_count - j)


def multiply_rescored_weight(x: Array, weight: PackedRescoredWeight, bias: Array | None) -> Array:
    logits, (token_count, width) = multiply_packed_weight(x, weight.quantised, None), weight.table.shape
    _rescore_top_k(
        len(x), select_top_k.address, logits, x, weight.table, None if bias is None else as_float32(bias),
        token_count, width, min(weight.top_k, token_count), scratch_size=get_top_k_scratch_size(token_count),
    )
    return logits

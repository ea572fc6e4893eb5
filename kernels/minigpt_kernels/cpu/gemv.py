"""GEMV: a few rows times a float32 matrix, which is read once without packing. Memory-bound: this is float32 decode.

The kernel traverses a band of matrix rows at a time. Threads that split a row would prefetch each other's columns, so
the work is split along the depth axis instead (split-K): each task takes CHUNK_DEPTH rows, and a second kernel reduces
the partial sums. gemm.py uses the same summation order.
"""

import math
from typing import Any

from numba import types

from minigpt.ops.arrays import Array
from minigpt_kernels.cpu import threads
from minigpt_kernels.cpu.launch import Kernel, ceil_div, round_up
from minigpt_kernels.cpu.macrokernel import MACROKERNELS, MAX_COLUMNS, SMALL_ROW_COUNT, ZEROS
from minigpt_kernels.cpu.memory import empty
from minigpt_kernels.cpu.panel_packing import FLOAT32, emit_transpose, pack_panel
from minigpt_kernels.cpu.pointers import (
    Address,
    Floats,
    call_routine,
    create_typer,
    define_intrinsic,
    emit_loop,
    is_non_null,
    min_int,
    offset_pointer,
    prefetch,
)
from minigpt_kernels.cpu.target import LANES, LINE_WORDS, PANEL_WIDTH, TARGET, TILE_ROWS
from minigpt_kernels.cpu.vectors import emit_fma, emit_load, emit_splat, emit_store, load, splat, store

MAX_ROWS = 64  # above this, packing the matrix is faster
SMALL_BAND_ROWS, BAND_ROWS = TARGET.registers // 2, 16  # each row is one hardware prefetch stream
CHUNK_DEPTH = 384
MIN_TASK_SIZE = 2**15  # weights
ELEMENTS_PER_TASK = 4096
TRANSPOSED_BLOCK_ROWS = 16 * TILE_ROWS  # rows of a transposed matrix per macro-kernel call


@define_intrinsic(create_typer(types.void))
def _accumulate_tile(
    builder: Any, sums: Any, a: Any, a_stride: Any, row_count: Any, square: Any, square_stride: Any
) -> None:
    """Transpose the LANES × LANES block `square` in registers, and multiply every row of `a` by it."""
    rows = [emit_load(builder, offset_pointer(builder, square, (k, square_stride))) for k in range(LANES)]
    vectors = emit_transpose(builder, rows)
    with emit_loop(builder, row_count) as i:
        total = emit_load(builder, offset_pointer(builder, sums, (i, LANES)))
        for k, vector in enumerate(vectors):
            scalar = builder.load(offset_pointer(builder, a, (i, a_stride), (k, 1)))
            total = emit_fma(builder, vector, emit_splat(builder, scalar), total)
        emit_store(builder, offset_pointer(builder, sums, (i, LANES)), total)


@Kernel
def _gemv_chunk(
    task: int, sums: Floats, macrokernel: Address, zeros: Floats, out: Floats, a: Floats, b: Floats, bias: Floats,
    row_count: int, column_count: int, depth: int, strip_width: int,
) -> None:
    """Compute the partial sums of one CHUNK_DEPTH chunk. Columns are split only for load balancing."""
    strip_count = (column_count + strip_width - 1) // strip_width
    chunk, first_column = task // strip_count, task % strip_count * strip_width
    width = min_int(strip_width, column_count - first_column)
    end = min_int(chunk * CHUNK_DEPTH + CHUNK_DEPTH, depth)
    sums_stride = strip_width + LINE_WORDS
    for i in range(row_count):
        for j in range(0, width, LANES):
            store(
                sums + i * sums_stride + j,
                load(bias + first_column + j, LANES if is_non_null(bias) and chunk == 0 else 0),
            )
    band_rows = SMALL_BAND_ROWS if row_count <= 4 else BAND_ROWS
    prefetching = row_count > 3 and width == column_count  # otherwise the hardware prefetcher is faster
    for k in range(chunk * CHUNK_DEPTH, end, band_rows):
        band = b + k * column_count + first_column
        prefetch_rows = band_rows if prefetching and k + band_rows < end else 0
        for j in range(0, width, MAX_COLUMNS):
            span = min_int(MAX_COLUMNS, width - j)
            call_routine(
                macrokernel, row_count, span, band_rows, a + k, depth, 1, band + j, column_count, LANES, PANEL_WIDTH,
                sums + j, sums_stride, sums + j, sums_stride,
                band + band_rows * (column_count + j), span, prefetch_rows, span,
                zeros, 0, zeros,
            )
    for i in range(row_count):
        for j in range(0, width, LANES):
            store(out + (chunk * row_count + i) * column_count + first_column + j, load(sums + i * sums_stride + j))


@Kernel
def _reduce_chunks(task: int, scratch: Floats, out: Floats, chunks: Floats, chunk_count: int, size: int) -> None:
    for i in range(task * ELEMENTS_PER_TASK, min_int(task * ELEMENTS_PER_TASK + ELEMENTS_PER_TASK, size), LANES):
        total = load(chunks + i)
        for chunk in range(1, chunk_count):
            total += load(chunks + chunk * size + i)
        store(out + i, total)


@Kernel
def _gemv_transposed(
    task: int, sums: Floats, out: Floats, a: Floats, b: Floats, row_count: int, column_count: int, depth: int,
    strip_width: int,
) -> None:
    for j in range(task * strip_width, min_int(task * strip_width + strip_width, column_count), LANES):
        column = min_int(j, column_count - LANES)  # the last vector overlaps the previous one
        for i in range(row_count):
            store(sums + i * LANES, splat(0))
        for k in range(0, depth, LANES):
            for n in range(0, LANES * LANES, LINE_WORDS):
                prefetch(b + (column + LANES) * depth + k * LANES + n)
            _accumulate_tile(sums, a + k, depth, row_count, b + column * depth + k, depth)
        for i in range(row_count):
            store(out + i * column_count + column, load(sums + i * LANES))


@Kernel
def _gemv_swapped(
    task: int, scratch: Floats, macrokernel: Address, pack_panel: Address, zeros: Floats, out: Floats, a: Floats,
    b: Floats, row_count: int, column_count: int, depth: int, strip_width: int,
) -> None:
    """Compute A Bᵀ as (B Aᵀ)ᵀ, which transposes only the small matrices. A needs enough rows to fill vectors."""
    padded = (row_count + LANES - 1) // LANES * LANES
    a_columns, block_out = scratch, scratch + depth * padded
    rows = block_out + TRANSPOSED_BLOCK_ROWS * padded
    call_routine(pack_panel, a_columns, padded, a, depth, row_count, depth, FLOAT32, 1)
    end = min_int(task * strip_width + strip_width, column_count)
    for j in range(task * strip_width, end, TRANSPOSED_BLOCK_ROWS):
        count = min_int(TRANSPOSED_BLOCK_ROWS, end - j)
        call_routine(
            macrokernel, count, padded, depth, b + j * depth, depth, 1, a_columns, padded, LANES, PANEL_WIDTH,
            zeros, 0, block_out, padded, zeros, 0, 0, 0, zeros, 0, zeros,
        )
        call_routine(pack_panel, rows, TRANSPOSED_BLOCK_ROWS, block_out, padded, count, row_count, FLOAT32, 1)
        for i in range(row_count):
            for n in range(0, count, LANES):
                store(out + i * column_count + j + n, load(rows + i * TRANSPOSED_BLOCK_ROWS + n), count - n)


def can_use_gemv(row_count: int, column_count: int, depth: int, transposed: bool, bias: Array | None) -> bool:
    """Return whether `gemv` supports this shape and outperforms GEMM on it. Partial blocks are unsupported."""
    is_aligned = bias is None and column_count >= LANES if transposed else column_count % LANES == 0
    # A row stride that is a multiple of 4 KiB maps all rows to one cache set.
    has_set_conflicts = not transposed and column_count % 1024 == 0
    return is_aligned and row_count <= (SMALL_ROW_COUNT if has_set_conflicts else MAX_ROWS) and depth % BAND_ROWS == 0


def _launch_transposed_gemv(out: Array, a: Array, b: Array) -> None:
    (row_count, depth), column_count = a.shape, len(b)
    if row_count <= 8:
        strip_width = round_up(ceil_div(4 * MIN_TASK_SIZE, depth), LINE_WORDS)
        _gemv_transposed(
            ceil_div(column_count, strip_width), out, a, b, *out.shape,
            depth, strip_width, scratch_size=row_count * LANES,
        )
    else:
        strip_width = 8 * TRANSPOSED_BLOCK_ROWS
        scratch = round_up(row_count, LANES) * (depth + 2 * TRANSPOSED_BLOCK_ROWS)
        routines = MACROKERNELS[32].address, pack_panel.address, ZEROS
        _gemv_swapped(
            ceil_div(column_count, strip_width), *routines, out,
            a, b, *out.shape, depth, strip_width, scratch_size=scratch,
        )


def gemv(a: Array, b: Array, transposed: bool, bias: Array | None) -> Array:
    """Return a @ b + bias, or a @ bᵀ if `transposed`. `b` is C-contiguous."""
    (row_count, depth), column_count = a.shape, len(b) if transposed else b.shape[1]
    out = empty(row_count, column_count)
    if transposed:
        _launch_transposed_gemv(out, a, b)
        return out
    chunk_count = ceil_div(depth, CHUNK_DEPTH)
    thread_count = threads.get_thread_count()
    max_strip_count = ceil_div(b.size, MIN_TASK_SIZE * chunk_count)
    strip_count = min(thread_count // math.gcd(thread_count, chunk_count), max_strip_count)
    strip_width = round_up(ceil_div(column_count, strip_count), LINE_WORDS)
    chunks = out if chunk_count == 1 else empty(chunk_count, *out.shape)
    _gemv_chunk(
        chunk_count * ceil_div(column_count, strip_width),
        MACROKERNELS[32].address, ZEROS, chunks, a, b, bias, *out.shape, depth, strip_width,
        scratch_size=row_count * (strip_width + LINE_WORDS), prefetch_weights=b,
    )
    if chunk_count > 1:
        _reduce_chunks(ceil_div(out.size, ELEMENTS_PER_TASK), out, chunks, chunk_count, out.size)
    return out

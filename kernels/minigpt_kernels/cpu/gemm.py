"""GEMM: out = initial + A B for float32 arrays, multiplied in float32 or bfloat16. Any operand may be transposed.

With many rows it is compute-bound: each block of B is packed into panels, and reused from cache for every row of
A. With few rows it is memory-bound, and dispatches to gemv.py. No packed copy of the weights persists between calls,
so they can be updated at any time.
"""

from minigpt.ops.arrays import Array
from minigpt_kernels.cpu import threads
from minigpt_kernels.cpu.gemv import CHUNK_DEPTH, can_use_gemv, gemv
from minigpt_kernels.cpu.launch import Kernel, ceil_div, round_up
from minigpt_kernels.cpu.macrokernel import MACROKERNELS, ZEROS
from minigpt_kernels.cpu.memory import as_float32, empty, validate_output
from minigpt_kernels.cpu.microkernel import FORMATS
from minigpt_kernels.cpu.panel_packing import BFLOAT16, BFLOAT16_COLUMN_PAIR, BFLOAT16_ROW_PAIR, FLOAT32, pack_panel
from minigpt_kernels.cpu.pointers import Address, Floats, call_routine, is_non_null, min_int
from minigpt_kernels.cpu.target import BLOCK_WIDTH, LANES, LINE_WORDS, PANEL_WIDTH, TILE_ROWS

MAX_TASK_ROWS = 1032  # so that a task's block of A fits the L3 cache
MAX_BLOCK_STEPS = 768 if LANES == 16 else 384  # so that a packed block of B fits the L2 cache
MIN_TASK_SIZE = 2**17  # multiply-adds


@Kernel
def _gemm(
    task: int, scratch: Floats, macrokernel: Address, pack_panel: Address, a: Floats, a_stride: int, a_per_word: int,
    b: Floats, b_transposed: int, b_per_word: int, initial: Floats, initial_stride: int, out: Floats,
    row_count: int, column_count: int, depth: int, rows_per_task: int,
    strip_width: int, block_depth: int, split_k: int, zeros: Floats,
) -> None:
    """Multiply `rows_per_task` rows of `a` by `strip_width` columns of `b`, packed BLOCK_WIDTH columns at a time."""
    strip_count = (column_count + strip_width - 1) // strip_width
    row, first_column = task // strip_count * rows_per_task, task % strip_count * strip_width
    rows, end = min_int(rows_per_task, row_count - row), min_int(first_column + strip_width, column_count)
    encoding = FLOAT32 if b_per_word == 1 else BFLOAT16_COLUMN_PAIR if b_transposed else BFLOAT16_ROW_PAIR
    b_row_stride, b_column_stride, b_stride = (1, depth, depth) if b_transposed else (column_count, 1, column_count)
    for column in range(first_column, end, BLOCK_WIDTH):
        width, destination = min_int(BLOCK_WIDTH, end - column), out + row * column_count + column
        for k in range(0, depth, block_depth):
            length = min_int(block_depth, depth - k)
            for j in range(0, width, PANEL_WIDTH):
                shape = (
                    (min_int(PANEL_WIDTH, width - j), length) if b_transposed
                    else (length, min_int(PANEL_WIDTH, width - j))
                )
                source = b + k * b_row_stride + (column + j) * b_column_stride
                call_routine(
                    pack_panel, scratch + j * block_depth, PANEL_WIDTH,
                    source, b_stride, shape[0], shape[1], encoding, b_transposed,
                )
            next_k, next_column = (k + block_depth, column) if k + block_depth < depth else (0, column + BLOCK_WIDTH)
            prefetch_shape = (
                (BLOCK_WIDTH, min_int(block_depth, depth - next_k)) if b_transposed
                else (min_int(block_depth, depth - next_k), BLOCK_WIDTH)
            )
            partial_sums, zero_operand = (destination, column_count), (zeros, 0)
            if k == 0:
                initial_operand = (
                    (initial + row * initial_stride + column, initial_stride) if is_non_null(initial) else zero_operand
                )
                addend_operand = zero_operand
            else:
                initial_operand, addend_operand = (
                    (zero_operand, partial_sums) if split_k else (partial_sums, zero_operand)
                )
            call_routine(
                macrokernel, rows, width, (length + b_per_word - 1) // b_per_word,
                a + row * a_stride + k // a_per_word, a_stride, 1,
                scratch, PANEL_WIDTH, LANES, PANEL_WIDTH * block_depth,
                initial_operand[0], initial_operand[1], destination, column_count,
                b + next_k * b_row_stride + next_column * b_column_stride, b_stride,
                prefetch_shape[0], prefetch_shape[1], addend_operand[0], addend_operand[1], zeros,
            )


@Kernel
def _pack_a_rows(
    task: int, scratch: Floats, pack_panel: Address, destination: Floats, destination_stride: int, a: Floats,
    row_count: int, depth: int, encoding: int, transposed: int, rows_per_task: int,
) -> None:
    first_row = task * rows_per_task
    rows, destination = min_int(rows_per_task, row_count - first_row), destination + first_row * destination_stride
    if depth % 2 and encoding == BFLOAT16:  # B's last pair is zero-padded, and 0 × uninitialised memory may be NaN
        for i in range(rows):
            destination[i * destination_stride + depth] = 0
    if transposed:
        call_routine(pack_panel, destination, destination_stride, a + first_row, row_count, depth, rows, encoding, 1)
    else:
        call_routine(
            pack_panel, destination, destination_stride, a + first_row * depth, depth, rows, depth, encoding, 0
        )


def _get_storage(x: Array) -> tuple[Array, bool]:
    """Return `x` or its transpose, whichever is C-contiguous, and whether it is the transpose."""
    transposed = x.flags.f_contiguous and not x.flags.c_contiguous
    return as_float32(x.T if transposed else x), transposed


def _pack_a(a: Array, bits: int) -> Array:
    """Return `a` as row-major words in the micro-kernel's format for `bits`."""
    (row_count, depth), values_per_word = a.shape, FORMATS[bits].per_dot
    a, transposed = _get_storage(a)
    if bits == 32 and not transposed:
        return a
    pair_encoding = BFLOAT16_ROW_PAIR if transposed else BFLOAT16_COLUMN_PAIR
    encoding = FLOAT32 if bits == 32 else BFLOAT16 if values_per_word == 1 else pair_encoding
    # An odd number of cache lines per row avoids set conflicts.
    width = round_up(ceil_div(depth, values_per_word), 2 * LINE_WORDS) + LINE_WORDS
    words = empty(round_up(row_count, LANES), width)
    _pack_a_rows(
        ceil_div(row_count, 64), pack_panel.address, words, width, a, row_count, depth, encoding, transposed, 64
    )
    return words


def partition_gemm(row_count: int, column_count: int, depth: int) -> tuple[int, int, int]:
    """Partition a `row_count` × `column_count` GEMM. Return the task count, and the rows and columns per task."""
    row_block_count = ceil_div(row_count, MAX_TASK_ROWS)
    if row_count > column_count:  # split by rows, so that a thread reads the rows that it wrote in the previous kernel
        row_block_count = max(
            row_block_count, min(threads.get_thread_count(), row_count * column_count * depth // MIN_TASK_SIZE)
        )
    rows_per_task = round_up(ceil_div(row_count, row_block_count), 2 * TILE_ROWS)
    row_block_count = ceil_div(row_count, rows_per_task)
    strip_width = BLOCK_WIDTH * ceil_div(MIN_TASK_SIZE, max(rows_per_task, TILE_ROWS) * BLOCK_WIDTH * depth)
    return row_block_count * ceil_div(column_count, strip_width), rows_per_task, strip_width


def gemm(a: Array, b: Array, bits: int, bias: Array | None = None, add_to: Array | None = None) -> Array:
    """Return a @ b + bias, or accumulate a @ b into `add_to`.  (M, K), (K, N) -> (M, N)"""
    if add_to is not None and not add_to.flags.c_contiguous:
        return gemm(b.T, a.T, bits, add_to=validate_output(add_to.T)).T
    (row_count, depth), column_count = a.shape, b.shape[1]
    if len(b) != depth or (add_to is not None and add_to.shape != (row_count, column_count)):
        out_shape = (row_count, column_count) if add_to is None else add_to.shape
        raise ValueError(f"cannot multiply {a.shape} by {b.shape} into {out_shape}: expected (M, K), (K, N), (M, N)")
    bias = None if bias is None else as_float32(bias)
    b, b_transposed = _get_storage(b)
    sizes = row_count, column_count, depth
    if bits == 32 and add_to is None and can_use_gemv(*sizes, b_transposed, bias):
        return gemv(as_float32(a), b, b_transposed, bias)
    out = empty(row_count, column_count) if add_to is None else validate_output(add_to)
    initial = (bias, 0) if add_to is None else (out, column_count)
    fmt, words, (task_count, rows_per_task, strip_width) = FORMATS[bits], _pack_a(a, bits), partition_gemm(*sizes)
    split_k = bits == 32 and add_to is None and not b_transposed  # reproduces the summation order of `gemv`
    block_count = ceil_div(depth, MAX_BLOCK_STEPS * fmt.values_per_word)
    block_depth = CHUNK_DEPTH if split_k else round_up(ceil_div(depth, block_count), LANES * fmt.values_per_word)
    _gemm(
        task_count, MACROKERNELS[bits].address, pack_panel.address, words, words.shape[1], fmt.per_dot, b, b_transposed,
        fmt.values_per_word, *initial, out, *sizes, rows_per_task, strip_width,
        block_depth, split_k, ZEROS, scratch_size=block_depth * BLOCK_WIDTH,
    )
    return out

"""Panel packing: copy a float32 block into the micro-kernel's layout, optionally transposed or in bfloat16.

Bound by cache bandwidth. A transpose moves LANES × LANES tiles through registers, so every access is a full vector.
"""

from typing import Any

from llvmlite import ir
from numba import types

from minigpt_kernels.cpu.jit import jit_inline
from minigpt_kernels.cpu.pointers import (
    Floats,
    allocate_stack_tile,
    create_typer,
    define_intrinsic,
    min_int,
    offset_pointer,
)
from minigpt_kernels.cpu.routine import Routine
from minigpt_kernels.cpu.target import LANES, PANEL_WIDTH
from minigpt_kernels.cpu.vectors import (
    WORD,
    WORD_IR,
    Vector,
    emit_load,
    emit_shuffle,
    emit_store,
    float_to_bits,
    load,
    store,
)

# Encodings of a packed word.
FLOAT32, BFLOAT16, BFLOAT16_COLUMN_PAIR, BFLOAT16_ROW_PAIR = range(4)


@jit_inline
def round_to_bfloat16(x: Vector) -> Vector:
    """Round `x` to the nearest bfloat16, ties to even, and return it in the upper half of each word."""
    bits = float_to_bits(x)
    return (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000


@define_intrinsic(create_typer(WORD))
def pack_upper_halves(builder: Any, first: Any, second: Any) -> Any:
    """Concatenate the upper 16 bits of every word of `first` and `second` into one vector."""
    halves = [builder.bitcast(words, ir.VectorType(ir.IntType(16), 2 * LANES)) for words in (first, second)]
    return builder.bitcast(emit_shuffle(builder, halves[0], halves[1], range(1, 4 * LANES, 2)), WORD_IR)


def emit_transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose the LANES vectors in `rows` in log₂(LANES) rounds, each interleaving the upper and lower halves."""
    half = LANES // 2
    interleavings = [[lane for i in range(start, start + half) for lane in (i, i + LANES)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [emit_shuffle(builder, rows[i], rows[i + half], lanes) for i in range(half) for lanes in interleavings]
    return rows


@define_intrinsic(create_typer(types.void))
def _transpose_tile(builder: Any, destination: Any, destination_stride: Any, source: Any, source_stride: Any) -> None:
    rows = [emit_load(builder, offset_pointer(builder, source, (i, source_stride))) for i in range(LANES)]
    for i, row in enumerate(emit_transpose(builder, rows)):
        emit_store(builder, offset_pointer(builder, destination, (i, destination_stride)), row)


@jit_inline
def _load_words(
    source: Floats, source_stride: int, row_count: int, column_count: int, i: int, j: int, encoding: int
) -> Vector:
    """Load the packed vector at row `i` and word `j`, before any transpose. Lanes outside the block are 0."""
    if encoding == BFLOAT16_ROW_PAIR:
        first = load(source + 2 * i * source_stride + j, column_count - j if 2 * i < row_count else 0)
        second = load(source + (2 * i + 1) * source_stride + j, column_count - j if 2 * i + 1 < row_count else 0)
        return (round_to_bfloat16(first) >> 16) | round_to_bfloat16(second)
    if encoding == BFLOAT16_COLUMN_PAIR:
        address, remaining = source + i * source_stride + 2 * j, column_count - 2 * j if i < row_count else 0
        return pack_upper_halves(
            round_to_bfloat16(load(address, remaining)), round_to_bfloat16(load(address + LANES, remaining - LANES))
        )
    x = load(source + i * source_stride + j, column_count - j if i < row_count else 0)
    return round_to_bfloat16(x) if encoding == BFLOAT16 else float_to_bits(x)


@Routine
def pack_panel(
    destination: Floats, destination_stride: int, source: Floats, source_stride: int, row_count: int, column_count: int,
    encoding: int, transposed: int,
) -> None:
    """Pack `source` into `destination`, zero-padded to full vectors, or to full squares if `transposed`."""
    height = (row_count + 1) // 2 if encoding == BFLOAT16_ROW_PAIR else row_count
    width = (column_count + 1) // 2 if encoding == BFLOAT16_COLUMN_PAIR else column_count
    if not transposed and encoding == FLOAT32 and width == PANEL_WIDTH:  # fast path for the most frequent case
        for i in range(height):
            for j in range(0, PANEL_WIDTH, LANES):
                store(destination + i * destination_stride + j, load(source + i * source_stride + j))
        return
    if not transposed:
        for i in range(height):
            for j in range(0, width, LANES):
                store(
                    destination + i * destination_stride + j,
                    _load_words(source, source_stride, row_count, column_count, i, j, encoding),
                )
        return
    square = allocate_stack_tile()
    for i in range(0, height, LANES):
        for j in range(0, width, LANES):
            address, address_stride = source + i * source_stride + j, source_stride
            if encoding != FLOAT32 or min_int(height - i, width - j) < LANES:
                for k in range(LANES):
                    store(
                        square + k * LANES,
                        _load_words(source, source_stride, row_count, column_count, i + k, j, encoding),
                    )
                address, address_stride = square, LANES
            _transpose_tile(destination + j * destination_stride + i, destination_stride, address, address_stride)

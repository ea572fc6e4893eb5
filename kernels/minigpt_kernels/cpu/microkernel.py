"""The GEMM micro-kernel: the innermost loop of every matrix product, for all precisions and targets.

Compute-bound. A core issues two vector FMAs per cycle only if few operands come from memory, so the micro-kernel
keeps a tile of up to 6 rows × 4 vectors of accumulators in registers. Each step loads 4 vectors of B and 6 scalars of
A, and performs 24 FMAs.

Operands are 4-byte words that pack one float32, two bfloat16, four int8 or eight int4 values, adjacent along the depth
(K) axis. A dot-product instruction consumes one word per lane. If it takes fewer values than a word of B holds, the
word is unpacked into subwords. Every sum accumulates in depth order for all tile sizes, so a row's result is
batch-invariant.
"""

from itertools import chain
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from minigpt.ops.precision import GROUP_SIZE
from minigpt_kernels.cpu.pointers import (
    I32,
    I64,
    allocate_stack_tile,
    emit_llvm_call,
    emit_loop,
    emit_opaque_copy,
    offset_pointer,
    prefetch,
)
from minigpt_kernels.cpu.target import LANES, LINE_WORDS, PANEL_WIDTH, TARGET, TILE_ROWS
from minigpt_kernels.cpu.vectors import FLOAT_IR, WORD_IR, emit_fma, emit_load, emit_shuffle, emit_splat, emit_store

type Tile = list[list[Any]]  # IR vectors, by row and column

HALF_IR, PAIRS_IR = (ir.VectorType(ir.IntType(16), count) for count in (LANES, 2 * LANES))
ONES = PAIRS_IR([1] * 2 * LANES)


class OperandFormat(NamedTuple):
    bits: int  # per value of B
    per_dot: int  # values per word of A, which one dot-product instruction consumes
    zero_point: int = 0  # added to B's integer codes to make them unsigned
    int16_accumulation: bool = False  # whether partial sums are accumulated in int16

    @property
    def values_per_word(self) -> int:
        return 32 // self.bits

    @property
    def subword_count(self) -> int:
        return self.values_per_word // self.per_dot

    @property
    def tile_rows(self) -> int:
        """Return the tile's row count. Without a dot-product instruction, integer products need temporary registers."""
        return 4 if self.bits <= 8 and TARGET.registers == 16 and not TARGET.int8_dot else TILE_ROWS


_per_integer_dot = 4 if TARGET.int8_dot or TARGET.byte_pair_dot else 2
_int16_accumulation = bool(TARGET.byte_pair_dot and not TARGET.int8_dot)
_dot_is_signed = "sdot" in (TARGET.int8_dot or "")
FORMATS = {
    32: OperandFormat(32, 1),
    16: OperandFormat(16, 2 if TARGET.bfloat16_dot else 1),
    8: OperandFormat(8, _per_integer_dot, zero_point=0 if _dot_is_signed else 128),
    4: OperandFormat(4, _per_integer_dot, zero_point=8, int16_accumulation=_int16_accumulation),
}


class Operands(NamedTuple):
    """The IR values for out = initial + addend + A B. Strides are in words."""

    steps: Any  # words of B along the depth axis
    a: Any
    a_stride: Any
    a_step: Any
    b: Any
    b_step: Any
    b_vector_stride: Any
    initial: Any
    initial_stride: Any  # 0 for a bias
    out: Any
    out_stride: Any
    addend: Any  # float32: a tile that is added last; other formats: one scalar per row, added first
    addend_stride: Any
    a_scales: Any  # integer formats: each group's scale and zero-point correction, with row stride `a_stride`
    prefetch: Any = None  # from this address, each step prefetches as many cache lines as it reads from B
    prefetch_step: Any = None
    prefetch_panel: Any = None
    panel_count: Any = None  # consecutive panels of B per call
    b_panel_stride: Any = None


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat type, which llvmlite does not define."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash("bfloat")


def _extract_subword(builder: Any, fmt: OperandFormat, words: Any, subword: int) -> Any:
    """Extract subword number `subword` from each of B's `words`, widened to the element type of A."""
    if fmt.subword_count == 1:
        return words
    if fmt.bits == 16:
        return builder.and_(words, WORD_IR(-(2**16))) if subword else builder.shl(words, WORD_IR(16))
    halves = builder.lshr(builder.bitcast(words, PAIRS_IR), PAIRS_IR([subword * fmt.bits] * 2 * LANES))
    mask = sum((2**fmt.bits - 1) << shift for shift in range(0, 16, 32 // fmt.per_dot))
    return builder.and_(halves, PAIRS_IR([mask] * 2 * LANES))


def _emit_pair_dot(builder: Any, x: Any, y: Any) -> Any:
    """Sum the two int16 products of `x` and `y` per lane, in the IR pattern that LLVM lowers to x86's pmaddwd."""
    products = builder.mul(*(builder.sext(pairs, ir.VectorType(I32, 2 * LANES)) for pairs in (x, y)))
    return builder.add(*(emit_shuffle(builder, products, products, range(parity, 2 * LANES, 2)) for parity in (0, 1)))


def _emit_dot(builder: Any, fmt: OperandFormat, accumulator: Any, x: Any, w: Any) -> Any:
    """Return `accumulator` plus the lane-wise dot product of the values packed in `x` and `w`."""

    def cast_operands(element: Any) -> list[Any]:
        return [builder.bitcast(words, ir.VectorType(element, LANES * fmt.per_dot)) for words in (w, x)]

    if fmt.per_dot == 1:
        return emit_fma(builder, builder.bitcast(w, FLOAT_IR), builder.bitcast(x, FLOAT_IR), accumulator)
    if fmt.bits == 16:
        return emit_llvm_call(builder, str(TARGET.bfloat16_dot), FLOAT_IR, accumulator, *cast_operands(_BFloat()))
    if TARGET.int8_dot:
        return emit_llvm_call(builder, TARGET.int8_dot, WORD_IR, accumulator, *cast_operands(ir.IntType(8)))
    if TARGET.byte_pair_dot:  # cannot saturate: adjacent values of A sum to at most 128
        pairs = emit_llvm_call(builder, TARGET.byte_pair_dot, PAIRS_IR, *cast_operands(ir.IntType(8)))
        return builder.add(accumulator, pairs if fmt.int16_accumulation else _emit_pair_dot(builder, pairs, ONES))
    return builder.add(accumulator, _emit_pair_dot(builder, *cast_operands(ir.IntType(16))))


def _emit_prefetches(builder: Any, operands: Operands, step: Any, line_count: int) -> None:
    for line in range(max(line_count, 1) if operands.prefetch else 0):
        line_stride = builder.udiv(operands.prefetch_step, I64(max(PANEL_WIDTH // LINE_WORDS, 1)))
        address = offset_pointer(builder, operands.prefetch, (step, operands.prefetch_step), (line, line_stride))
        prefetch.emit(builder, address)


def _load_vector(builder: Any, pointer: Any, *terms: tuple[Any, Any], ir_type: Any = FLOAT_IR) -> Any:
    """Load the vector at pointer + Σ index · stride."""
    return emit_load(builder, offset_pointer(builder, pointer, *terms), ir_type)


def _broadcast_word(builder: Any, pointer: Any, *terms: tuple[Any, Any]) -> Any:
    """Load the word at pointer + Σ index · stride into every lane."""
    return emit_splat(builder, emit_load(builder, offset_pointer(builder, pointer, *terms), I32), WORD_IR)


def emit_depth_loop(builder: Any, fmt: OperandFormat, operands: Operands, initial_tile: Tile) -> Tile:
    """Emit the loop over the depth axis. Each step adds an outer product to the accumulators."""
    accumulators = [[cgutils.alloca_once_value(builder, initial) for initial in row] for row in initial_tile]
    with emit_loop(builder, operands.steps) as step:
        _emit_prefetches(builder, operands, step, PANEL_WIDTH // LINE_WORDS)
        b_vectors = [
            _load_vector(builder, operands.b, (step, operands.b_step), (j, operands.b_vector_stride), ir_type=WORD_IR)
            for j in range(len(initial_tile[0]))
        ]
        for subword in range(fmt.subword_count):
            weights = [_extract_subword(builder, fmt, vector, subword) for vector in b_vectors]
            depth = builder.add(builder.mul(step, I64(fmt.subword_count)), I64(subword))
            for i, row in enumerate(accumulators):
                x = _broadcast_word(builder, operands.a, (i, operands.a_stride), (depth, operands.a_step))
                for accumulator, w in zip(row, weights, strict=True):
                    builder.store(_emit_dot(builder, fmt, builder.load(accumulator), x, w), accumulator)
    return [[builder.load(accumulator) for accumulator in row] for row in accumulators]


def _slice_depth(
    builder: Any, fmt: OperandFormat, operands: Operands, index: Any, steps: int, has_scales: bool
) -> Operands:
    """Return the operands of depth block number `index`, where each block has `steps` steps."""

    def advance_pointer(pointer: Any, step_stride: Any) -> Any:
        half_steps = 2 * steps + has_scales  # the bfloat16 scales occupy half a step
        block_stride = builder.udiv(builder.mul(step_stride, I64(half_steps)), I64(2))
        return offset_pointer(builder, pointer, (index, block_stride))

    a_block = offset_pointer(builder, operands.a, (index, steps * fmt.subword_count))
    prefetch_base = operands.prefetch and advance_pointer(operands.prefetch, operands.prefetch_step)
    b_block = advance_pointer(operands.b, I64(PANEL_WIDTH))
    return operands._replace(steps=I64(steps), a=a_block, b=b_block, prefetch=prefetch_base)


def _spill_tile(builder: Any, tile: Tile) -> Tile:
    """Spill `tile` to the stack to free its registers, and return the address of each vector."""
    buffer = emit_opaque_copy(builder, allocate_stack_tile.emit(builder))
    addresses = [
        [offset_pointer(builder, buffer, (i, PANEL_WIDTH), (j, LANES)) for j in range(len(row))]
        for i, row in enumerate(tile)
    ]
    for address, vector in zip(chain(*addresses), chain(*tile), strict=True):
        emit_store(builder, address, vector)
    return addresses


def _accumulate_int16(builder: Any, fmt: OperandFormat, operands: Operands, initial_tile: Tile) -> Tile:
    """Accumulate each half-group in int16. Its 16 pair sums of at most 15 × 128 each cannot overflow."""

    def accumulate_half_depth(index: int) -> Tile:
        step_count = GROUP_SIZE // fmt.values_per_word // 2
        block = _slice_depth(builder, fmt, operands, I64(index), step_count, has_scales=False)
        return emit_depth_loop(builder, fmt, block, [[PAIRS_IR(None)] * len(row) for row in initial_tile])

    def combine_partial_sums(initial: Any, first_address: Any, second: Any) -> Any:
        first_sums = _emit_pair_dot(builder, emit_load(builder, first_address, PAIRS_IR), ONES)
        return builder.add(initial, builder.add(first_sums, _emit_pair_dot(builder, second, ONES)))

    first_half = _spill_tile(builder, accumulate_half_depth(0))
    second_half = accumulate_half_depth(1)
    return [list(map(combine_partial_sums, *rows)) for rows in zip(initial_tile, first_half, second_half, strict=True)]


def _accumulate_groups(builder: Any, fmt: OperandFormat, operands: Operands, initial_tile: Tile) -> Tile:
    """Accumulate each quantisation group exactly in integers, then scale it and add it to the float32 sums."""
    row_count, vector_count = len(initial_tile), len(initial_tile[0])
    steps, addresses = GROUP_SIZE // fmt.values_per_word, _spill_tile(builder, initial_tile)
    accumulate_group = _accumulate_int16 if fmt.int16_accumulation else emit_depth_loop
    with emit_loop(builder, builder.udiv(operands.steps, I64(steps))) as group:
        block = _slice_depth(builder, fmt, operands, group, steps, has_scales=True)
        scales = [
            offset_pointer(builder, operands.a_scales, (i, operands.a_stride), (group, 2)) for i in range(row_count)
        ]
        corrections = [[_broadcast_word(builder, scale, (1, 1))] * vector_count for scale in scales]
        dots = accumulate_group(builder, fmt, block, corrections)
        _emit_prefetches(builder, block, steps, PANEL_WIDTH // 2 // LINE_WORDS)
        for j in range(vector_count):
            halves = _load_vector(builder, block.b, (steps, PANEL_WIDTH), (j, LANES // 2), ir_type=HALF_IR)
            column_scales = builder.bitcast(builder.shl(builder.zext(halves, WORD_IR), WORD_IR(16)), FLOAT_IR)
            for row, row_dots, scale in zip(addresses, dots, scales, strict=True):
                scaled = builder.fmul(builder.sitofp(row_dots[j], FLOAT_IR), emit_splat(builder, builder.load(scale)))
                emit_store(builder, row[j], emit_fma(builder, scaled, column_scales, emit_load(builder, row[j])))
    return [[emit_load(builder, address) for address in row] for row in addresses]


def _emit_panel(builder: Any, fmt: OperandFormat, row_count: int, vector_count: int, operands: Operands) -> None:
    """Emit the product for one panel of B: load `operands.initial`, accumulate over the depth axis, and store it."""
    sums = [
        [_load_vector(builder, operands.initial, (i, operands.initial_stride), (j, LANES)) for j in range(vector_count)]
        for i in range(row_count)
    ]
    if fmt.bits < 32:
        # These operands are always packed, so their strides are compile-time constants.
        operands = operands._replace(a_step=1, b_step=PANEL_WIDTH, b_vector_stride=LANES)
        addends = [
            emit_splat(builder, builder.load(offset_pointer(builder, operands.addend, (i, operands.addend_stride))))
            for i in range(row_count)
        ]
        sums = [[builder.fadd(initial, addend) for initial in row] for row, addend in zip(sums, addends, strict=True)]
    accumulate_tile = emit_depth_loop if fmt.bits >= 16 else _accumulate_groups
    for i, row in enumerate(accumulate_tile(builder, fmt, operands, sums)):
        for j, result in enumerate(row):
            if fmt.bits == 32:
                addend = _load_vector(builder, operands.addend, (i, operands.addend_stride), (j, LANES))
                result = builder.fadd(result, addend)
            emit_store(builder, offset_pointer(builder, operands.out, (i, operands.out_stride), (j, LANES)), result)


def emit_microkernel(builder: Any, fmt: OperandFormat, row_count: int, vector_count: int, operands: Operands) -> None:
    """Emit the micro-kernel for a tile of `row_count` × `vector_count` vectors, looped over consecutive panels."""
    with emit_loop(builder, operands.panel_count) as panel:
        pointers = operands.initial, operands.out, operands.addend
        initial, out, addend = (offset_pointer(builder, pointer, (panel, PANEL_WIDTH)) for pointer in pointers)
        weights = offset_pointer(builder, operands.b, (panel, operands.b_panel_stride))
        prefetch_base = operands.prefetch
        if prefetch_base:
            prefetch_base = offset_pointer(builder, prefetch_base, (panel, operands.prefetch_panel))
        addend = addend if fmt.bits == 32 else operands.addend
        operands = operands._replace(initial=initial, out=out, addend=addend, b=weights, prefetch=prefetch_base)
        _emit_panel(builder, fmt, row_count, vector_count, operands)

"""Explicit SIMD for Numba: a vector is one register of LANES floats or 32-bit words, with overloaded operators.

A scalar operand is broadcast to every lane as float32, so a literal never promotes a sum to float64. The emitted LLVM
IR is portable, and compiles to AVX-512, AVX2, NEON or SSE.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from minigpt_kernels.cpu.jit import jit_inline
from minigpt_kernels.cpu.pointers import I32, I64, create_typer, define_intrinsic, emit_llvm_call, register_overload
from minigpt_kernels.cpu.target import LANES

Vector = Any
F32 = ir.FloatType()
FLOAT_IR, WORD_IR, MASK_IR = (ir.VectorType(element, LANES) for element in (F32, I32, ir.IntType(1)))
SUFFIX = f"v{LANES}f32"


class VectorType(types.Type):  # type: ignore[misc]
    pass


FLOAT, WORD, MASK = VectorType("float_vector"), VectorType("word_vector"), VectorType("mask_vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: Any) -> None:
        super().__init__(manager, vector_type, {FLOAT: FLOAT_IR, WORD: WORD_IR, MASK: MASK_IR}[vector_type])


def emit_shuffle(builder: Any, x: Any, y: Any, lanes: Any) -> Any:
    """Select `lanes` from the concatenation of `x` and `y`."""
    lanes = list(lanes)
    return builder.shuffle_vector(x, y, ir.VectorType(I32, len(lanes))(lanes))


def emit_splat(builder: Any, value: Any, vector_type: Any = FLOAT_IR) -> Any:
    """Broadcast the scalar `value` to every lane of `vector_type`. A vector is returned unchanged."""
    if isinstance(value.type, ir.VectorType):
        return value
    if value.type != vector_type.element:
        to_float = builder.sitofp if isinstance(value.type, ir.IntType) else builder.fptrunc
        convert = builder.trunc if vector_type.element == I32 else to_float
        value = convert(value, vector_type.element)
    first = builder.insert_element(vector_type(ir.Undefined), value, I32(0))
    return emit_shuffle(builder, first, first, [0] * vector_type.count)


def emit_load(builder: Any, pointer: Any, vector_type: Any = FLOAT_IR) -> Any:
    return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1)


def emit_store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def emit_fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
    return emit_llvm_call(builder, f"llvm.fmuladd.{SUFFIX}", FLOAT_IR, x, y, z)


def _register_operator(functions: list[Any], emit_float: Any, emit_word: Any, result: Any = None) -> None:
    def infer_type(*operands: Any) -> Any:
        vectors = [operand for operand in operands if isinstance(operand, VectorType)]
        return result or vectors[0] if vectors and len(operands) == 2 else None

    def emit_ir(builder: Any, x: Any, y: Any) -> Any:
        vector_type = x.type if isinstance(x.type, ir.VectorType) else y.type
        emit_operation = emit_float if vector_type == FLOAT_IR else emit_word
        return emit_operation(builder, emit_splat(builder, x, vector_type), emit_splat(builder, y, vector_type))

    patterns = [(VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)]
    for function in functions:
        register_overload(function, infer_type, emit_ir, patterns)


def _register_comparison(function: Any, symbol: str) -> None:
    def emit_float(builder: Any, x: Any, y: Any) -> Any:
        return builder.fcmp_ordered(symbol, x, y)

    def emit_word(builder: Any, x: Any, y: Any) -> Any:
        return builder.icmp_unsigned(symbol, x, y)

    _register_operator([function], emit_float, emit_word, MASK)


_Builder = ir.IRBuilder
_register_operator([operator.add, operator.iadd], _Builder.fadd, _Builder.add)
_register_operator([operator.sub], _Builder.fsub, _Builder.sub)
_register_operator([operator.mul], _Builder.fmul, _Builder.mul)
_register_operator([operator.truediv], _Builder.fdiv, None)
_register_operator([operator.and_], None, _Builder.and_)
_register_operator([operator.or_], None, _Builder.or_)
_register_operator([operator.xor], None, _Builder.xor)
_register_operator([operator.lshift], None, _Builder.shl)
_register_operator([operator.rshift], None, _Builder.lshr)  # words are unsigned
_register_comparison(operator.lt, "<")
_register_comparison(operator.gt, ">")
_register_comparison(operator.ge, ">=")
_register_comparison(operator.eq, "==")


@define_intrinsic(create_typer(FLOAT))
def splat(builder: Any, scalar: Any) -> Any:
    return emit_splat(builder, scalar)


@define_intrinsic(create_typer(WORD))
def iota(builder: Any, start: Any) -> Any:
    """Return the vector (start, start + 1, ..., start + LANES - 1)."""
    return builder.add(emit_splat(builder, start, WORD_IR), WORD_IR(list(range(LANES))))


def _emit_lane_mask(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", WORD_IR(list(range(LANES))), emit_splat(builder, count, WORD_IR))


@define_intrinsic(create_typer(FLOAT))
def load(builder: Any, pointer: Any, remaining: Any = None, fill: Any = None) -> Any:
    """Load a vector from `pointer`. Lanes at index ≥ `remaining` are not read, and are set to `fill` (default 0)."""
    if remaining is None:
        return emit_load(builder, pointer)
    with builder.if_else(builder.icmp_signed(">=", remaining, I64(LANES)), likely=True) as (full, partial):
        with full:
            vector, full_block = emit_load(builder, pointer), builder.block
        with partial:
            fill_vector = FLOAT_IR(None) if fill is None else emit_splat(builder, fill)
            address = builder.bitcast(pointer, FLOAT_IR.as_pointer())
            arguments = address, I32(4), _emit_lane_mask(builder, remaining), fill_vector
            tail = emit_llvm_call(builder, f"llvm.masked.load.{SUFFIX}.p0", FLOAT_IR, *arguments)
            partial_block = builder.block
    result = builder.phi(FLOAT_IR)
    result.add_incoming(vector, full_block)
    result.add_incoming(tail, partial_block)
    return result


@define_intrinsic(create_typer(types.void))
def store(builder: Any, pointer: Any, vector: Any, remaining: Any = None) -> None:
    """Store `vector` at `pointer`, masked to its first `remaining` lanes if specified."""
    if remaining is None:
        emit_store(builder, pointer, vector)
        return
    with builder.if_else(builder.icmp_signed(">=", remaining, I64(LANES)), likely=True) as (full, partial):
        with full:
            emit_store(builder, pointer, vector)
        with partial:
            arguments = builder.bitcast(vector, FLOAT_IR), builder.bitcast(pointer, FLOAT_IR.as_pointer()), I32(4)
            mask = _emit_lane_mask(builder, remaining)
            emit_llvm_call(builder, f"llvm.masked.store.{SUFFIX}.p0", ir.VoidType(), *arguments, mask)


@define_intrinsic(create_typer(FLOAT))
def fma(builder: Any, x: Any, y: Any, z: Any) -> Any:
    """Return the fused multiply-add x · y + z."""
    return emit_fma(builder, emit_splat(builder, x), emit_splat(builder, y), emit_splat(builder, z))


@define_intrinsic(create_typer(FLOAT))
def where(builder: Any, mask: Any, x: Any, y: Any) -> Any:
    return builder.select(mask, emit_splat(builder, x), emit_splat(builder, y))


def _emit_max(builder: Any, x: Any, y: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


@define_intrinsic(create_typer(FLOAT))
def maximum(builder: Any, x: Any, y: Any) -> Any:
    """Return the lane-wise maximum of `x` and `y`, or `y` in lanes where either operand is NaN."""
    return _emit_max(builder, emit_splat(builder, x), emit_splat(builder, y))


@define_intrinsic(create_typer(FLOAT))
def sqrt(builder: Any, x: Any) -> Any:
    return emit_llvm_call(builder, f"llvm.sqrt.{SUFFIX}", FLOAT_IR, x)


@define_intrinsic(create_typer(FLOAT))
def absolute(builder: Any, x: Any) -> Any:
    return emit_llvm_call(builder, f"llvm.fabs.{SUFFIX}", FLOAT_IR, x)


@define_intrinsic(create_typer(WORD))
def float_to_bits(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, WORD_IR)


@define_intrinsic(create_typer(FLOAT))
def bits_to_float(builder: Any, words: Any) -> Any:
    return builder.bitcast(words, FLOAT_IR)


@define_intrinsic(create_typer(FLOAT))
def int_to_float(builder: Any, words: Any) -> Any:
    return builder.sitofp(words, FLOAT_IR)


@define_intrinsic(create_typer(types.boolean))
def reduce_any(builder: Any, mask: Any) -> Any:
    return emit_llvm_call(builder, f"llvm.vector.reduce.or.v{LANES}i1", ir.IntType(1), mask)


def _emit_reduction(builder: Any, x: Any, combine: Callable[..., Any]) -> Any:
    while (half := x.type.count // 2) > 0:
        lower, upper = emit_shuffle(builder, x, x, range(half)), emit_shuffle(builder, x, x, range(half, 2 * half))
        x = combine(builder, lower, upper)
    return builder.extract_element(x, I32(0))


@define_intrinsic(create_typer(types.float32))
def reduce_sum(builder: Any, x: Any) -> Any:
    return _emit_reduction(builder, x, _Builder.fadd)


@define_intrinsic(create_typer(types.float32))
def reduce_max(builder: Any, x: Any) -> Any:
    return _emit_reduction(builder, x, _emit_max)


ROUNDING_BIAS = 1.5 * 2**23  # adding this rounds a float32 to an integer, which is left in the low mantissa bits
LOG2_E, LN2_HIGH = 1 / math.log(2), 710 / 1024  # few enough bits that n · LN2_HIGH is exact
LN2_LOW = math.log(2) - LN2_HIGH
INFINITY = math.inf


@jit_inline
def exp(x: Vector) -> Vector:
    """eˣ = 2ⁿ · eʳ with |r| ≤ ln(2) / 2, where a degree-6 Taylor polynomial has an error of 2e-7. Valid for x ≤ 88.

    Results below 1e-30 are flushed to 0, which keeps slow subnormal numbers out of subsequent products.
    """
    shifted = fma(x, LOG2_E, ROUNDING_BIAS)
    n = shifted - ROUNDING_BIAS
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x))
    series = fma(fma(fma(fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6), r, 1 / 2), r, 1), r, 1)
    return where(x < -69, 0, series * bits_to_float((float_to_bits(shifted) + 127) << 23))


@jit_inline
def find_max(x: Any, count: int) -> float:
    """Return the maximum of `count` floats at `x`. Four independent accumulators hide the comparison latency."""
    a = b = c = d = splat(-INFINITY)
    unrolled_end = count - count % (4 * LANES)
    for i in range(0, unrolled_end, 4 * LANES):
        a, b = maximum(load(x + i), a), maximum(load(x + i + LANES), b)
        c, d = maximum(load(x + i + 2 * LANES), c), maximum(load(x + i + 3 * LANES), d)
    for i in range(unrolled_end, count, LANES):
        a = maximum(load(x + i, count - i, -INFINITY), a)
    result: float = reduce_max(maximum(maximum(a, b), maximum(c, d)))
    return result


SUM_BLOCK_SIZE = 1024  # long sums accumulate in float32 within a block of this size, and in float64 across blocks

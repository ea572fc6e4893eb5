"""Byte and bit intrinsics for the BPE kernels, which Numba lacks, in portable LLVM IR."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from minigpt_kernels.cpu.pointers import I32, I64, Pointer, create_typer, define_intrinsic

I8 = ir.IntType(8)
BLOCK_BYTES = 64  # bytes classified at once: one bit each in an int64
HASH_MULTIPLIER = 0x2545F4914F6CDD1D  # multiplicative hashing mixes the key into the high bits


def _type_data_pointer(typing_context: Any, buffer: Any) -> Any:
    """Type a call that returns the data pointer of `buffer` (array or bytes), without retaining a reference."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return cgutils.create_struct_proxy(buffer)(context, builder, values[0]).data

    return Pointer(buffer.dtype)(buffer), emit_ir


get_pointer = intrinsic(_type_data_pointer)


@define_intrinsic(create_typer(types.int64))
def load_8_bytes(builder: Any, text: Any) -> Any:
    """Load eight unaligned bytes at `text` as a little-endian int64."""
    return builder.load(builder.bitcast(text, I64.as_pointer()), align=1)


@define_intrinsic(create_typer(types.void))
def copy_48_bytes(builder: Any, destination: Any, source: Any) -> None:
    """Copy 48 bytes from `source` to `destination`, in two or three vector moves."""
    cgutils.raw_memcpy(builder, destination, source, I64(48), 1)


@define_intrinsic(create_typer(types.int64))
def match_byte_range(builder: Any, text: Any, low: Any, high: Any) -> Any:
    """Return a mask of BLOCK_BYTES bits, in which bit k is set if low <= text[k] <= high."""
    vector, lanes = ir.VectorType(I8, BLOCK_BYTES), ir.VectorType(I32, BLOCK_BYTES)

    def splat_byte(value: Any) -> Any:
        first_lane = builder.insert_element(vector(None), builder.trunc(value, I8), I32(0))
        return builder.shuffle_vector(first_lane, first_lane, lanes(None))

    offsets = builder.sub(builder.load(builder.bitcast(text, vector.as_pointer()), align=1), splat_byte(low))
    return builder.bitcast(builder.icmp_unsigned("<=", offsets, splat_byte(builder.sub(high, low))), I64)


@define_intrinsic(create_typer(types.int64))
def count_bits(builder: Any, bits: Any) -> Any:
    return builder.ctpop(bits)


@define_intrinsic(create_typer(types.UniTuple(types.int64, 2)))
def pop_lowest_bit(builder: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit (64 if `bits` is 0), and `bits` with that bit cleared."""
    index = builder.cttz(bits, cgutils.false_bit)
    return cgutils.pack_array(builder, [index, builder.and_(bits, builder.sub(bits, I64(1)))])

"""Intrinsics for raw memory: typed pointers, prefetching, atomics, and calls by address.

Kernels take pointers instead of arrays, so that a call is a row of integers that compiled code can replay. There are no
bounds checks: the launchers compute the sizes, and `minigpt` validates token ids at its public interface.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model

from minigpt_kernels.cpu.numba_adapter import register_typer
from minigpt_kernels.cpu.target import TARGET

I32, I64 = ir.IntType(32), ir.IntType(64)


class Pointer(types.CPointer):  # type: ignore[misc]
    """A C pointer: `p[i]` is an element, and `p + i` is its address."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"pointer({dtype})"


register_model(Pointer)(models.PointerModel)
FLOATS, INTS, LONGS = Pointer(types.float32), Pointer(types.int32), Pointer(types.int64)

# The types of a kernel's parameters, besides int. Each is passed as 64 bits.
Floats = Annotated[Any, FLOATS]  # also for 4-byte words that pack several narrower values
Ints = Annotated[Any, INTS]
Longs = Annotated[Any, LONGS]
Doubles = Annotated[Any, Pointer(types.float64)]
FloatBits = Annotated[Any, types.int64, float]  # a Python float, decoded by `as_float64`
Address = Annotated[Any, types.int64]  # of a Routine, for `call_routine`


def define_intrinsic(typer: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that defines `emit_ir(builder, *values)` as an intrinsic, with its result typed by `typer`."""

    def wrap_emitter(emit_ir: Callable[..., Any]) -> Any:
        def reject_python_call(*arguments: Any) -> Any:
            raise TypeError(f"{emit_ir.__name__} runs only inside a kernel")

        vars(functools.update_wrapper(reject_python_call, emit_ir))["emit"] = emit_ir
        register_overload(reject_python_call, typer, emit_ir, [(types.VarArg(types.Any),)])
        return reject_python_call

    return wrap_emitter


def register_overload(
    function: Any, typer: Callable[..., Any], emit_ir: Callable[..., Any], patterns: list[Any]
) -> None:
    """Register `typer` and `emit_ir` as Numba's implementation of `function` for the argument types in `patterns`."""

    def lower_call(context: Any, builder: Any, _: Any, values: Any) -> Any:
        result = emit_ir(builder, *values)
        return context.get_dummy_value() if result is None else result

    register_typer(function, typer)
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower_call)


def create_typer(result: Any) -> Callable[..., Any]:
    """Return a typer whose result type is `result` for any arguments."""
    return lambda *_: result


def emit_llvm_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def offset_pointer(builder: Any, pointer: Any, *terms: tuple[Any, Any]) -> Any:
    """Return pointer + Σ index · stride, over the (index, stride) pairs in `terms`."""
    for index, stride in terms:
        pointer = builder.gep(pointer, [builder.mul(*(I64(n) if isinstance(n, int) else n for n in (index, stride)))])
    return pointer


@contextmanager
def emit_loop(builder: Any, count: Any) -> Iterator[Any]:
    """Emit a loop of max(count, 1) iterations. Unrolling is disabled, since hoisted loads would spill registers."""
    preheader, body = builder.block, builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(I64)
    index.add_incoming(I64(0), preheader)
    yield index
    next_index, end = builder.add(index, I64(1)), builder.append_basic_block()
    index.add_incoming(next_index, builder.block)
    # LLVM's loop id is a unique node that references itself.
    hints = builder.module.add_metadata([builder.module.get_unique_name("loop")])
    hints.operands = (hints, builder.module.add_metadata(["llvm.loop.unroll.disable"]))
    builder.cbranch(builder.icmp_signed("<", next_index, count), body, end).set_metadata("llvm.loop", hints)
    builder.position_at_end(end)


def emit_opaque_copy(builder: Any, value: Any) -> Any:
    """Copy `value`, a pointer or integer, through empty inline assembly, as an LLVM optimisation barrier."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=True)


def emit_int64_cast(builder: Any, value: Any) -> Any:
    if isinstance(value.type, ir.PointerType):
        return builder.ptrtoint(value, I64)
    if value.type == I64:
        return value
    return builder.sext(value, I64) if value.type.width > 1 else builder.zext(value, I64)


register_overload(
    operator.add,
    lambda pointer, offset: pointer if isinstance(pointer, Pointer) and isinstance(offset, types.Integer) else None,
    lambda builder, pointer, offset: builder.gep(pointer, [offset]),
    [(Pointer, types.Integer)],
)


@define_intrinsic(create_typer(types.boolean))
def is_non_null(builder: Any, pointer: Any) -> Any:
    """Return whether `pointer` is non-null. The launcher passes None as a null pointer."""
    return builder.icmp_unsigned("!=", emit_int64_cast(builder, pointer), I64(0))


@define_intrinsic(create_typer(INTS))
def as_int_pointer(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, I32.as_pointer())


@define_intrinsic(create_typer(FLOATS))
def as_float_pointer(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, ir.FloatType().as_pointer())


def _define_pointer_cast(pointer_type: Any, element: Any) -> Any:
    def emit_ir(builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, element.as_pointer())

    return define_intrinsic(create_typer(pointer_type))(emit_ir)


to_byte_pointer = _define_pointer_cast(Pointer(types.uint8), ir.IntType(8))
to_int_pointer = _define_pointer_cast(INTS, I32)
to_long_pointer = _define_pointer_cast(LONGS, I64)


@define_intrinsic(create_typer(types.float64))
def as_float64(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.DoubleType())


@define_intrinsic(create_typer(FLOATS))
def allocate_stack_tile(builder: Any) -> Any:
    """Allocate an aligned stack buffer for one register tile, or LANES × LANES floats."""
    with builder.goto_entry_block():
        buffer = builder.alloca(ir.FloatType(), 6 * 64)
    buffer.align = 64
    return buffer


@define_intrinsic(create_typer(types.void))
def prefetch(builder: Any, pointer: Any) -> None:
    """Prefetch the cache line at `pointer`. An invalid address is ignored."""
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    emit_llvm_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))


@define_intrinsic(create_typer(types.void))
def call_address(builder: Any, address: Any, *arguments: Any) -> None:
    function = builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [I64] * len(arguments)).as_pointer())
    builder.call(function, [emit_int64_cast(builder, argument) for argument in arguments])


@define_intrinsic(create_typer(types.void))
def call_routine(builder: Any, address: Any, first: Any, second: Any, *other_arguments: Any) -> None:
    """Call the Routine at `address`. Unlike a `jit_inline` function, it is not recompiled into each caller."""
    argument_array = cgutils.alloca_once(builder, I64, len(other_arguments))
    for i, argument in enumerate(other_arguments):
        builder.store(emit_int64_cast(builder, argument), builder.gep(argument_array, [I64(i)]))
    call_address.emit(builder, address, first, second, argument_array)


@define_intrinsic(create_typer(types.int64))
def atomic_load(builder: Any, pointer: Any) -> Any:
    return builder.load_atomic(pointer, "seq_cst", 8)


@define_intrinsic(create_typer(types.void))
def atomic_add(builder: Any, pointer: Any, increment: Any) -> None:
    builder.atomic_rmw("add", pointer, increment, "seq_cst")


@define_intrinsic(create_typer(types.boolean))
def compare_and_swap(builder: Any, pointer: Any, expected: Any, desired: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(pointer, expected, desired, "seq_cst"), 1)


@define_intrinsic(create_typer(types.void))
def pause(builder: Any) -> None:
    if TARGET.pause:
        emit_llvm_call(builder, TARGET.pause, ir.VoidType())


def _define_min_max(comparison: str) -> Any:
    def emit_ir(builder: Any, x: Any, y: Any) -> Any:
        x, y = emit_int64_cast(builder, x), emit_int64_cast(builder, y)
        return builder.select(builder.icmp_signed(comparison, x, y), x, y)

    return define_intrinsic(create_typer(types.int64))(emit_ir)


# Numba's built-in min and max take far longer to compile.
min_int, max_int = _define_min_max("<"), _define_min_max(">")

"""Compiled functions that are called by address, with one signature: two 64-bit arguments and a pointer to the others.

One loop can therefore run any table of kernels, and a large function such as the macro-kernel is compiled only once.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from minigpt_kernels.cpu.cache import FunctionStorage
from minigpt_kernels.cpu.errors import wrap_compile_errors
from minigpt_kernels.cpu.jit import OPTIONS, compile_lock
from minigpt_kernels.cpu.numba_adapter import compile_cfunc, emit_inline_call
from minigpt_kernels.cpu.pointers import I64, LONGS

ENTRY_SIGNATURE = numba.void(numba.int64, numba.int64, LONGS)


def _create_entry(function: Callable[..., None]) -> Callable[..., None]:
    """Create a function with ENTRY_SIGNATURE that unpacks the annotated arguments and calls `function`."""
    hints = [hint for name, hint in function.__annotations__.items() if name != "return"]
    signature = numba.void(*(numba.int64 if hint is int else hint.__metadata__[0] for hint in hints))

    def emit_ir(context: Any, builder: Any, _: Any, values: Any) -> None:
        # LLVM does not merge atomic loads. One wide load of several recent stores defeats store forwarding, and stalls
        # until all earlier instructions have retired, including their outstanding memory reads.
        loaded = [builder.load_atomic(builder.gep(values[2], [I64(i)]), "monotonic", 8) for i in range(len(hints) - 2)]
        pairs = zip([*values[:2], *loaded], map(context.get_value_type, signature.args), strict=True)
        arguments = [
            builder.inttoptr(word, llvm_type) if isinstance(llvm_type, ir.PointerType) else word
            for word, llvm_type in pairs
        ]
        emit_inline_call(context, builder, function, signature, arguments, OPTIONS)

    call_function = intrinsic(lambda typing_context, first, second, argument_pointer: (ENTRY_SIGNATURE, emit_ir))

    def call_routine(first: int, second: int, argument_pointer: Any) -> None:
        call_function(first, second, argument_pointer)

    call_routine.__qualname__ = f"{function.__module__.rpartition('.')[2]}_{function.__qualname__}"  # the symbol
    return call_routine


class Routine:
    """A decorator that compiles a function from its annotations on first access to `address`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    @functools.cached_property
    def address(self) -> int:
        with compile_lock, wrap_compile_errors(self.function):
            if not hasattr(self, "code"):
                storage = FunctionStorage(self.function)
                self.code = compile_cfunc(_create_entry(self.function), ENTRY_SIGNATURE, storage, OPTIONS)
        return int(self.code.address)

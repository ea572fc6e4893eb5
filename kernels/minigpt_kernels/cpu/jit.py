"""Decorators that compile with Numba on first use. cache.py stores the machine code on disk."""

import os
import threading
from collections.abc import Callable
from typing import Any, cast

import numba
from numba.extending import register_jitable

from minigpt_kernels.cpu import target  # noqa: F401  # configures the code generator, so it is imported first
from minigpt_kernels.cpu.cache import FunctionStorage
from minigpt_kernels.cpu.errors import wrap_compile_errors
from minigpt_kernels.cpu.numba_adapter import create_dispatcher

# No fastmath: summation order is fixed, so results are independent of the batch size and the thread count.
OPTIONS = {"error_model": "numpy"}
compile_lock = threading.RLock()
if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set, and these kernels cannot run as plain Python")
if hasattr(os, "register_at_fork"):  # a child would deadlock on a compiler lock that another thread held
    os.register_at_fork(
        before=compile_lock.acquire, after_in_parent=compile_lock.release, after_in_child=compile_lock.release
    )


def jit_function[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on its first call from Python. The compiled code releases the GIL."""
    dispatcher = create_dispatcher(function, FunctionStorage(function), {"nogil": True, **OPTIONS})
    compile_unguarded = dispatcher.compile

    def compile_signature(signature: Any) -> Any:
        with compile_lock, wrap_compile_errors(function):
            return compile_unguarded(signature)

    dispatcher.compile = compile_signature
    return cast(Function, dispatcher)


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` callable from compiled code only. It is inlined into its callers, and cached with them."""
    return cast(Function, register_jitable(no_cfunc_wrapper=True, forceinline=True, **OPTIONS)(function))

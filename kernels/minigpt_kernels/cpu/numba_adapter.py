"""The only module that depends on Numba's private API, or on the memory layout of a NumPy array object.

Numba has no public way to replace its disk cache, to link one function into another, or to read the features of its
code generator. pyproject.toml bounds Numba's version for these uses, and tests/kernels/test_numba_adapter.py checks
each of them.
"""

import ctypes
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import llvmlite
import numba
from numba.core import codegen, serialize
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.typing.templates import AbstractTemplate, infer_global
from numpy.typing import NDArray


class Storage(Protocol):
    """Persistent storage for one function's machine code."""

    def read_entry(self, key: str) -> bytes | None: ...

    def write_entry(self, key: str, payload: bytes) -> None: ...


class _Cache:
    """Adapts a Storage to Numba's cache interface. A cache hit avoids importing the compiler (0.3 s)."""

    cache_path = None  # Dispatcher.stats reads it

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    @staticmethod
    def get_key(signature: Any, context: Any) -> str:
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        return str((signature, context.codegen().magic_tuple(), versions))  # magic_tuple: triple, CPU name, features

    def load_overload(self, signature: Any, context: Any) -> Any:
        payload = self.storage.read_entry(self.get_key(signature, context))
        if payload is None:
            context.refresh()
            return None
        rtsys.initialize(context)
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # such code holds addresses that are valid only in this process
            self.storage.write_entry(self.get_key(signature, result.target_context), serialize.dumps(result._reduce()))


def create_dispatcher(function: Callable[..., Any], storage: Storage, options: dict[str, Any]) -> Any:
    """Return `numba.njit(function)`, cached in `storage`. Its `compile` method handles each new signature."""
    dispatcher = numba.njit(**options)(function)
    dispatcher._cache = _Cache(storage)
    dispatcher._compilation_chain_init_hook = lambda: None  # it would import other packages' Numba extensions
    return dispatcher


def compile_cfunc(function: Callable[..., Any], signature: Any, storage: Storage, options: dict[str, Any]) -> Any:
    """Return `numba.cfunc(signature)(function)`, cached in `storage`."""
    cfunc = CFunc(function, (signature.args, signature.return_type), {}, options)
    cfunc._cache = _Cache(storage)
    cfunc.compile()
    return cfunc


def emit_inline_call(
    context: Any, builder: Any, function: Callable[..., Any], signature: Any, values: Sequence[Any],
    options: dict[str, Any],
) -> None:
    """Compile `function`, and emit an inlined call on `values` with no exception check. For intrinsics only."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True, **options}
    result = numba.njit(signature, **options)(function).overloads[signature.args]
    context.add_linking_libs([result.library])
    context.call_internal_no_propagate(builder, result.fndesc, result.signature, values)


def register_typer(function: Any, typer: Callable[..., Any]) -> None:
    """Type calls of `function` by `typer(*argument_types)`, which returns the result type, or None for no match."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            arguments = [numba.types.unliteral(argument) for argument in arguments]
            result_type = typer(*arguments)
            return None if result_type is None else result_type(*arguments)

    infer_global(function, numba.types.Function(Template))


def initialise_codegen(extra_features: Sequence[str]) -> str:
    """Create Numba's code generator, and return the LLVM features that it compiles for, as in "+avx2,-avx512f".

    `extra_features` are added to those that LLVM detects. They have no effect if NUMBA_CPU_FEATURES is set, or if the
    process has already created the code generator.
    """
    configured_features = numba.config.CPU_FEATURES
    if configured_features is None and extra_features:
        numba.config.CPU_FEATURES = ",".join(filter(None, [codegen.get_host_cpu_features(), *extra_features]))
    try:
        return str(cpu_target.target_context.codegen().magic_tuple()[2])
    finally:
        numba.config.CPU_FEATURES = configured_features


def get_address(x: NDArray[Any]) -> int:
    """Return `x.ctypes.data`, ten times as fast: the data pointer is the first field after the object header."""
    return ctypes.c_size_t.from_address(id(x) + object.__basicsize__).value

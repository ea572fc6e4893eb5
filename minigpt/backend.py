"""Backend selection: the NumPy reference, the built-in CPU or GPU kernels, or a user-defined backend."""

import importlib
import logging
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from minigpt.backend_names import validate_method_names
from minigpt.errors import MiniGPTError
from minigpt.ops.backend import OPERATIONS, Backend, is_builtin_backend
from minigpt.precision import get_precision_config
from minigpt.self_check import find_first_mismatch, get_first_line

__all__ = ["BACKEND_NAMES", "OPERATIONS", "Backend", "backend_class", "get_backend"]

log = logging.getLogger("minigpt")


def _import_numba_backend() -> type[Backend]:
    try:
        from minigpt_kernels.cpu.backend import NumbaBackend
    except ImportError as error:
        hint = 'run `pip install ".[cpu]"` in a clone of minigpt'
        raise MiniGPTError(f"the numba backend needs Numba ({error}): {hint}") from error
    return NumbaBackend


def _import_cupy_backend() -> type[Backend]:
    try:
        from minigpt_kernels.cuda.backend import CupyBackend, initialise_gpu
    except ImportError as error:
        hint = 'run `pip install ".[cuda13]"` in a clone of minigpt, or cuda12 if the driver is older than 580'
        cause = get_first_line(error.__cause__ or error)  # CuPy wraps the cause in a long message
        raise MiniGPTError(f"the cupy backend needs CuPy and an NVIDIA GPU ({cause}): {hint}") from error
    try:
        initialise_gpu()
    except Exception as error:  # the driver, the compiler and cuBLAS each have their own exception classes
        raise MiniGPTError(f"the cupy backend found no usable GPU: {get_first_line(error)}") from error
    return CupyBackend


# In order of speed.
_BUILT_IN: dict[str, Callable[[], type[Backend]]] = {
    "cupy": _import_cupy_backend,
    "numba": _import_numba_backend,
    "numpy": lambda: Backend,
}
BACKEND_NAMES = tuple(_BUILT_IN)


class _AdaptedBackend(Backend):
    """An adapter that delegates to a user-defined object, and inherits unimplemented operations from Backend."""

    def __init__(self, delegate: object) -> None:
        self.name = type(delegate).__name__
        names = [name for name in vars(Backend) if not name.startswith("_") and hasattr(delegate, name)]
        vars(self).update({name: getattr(delegate, name) for name in names})


def backend_class(name: str) -> type[Backend]:
    """Return the class of the built-in backend `name`. Raise with the cause if it is unavailable on this machine."""
    if name not in _BUILT_IN:
        raise MiniGPTError(f"unknown backend {name!r}: use auto, {', '.join(BACKEND_NAMES)} or module:Class")
    return _BUILT_IN[name]()


def get_backend(choice: str | Backend = "auto", precision: str = "float32") -> Backend:
    """Resolve `choice` (a name, "module:Class" or an object with operations) to a backend that supports `precision`."""
    get_precision_config(precision)
    if choice == "auto":
        return _select_fastest_backend(precision)
    if isinstance(choice, str):
        ops = _adapt_backend(_import_class(choice)) if ":" in choice else backend_class(choice)()
    else:
        ops = _adapt_backend(choice)
    if precision not in ops.precisions:
        raise MiniGPTError(f"the {ops.name} backend does not run {precision}, only {', '.join(ops.precisions)}")
    return ops


def _select_fastest_backend(precision: str) -> Backend:
    for name in BACKEND_NAMES[:-1]:
        try:
            ops = get_backend(name, precision)
        except MiniGPTError as error:
            log.debug("not using %s: %s", name, error)
            continue
        if name != "cupy" or _passes_gpu_self_check():
            return ops
    return Backend()


@cache
def _passes_gpu_self_check() -> bool:
    mismatch = find_first_mismatch(get_backend("cupy"), Backend())
    if mismatch:
        log.warning("not using the GPU, which failed a self-check (%s): see `minigpt check --backend cupy`", mismatch)
    return mismatch is None


def _import_class(path: str) -> Any:
    module, _, name = path.partition(":")
    sys.path.append(str(Path.cwd()))  # an installed command does not search the working directory
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise MiniGPTError(f"cannot load the backend {path!r}: {error}") from error
    finally:
        sys.path.remove(str(Path.cwd()))


def _adapt_backend(backend: Any) -> Backend:
    """Convert `backend`, a user-defined class or object, to a Backend whose `name` defaults to the class name."""
    ops = backend() if isinstance(backend, type) else backend
    validate_method_names(ops, Backend)
    if isinstance(ops, Backend):
        if not is_builtin_backend(ops) and "name" not in vars(type(ops)) and "name" not in vars(ops):
            ops.name = type(ops).__name__
        return ops
    if not any(hasattr(ops, name) for name in OPERATIONS):
        raise MiniGPTError(f"{backend!r} is not a backend: it has none of the operations, such as gelu or linear")
    return _AdaptedBackend(ops)

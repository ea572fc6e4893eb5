"""Determine whether a decode step can be captured as a graph and replayed.

A replay repeats only the backend's own kernels, but user-added NumPy code in the model must run for every
token. So the step is first traced with placeholder arrays, which only the backend's capturable operations accept.
"""

import copy
import functools
import logging
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, cast

import minigpt.model
from minigpt.model.batch import Batch
from minigpt.model.context import ForwardContext
from minigpt.model.forward import compute_logits
from minigpt.model.kv_cache import KVCache
from minigpt.model.params import Params
from minigpt.ops.backend import Backend

log = logging.getLogger("minigpt")


class _TracingError(Exception):
    """The traced step performs an operation that a graph replay would omit."""


class _TracerArray:
    """A placeholder whose contents cannot be read. Arithmetic and indexing raise TypeError, as it defines neither."""

    def _reject_access(self, *_: Any, **__: Any) -> NoReturn:
        raise _TracingError("the model accesses an array outside the backend's operations")

    __getattr__ = __array__ = __bool__ = __repr__ = __eq__ = __ne__ = _reject_access


class _TracingBackend:
    """A stub backend that accepts only the operations in `ops.capturable`, and executes none of them."""

    def __init__(self, ops: Backend) -> None:
        self._ops = ops

    def __getattr__(self, name: str) -> Any:
        if getattr(self._ops, name) not in self._ops.capturable:
            raise _TracingError(f"the {self._ops.name} backend cannot capture its `{name}`")
        return _trace_operation


def is_capturable(ctx: ForwardContext, params: Params, batch: Batch) -> bool:
    """Return whether the decode step on `batch` uses only capturable operations. If not, log the cause."""
    if not ctx.ops.capturable:
        return False
    tracing_ctx = replace(ctx, ops=cast(Backend, _TracingBackend(ctx.ops)))
    try:
        _check_traced_values([compute_logits(tracing_ctx, _replace_with_tracers(params), _replace_with_tracers(batch))])
    except Exception as error:  # array code fails on a tracer in many ways, and a real error recurs in the eager step
        _log_fallback(_describe_error(error))
        return False
    return True


def _replace_with_tracers(value: Any) -> Any:
    match value:
        case None | int() | float():
            return value
        case list():
            return [_replace_with_tracers(item) for item in value]
        case tuple() if hasattr(value, "_fields"):
            return type(value)(*map(_replace_with_tracers, value))
        case KVCache():
            cache = copy.copy(value)
            cache.layers = _replace_with_tracers(value.layers)
            return cache
    return _TracerArray()


def _trace_operation(*arguments: Any) -> _TracerArray:
    _check_traced_values(arguments)
    return _TracerArray()


def _check_traced_values(values: Any) -> None:
    for value in values:
        if isinstance(value, tuple | list):
            _check_traced_values(value)
        elif not isinstance(value, _TracerArray | int | float | None):
            raise _TracingError(f"the model uses a {type(value).__name__} that may change between steps")


def _describe_error(error: Exception) -> str:
    """Format `error` with the innermost line of model code in its traceback."""
    cause = str(error) if isinstance(error, _TracingError) else "the model computes outside the backend's operations"
    model_directory = Path(minigpt.model.__file__).parent
    frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).parent == model_directory]
    return f"{cause} ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else cause


@functools.cache
def _log_fallback(cause: str) -> None:
    log.info("decode steps run eagerly, which is slower than replaying them: %s", cause)

"""The array and parameter types of the operations."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

type Array = NDArray[Any] | Any  # a NumPy array, or its equivalent in a backend's own memory
type Matrix = Any  # an Array, or a low-precision weight of ops/precision.py


class Linear(NamedTuple):
    weight: Matrix  # (inputs, outputs)
    bias: Array | None  # (outputs,)


class Norm(NamedTuple):
    gain: Array  # (C,)
    bias: Array  # (C,)


def flatten_tokens(x: Array) -> Array:
    """Merge all leading axes of `x` into one token axis.  (..., C) -> (N, C)"""
    return x.reshape(-1, x.shape[-1])

"""Validation of numbers, paths and token ids. It runs once, at the public interface."""

# Imported on first use: `minigpt --help` reads the fields of Config, and must not wait for NumPy.
__lazy_modules__ = ["numpy", "minigpt.ops.arrays"]

import math
import os
import reprlib
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.ops.arrays import Array


def validate_integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise MiniGPTError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def validate_index(name: str, value: Any, count: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) < count:
        raise MiniGPTError(f"there is no {name} {value!r}: they run from 0 to {count - 1}")
    return int(value)


def validate_float(name: str, value: Any, is_allowed: Callable[[float], bool], description: str) -> float:
    with suppress(OverflowError):  # an integer too large for a float
        if (
            isinstance(value, Real)
            and not isinstance(value, bool)
            and math.isfinite(value)
            and is_allowed(float(value))
        ):
            return float(value)
    raise MiniGPTError(f"{name} must be a finite number {description}, not {reprlib.repr(value)}")


def validate_directory_path(name: str, value: Any) -> Path:
    """Return `value` as a path, with `~` expanded to the home directory."""
    if not isinstance(value, str | os.PathLike) or value == "" or "\0" in str(value):
        raise MiniGPTError(f"{name} must be the path of a directory, not {reprlib.repr(value)}")
    return Path(os.path.expanduser(value))  # noqa: PTH111  (Path.expanduser fails on an unknown user)


def validate_token_ids(ids: Any, vocab_size: int, dimensions: tuple[int, ...]) -> Array:
    """Return a copy of `ids` as an int32 array, whose `ndim` must be in `dimensions`."""
    shapes = " or ".join(["(T,)", "(B, T)"][n - 1] for n in dimensions)
    try:
        array = np.asarray(ids)
    except ValueError:
        raise MiniGPTError(f"token ids must have shape {shapes}, but these rows differ in length") from None
    if array.size and array.dtype.kind == "U" and array.ndim:
        raise MiniGPTError("this takes one text or its token ids, not a list of texts: generate_batch takes a list")
    if array.size and array.dtype.kind not in "iu":
        actual = array.dtype.name if isinstance(ids, np.ndarray) else reprlib.repr(ids)
        raise MiniGPTError(f"token ids must be integers from 0 to {vocab_size - 1}, not {actual}")
    if array.ndim not in dimensions:
        raise MiniGPTError(f"token ids must have shape {shapes}, not {array.shape}")
    outside = array[(array < 0) | (array >= vocab_size)]
    if outside.size:
        raise MiniGPTError(f"token id {outside[0]} is outside the vocabulary, which runs from 0 to {vocab_size - 1}")
    return array.astype(np.int32, order="C")

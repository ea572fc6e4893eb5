"""Test inputs: identical values on every backend, with guard regions that detect out-of-bounds access."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from minigpt.ops.arrays import Array
from minigpt.ops.backend import Backend

GUARD_SIZE = 64  # NaNs on each side of an input: an out-of-bounds read propagates one, and a write overwrites one
Access = Literal["read", "updated", "scratch"]  # must not change; is updated in place; may be overwritten


@dataclass(frozen=True)
class Invocation:
    """One call of an operation, with its inputs bound.

    The elementwise error is |actual - expected| / (|expected| + scale). A result's scale is the magnitude of its summed
    terms, since rounding error is proportional to the terms and not to their sum. The default scale is 1.
    """

    call: Callable[[], dict[str, Any]]  # returns the results by name; inputs updated in place are results too
    scales: Mapping[str, Any] = field(default_factory=dict)
    flops: int = 0
    bytes: int | None = None  # the minimum memory traffic, if it differs from the size of all inputs and results
    on_host: bool = False  # the results are Python or NumPy objects on every backend


class GuardedInput(NamedTuple):
    original: Array  # in host memory
    array: Array  # in the backend's memory
    buffer: Array | None  # the flat allocation that contains `array` and both guard regions
    access: Access


class InputFactory:
    """Creates and tracks the inputs of one invocation. `overrides` replaces floating-point inputs by name."""

    def __init__(self, ops: Backend, dtype: DTypeLike, seed: int, overrides: Mapping[str, Array] | None = None) -> None:
        self.ops, self.dtype, self.seed, self.overrides = ops, np.dtype(dtype), seed, overrides or {}
        self.inputs: dict[str, GuardedInput] = {}

    def create_rng(self, name: str) -> np.random.Generator:
        """Create a generator from the seed and `name` only, so a forward and its backward receive the same `x`."""
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())])

    def sample_normal(self, name: str, shape: int | tuple[int, ...], std: float = 1) -> Array:
        """Sample a float32 host array of `shape` from a normal distribution with standard deviation `std`."""
        values = self.create_rng(name).standard_normal(shape, np.float32)
        values *= std
        return values

    def add_normal(self, name: str, shape: int | tuple[int, ...], std: float = 1, access: Access = "read") -> Array:
        return self.add_input(name, self.sample_normal(name, shape, std), access)

    def add_input(self, name: str, values: Array, access: Access = "read") -> Array:
        """Copy `values` to the backend. Floats are first rounded to float32 for any `dtype`; integers become int32."""
        if values.dtype.kind == "f":
            values = self.overrides.get(name, values.astype(np.float32, copy=False))
            buffer = self.ops.zeros(values.size + 2 * GUARD_SIZE, self.dtype)
            buffer[:GUARD_SIZE] = buffer[-GUARD_SIZE:] = self.ops.from_numpy(np.full(GUARD_SIZE, np.nan, self.dtype))
            array = buffer[GUARD_SIZE:-GUARD_SIZE].reshape(values.shape)
            array[...] = self.ops.from_numpy(np.ascontiguousarray(values, self.dtype))
        else:
            values, buffer = values.astype(np.int32, order="C"), None
            array = self.ops.from_numpy(values.copy())
        self.inputs[name] = GuardedInput(values, array, buffer, access)
        return array

    def run_invocation(self, invocation: Invocation) -> dict[str, Array]:
        """Run `invocation`, and return its results and its mutated inputs in host memory."""
        updated = {name: guarded.array for name, guarded in self.inputs.items() if guarded.access == "updated"}
        results = invocation.call() | updated
        return {name: np.asarray(x) if invocation.on_host else self.ops.to_numpy(x) for name, x in results.items()}

    def restore_inputs(self) -> None:
        """Reset the inputs that a call may modify to their original values."""
        for original, array, _, access in self.inputs.values():
            if access != "read":
                array[...] = self.ops.from_numpy(original)

    def find_corruption(self) -> str | None:
        """Describe the first modified read-only input or overwritten guard region, or return None."""
        for name, (original, array, buffer, access) in self.inputs.items():
            if access == "read" and not _are_arrays_equal(self.ops.to_numpy(array), original):
                return f"it modified the read-only input {name}"
            guards = () if buffer is None else (buffer[:GUARD_SIZE], buffer[-GUARD_SIZE:])
            if not all(np.isnan(self.ops.to_numpy(guard)).all() for guard in guards):
                return f"it wrote out of bounds of {name}"
        return None


def _are_arrays_equal(a: Array, b: Array) -> bool:
    return np.array_equal(a, b) or np.array_equal(a, b, equal_nan=True)  # the first comparison is much faster

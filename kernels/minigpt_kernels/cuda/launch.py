"""The kernel launcher. CUDA does not check a kernel's arguments, so this validates each against the signature."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from minigpt_kernels.cuda import device, sources
from minigpt_kernels.cuda.device import Array

BLOCK_SIZE = 256  # the default number of threads in a block
KERNELS: defaultdict[str, list[str]] = defaultdict(list)  # by file: every kernel's name, with its template arguments


class Call(NamedTuple):
    """One kernel launch, GEMM or copy. It references its arrays, so their memory stays allocated."""

    name: str
    function: Callable[..., None]
    arguments: dict[str, Any]

    def run_call(self) -> None:
        self.function(**self.arguments)


class _ThreadState(threading.local):
    recorded_calls: list[Call] | None = None


_thread_state = _ThreadState()


@contextmanager
def record_calls() -> Iterator[list[Call]]:
    """Append this thread's calls to the yielded list instead of running them."""
    _thread_state.recorded_calls = []
    try:
        yield _thread_state.recorded_calls
    finally:
        _thread_state.recorded_calls = None


def submit_call(call: Call) -> None:
    if _thread_state.recorded_calls is None:
        call.run_call()
    else:
        _thread_state.recorded_calls.append(call)


@functools.cache
def _compile_file(file: str) -> dict[str, Callable[..., None]]:
    return device.compile_kernels(sources.read_source(file), KERNELS[file])


class Kernel:
    """A kernel of a .cu file. Launch it with `kernel(grid, block_size, name=value, ...)`; None is a null pointer.

    An array must be contiguous, unless the kernel has a parameter `<name>_stride`, which the launcher sets.
    A non-contiguous input is copied. A non-contiguous output raises TypeError, since a copy would discard the result.
    """

    def __init__(self, file: str, name: str) -> None:
        self.file, self.name = file, name
        KERNELS[file].append(name)

    @functools.cached_property
    def parameters(self) -> dict[str, sources.Parameter]:
        return sources.parse_parameters(self.file, self.name)

    def __call__(self, grid: int | tuple[int, int], block_size: int, **values: Any) -> None:
        arguments: dict[str, Any] = {}
        for name, value in values.items():
            arguments |= self._convert_argument(name, value)
        if missing := self.parameters.keys() - arguments.keys():
            raise TypeError(f"{self.name} is missing the arguments {', '.join(sorted(missing))}")
        grid_shape = grid if isinstance(grid, tuple) else (grid,)
        if all(grid_shape):
            launch = functools.partial(self._launch_grid, grid_shape, block_size)
            submit_call(Call(self.name.partition("<")[0], launch, arguments))

    def _convert_argument(self, name: str, value: Any) -> dict[str, Any]:
        """Convert `value` to the type and layout of parameter `name`, with its stride if the kernel takes one."""
        dtype, is_pointer, is_const = self.parameters[name]
        if not is_pointer:
            return {name: dtype(value)}  # CuPy would pass a Python number in 8 bytes. An overflow raises an error.
        if value is not None and not (device.is_device_array(value) and value.dtype == dtype):
            actual = f"{type(value).__module__}.{type(value).__name__} of {getattr(value, 'dtype', 'no dtype')}"
            raise TypeError(f"{self.name}: {name} must be a device array of {dtype.__name__}, not {actual}")
        has_stride = f"{name}_stride" in self.parameters
        if value is not None and not (device.get_row_stride(value) if has_stride else value.flags.c_contiguous):
            if not is_const:
                raise TypeError(f"{self.name}: {name} must be contiguous, but has strides {value.strides}")
            strided, value = value, device.empty(value.shape, value.dtype)
            submit_call(Call("copy", device.copy_array, {"destination": value, "source": strided}))
        if has_stride:
            stride = None if value is None else device.get_row_stride(value)
            return {name: value, f"{name}_stride": np.int64(stride or 0)}
        return {name: value}

    def _launch_grid(self, grid: tuple[int, ...], block_size: int, **arguments: Any) -> None:
        positional = tuple(np.uint64(0) if arguments[name] is None else arguments[name] for name in self.parameters)
        device.activate_device()
        _compile_file(self.file)[self.name](grid, (block_size,), positional)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def get_elementwise_grid(size: int) -> tuple[int, int]:
    """Return the block count and block size for `size` elements, at four elements per thread."""
    return ceil_div(size, 4 * BLOCK_SIZE), BLOCK_SIZE


def get_row_block_size(width: int) -> int:
    """Return the block size for a row of `width`: four elements per thread, rounded up to a warp, at most 1,024."""
    return min(32 * ceil_div(width, 4 * 32), 1024)


def check_same_shape(*arrays: Array) -> None:
    if len({array.shape for array in arrays}) > 1:
        raise TypeError(f"the arrays must have the same shape, not {' and '.join(str(x.shape) for x in arrays)}")

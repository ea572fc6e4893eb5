"""Device arrays. As in CuPy, they cannot be mixed with NumPy arrays. Only the most common methods are implemented."""

import itertools
import math
import mmap
import weakref
from types import SimpleNamespace
from typing import ClassVar

import numpy as np

GUARD_BYTES = 256  # on each side of an allocation, and also CUDA's alignment
MIN_SPARSE_BYTES = 1 << 30  # an allocation this large is paged in on demand, and is not filled with NaN
MAP_NORESERVE = 0x4000


class DeviceError(AssertionError):
    """An operation that would crash a real GPU, or silently corrupt its memory."""


class Allocation:
    """Device memory between two guard regions, all initialised to a signalling NaN in both float32 and bfloat16.

    So an invalid read propagates NaN. An invalid write of such a NaN is detected too: arithmetic changes a signalling
    NaN's bits, and consecutive allocations use different payloads.
    """

    live_allocations: ClassVar = weakref.WeakSet()
    _counter = itertools.count()

    def __init__(self, size, device_id):
        self.device_id = device_id
        total_bytes = (size + 3 * GUARD_BYTES + 1) // 2 * 2
        if size < MIN_SPARSE_BYTES:
            raw = np.empty(total_bytes, np.uint8)
        else:
            raw = np.frombuffer(
                mmap.mmap(-1, total_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE), np.uint8
            )
        start = GUARD_BYTES + -raw.ctypes.data % GUARD_BYTES
        for region in [raw] if size < MIN_SPARSE_BYTES else [raw[: 2 * GUARD_BYTES], raw[-2 * GUARD_BYTES - 2 :]]:
            region.view(np.uint16)[:] = 0xFF81 + next(self._counter) % 63
        self.bytes, self.address = raw[start : start + size], raw.ctypes.data + start
        self._guards = raw[start - GUARD_BYTES : start], raw[start + size :][:GUARD_BYTES]
        self._expected_guards = [guard.tobytes() for guard in self._guards]
        self.live_allocations.add(self)

    def check_device(self, device_id):
        if device_id != self.device_id:
            raise DeviceError(f"device {device_id} accessed memory of device {self.device_id}")
        return self

    def check_guards(self, kernel_name):
        if [guard.tobytes() for guard in self._guards] != self._expected_guards:
            raise DeviceError(f"{kernel_name} wrote out of bounds")


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, host, allocation, machine, base=None):
        self.host, self.allocation, self.machine, self.base = host, allocation, machine, base
        self.data = SimpleNamespace(ptr=host.ctypes.data)
        for name in ("shape", "dtype", "size", "ndim", "nbytes", "itemsize", "strides", "flags"):
            setattr(self, name, getattr(host, name))

    @classmethod
    def allocate(cls, machine, shape, dtype):
        shape, dtype = shape if isinstance(shape, tuple) else (shape,), np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        machine.allocate(size)
        allocation = Allocation(size, machine.device_id)
        return cls(allocation.bytes.view(dtype).reshape(shape), allocation, machine)

    def _wrap_result(self, result):
        """Wrap the NumPy `result` as a device array: a view shares this allocation, and a copy has its own."""
        if result.base is self.host.base:
            return ndarray(result, self.allocation, self.machine, self if self.base is None else self.base)
        array = ndarray.allocate(self.machine, result.shape, result.dtype)
        array.host[...] = result
        return array

    def __array__(self, *_, **__):
        raise TypeError("implicit conversion of a device array to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, out=None):
        if method != "__call__":
            return NotImplemented
        self.machine.check_capture_inactive("arithmetic")
        result = ufunc(*map(_unwrap_operand, inputs), out=out and out[0].host)
        return out[0] if out else self._wrap_result(np.asarray(result))

    def __bool__(self):
        return bool(self.host)

    def __float__(self):
        return float(self.host)

    def __repr__(self):
        return repr(self.host)

    def __len__(self):
        return len(self.host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key):
        return self._wrap_result(np.asarray(self.host[_unwrap_index(key)]))

    def __setitem__(self, key, value):
        target, index, source = self.host, _unwrap_index(key), _unwrap_operand(value)
        allocations = [x.allocation for x in (self, value) if isinstance(x, ndarray)]
        self.machine.enqueue_work(lambda _: target.__setitem__(index, source), allocations)

    @property
    def T(self):
        return self._wrap_result(self.host.T)

    def set(self, source):
        self.machine.check_capture_inactive("a copy")
        assert type(source) is np.ndarray
        assert (source.shape, source.dtype) == (self.shape, self.dtype)
        assert self.flags.c_contiguous
        self.host[...] = source


def _unwrap_index(key):
    return tuple(map(_unwrap_index, key)) if isinstance(key, tuple) else key.host if isinstance(key, ndarray) else key


def _unwrap_operand(value):
    if isinstance(value, np.ndarray | list):
        raise TypeError(f"an operand must be a device array or a scalar, not a host {type(value).__name__}")
    return value.host if isinstance(value, ndarray) else value


def _wrap_numpy_method(name):
    def call_method(self, *arguments, **options):
        return self._wrap_result(np.asarray(getattr(self.host, name)(*map(_unwrap_operand, arguments), **options)))

    return call_method


for _name in ("argmax", "astype", "copy", "max", "mean", "ravel", "reshape", "std", "sum", "swapaxes"):
    setattr(ndarray, _name, _wrap_numpy_method(_name))

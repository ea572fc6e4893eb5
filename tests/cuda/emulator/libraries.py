"""Fakes of the CuPy and nvmath cuBLAS functions that the product calls, with the real libraries' restrictions."""

import ctypes
import functools
import threading
import weakref
from types import SimpleNamespace

import numpy as np

from emulator.kernels import RawModule
from emulator.memory import Allocation, DeviceError, ndarray


class OutOfMemoryError(MemoryError):
    pass


class Machine:
    """The state of the emulated host and its GPUs, which tests configure and inspect."""

    def __init__(self):
        self.device_count, self.capability, self.memory = 1, "90", 80 << 30
        self.mutate_source = lambda source: source
        self.launched_kernels, self.allocation_count, self.reverse_order = [], 0, False
        self._thread = threading.local()

    @property
    def device_id(self):
        """The calling thread's current device."""
        return getattr(self._thread, "device_id", 0)

    def set_device(self, device_id):
        assert device_id in range(self.device_count)
        self._thread.device_id = device_id

    def toggle_order(self):
        self.reverse_order = not self.reverse_order
        return self.reverse_order

    def get_stream(self):
        return getattr(self._thread, "stream", None) or SimpleNamespace(ptr=0, captured=None)

    def check_capture_inactive(self, operation):
        if self.get_stream().captured is not None:
            raise DeviceError(f"{operation} is not allowed during graph capture")

    def allocate(self, size):
        self.check_capture_inactive("an allocation")
        if size > self.memory:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes (allocated so far: 0 bytes).")
        self.allocation_count += 1

    def enqueue_work(self, function, allocations):
        """Call `function`, or record it during capture, with weak references to `allocations` as in a CUDA graph."""
        if (captured := self.get_stream().captured) is None:
            function(allocations)
        else:
            captured.append((function, [weakref.ref(allocation) for allocation in allocations]))


class Stream:
    def __init__(self, machine, *, non_blocking):
        self.thread, self.ptr, self.captured = machine._thread, id(self), None

    def __enter__(self):
        self.thread.stream = self

    def __exit__(self, *_):
        self.thread.stream = None

    def begin_capture(self):
        self.captured = []

    def end_capture(self):
        nodes, self.captured = self.captured, None

        def launch_graph():
            for function, references in nodes:
                if None in (allocations := [reference() for reference in references]):
                    raise DeviceError("a graph uses memory that has been freed")
                function(allocations)

        return SimpleNamespace(launch=launch_graph)


class Cublas:
    """cublasGemmEx as documented, with raw addresses and column-major matrices, computed by NumPy."""

    Operation, GemmAlgo = SimpleNamespace(N=0, T=1), SimpleNamespace(DEFAULT=-1)
    ComputeType = SimpleNamespace(COMPUTE_32F=68)

    def __init__(self, machine):
        self.machine, self.stream, self.has_workspace = machine, 0, False

    def create(self):
        self.machine.check_capture_inactive("cublasCreate")
        return 1

    def set_stream(self, handle, stream):
        self.stream, self.has_workspace = stream, False

    def set_workspace(self, handle, address, size):
        assert address % 256 == 0
        _find_allocation(address, size)
        self.has_workspace = True

    def gemm_ex(self, handle, transpose_a, transpose_b, m, n, k, alpha, *rest):
        a, b, beta, c, (compute_type, _) = rest[0:3], rest[3:6], rest[6], rest[7:10], rest[10:]
        assert (a[1], b[1], c[1], compute_type) in ((0, 0, 0, 68), (14, 14, 0, 68))
        assert max(m, n, k) < 2**31
        assert self.stream == self.machine.get_stream().ptr
        assert self.has_workspace
        alpha, beta = (ctypes.c_float.from_address(address).value for address in (alpha, beta))
        (a, b, c), allocations = zip(
            _view_matrix(*a, m, k, transpose_a),
            _view_matrix(*b, k, n, transpose_b),
            _view_matrix(*c, m, n, 0),
            strict=True,
        )

        def run_gemm(_):
            self.machine.launched_kernels.append("gemm")
            left, right = (x if x.itemsize == 4 else (x.astype(np.uint32) << 16).view(np.float32) for x in (a, b))
            with np.errstate(all="ignore"):
                c[...] = alpha * (left @ right) + (beta * c if beta else 0)

        self.machine.enqueue_work(
            run_gemm, [allocation.check_device(self.machine.device_id) for allocation in allocations]
        )


def _find_allocation(address, size):
    for allocation in list(Allocation.live_allocations):
        if 0 <= address - allocation.address <= allocation.bytes.size - size:
            return allocation
    raise DeviceError(f"cuBLAS accessed {size} bytes at {address:#x}, which no allocation contains")


def _view_matrix(address, data_type, leading_dimension, row_count, column_count, is_transposed):
    if is_transposed:
        matrix, allocation = _view_matrix(address, data_type, leading_dimension, column_count, row_count, False)
        return matrix.T, allocation
    if leading_dimension < row_count:
        raise DeviceError(f"leading_dimension is {leading_dimension}, but must be at least row_count ({row_count})")
    dtype = np.dtype(np.uint16 if data_type == 14 else np.float32)
    allocation = _find_allocation(address, ((column_count - 1) * leading_dimension + row_count) * dtype.itemsize)
    strides = dtype.itemsize, leading_dimension * dtype.itemsize
    return np.ndarray(
        (row_count, column_count), dtype, allocation.bytes, address - allocation.address, strides
    ), allocation


def create_modules(machine):
    """Return the fake modules by name, for sys.modules."""

    def get_device(device_id=None):
        device_id = machine.device_id if device_id is None else device_id
        return SimpleNamespace(id=device_id, compute_capability=machine.capability, mem_info=(0, machine.memory))

    def get_device_count():
        if not machine.device_count:
            raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
        return machine.device_count

    def zeros(shape, dtype):
        array = ndarray.allocate(machine, shape, dtype)
        array[...] = 0
        return array

    def asnumpy(x):
        machine.check_capture_inactive("a copy")
        return x.host.copy() if isinstance(x, ndarray) else np.asarray(x)

    cuda = SimpleNamespace(
        Device=get_device,
        Stream=functools.partial(Stream, machine),
        get_current_stream=machine.get_stream,
        memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
        runtime=SimpleNamespace(
            getDeviceCount=get_device_count,
            setDevice=machine.set_device,
            getDeviceProperties=lambda _: {"name": b"Emulator"},
        ),
    )
    cupy = SimpleNamespace(
        __version__="emulated",
        cuda=cuda,
        ndarray=ndarray,
        empty=functools.partial(ndarray.allocate, machine),
        zeros=zeros,
        asnumpy=asnumpy,
        RawModule=functools.partial(RawModule, machine),
    )
    return {"cupy": cupy, "nvmath": SimpleNamespace(), "nvmath.bindings": SimpleNamespace(cublas=Cublas(machine))}

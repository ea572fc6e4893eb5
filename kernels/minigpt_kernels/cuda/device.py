"""Every call to CuPy and cuBLAS: device selection, memory, compilation, GEMM and CUDA graphs.

All work runs in order on the default stream, so memory may return to CuPy's pool while queued kernels still use it.
"""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from numpy.typing import DTypeLike, NDArray
from nvmath.bindings import cublas

from minigpt.errors import MiniGPTError

type Array = Any  # a cupy.ndarray

BFLOAT16 = np.dtype(np.uint16)  # stored as raw bits, which only the kernels and cuBLAS interpret
NVRTC_OPTIONS = ("--std=c++17",)
MIN_COMPUTE_CAPABILITY = 80  # the first with bfloat16 tensor cores
LOCAL_RANK_VARIABLES = ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")  # MPICH, Open MPI, srun
CUDA_DATA_TYPES = {np.dtype(np.float32): 0, BFLOAT16: 14}  # CUDA_R_32F and CUDA_R_16BF
WORKSPACE_BYTES = 32 << 20  # the size that cuBLAS recommends for an H100

_device_id: int | None = None
_cublas_lock = threading.Lock()


def select_device() -> None:
    """Select this process's GPU once: local rank modulo GPU count, or CuPy's current device if there is no rank."""
    global _device_id
    if _device_id is None:
        device_count = cupy.cuda.runtime.getDeviceCount()
        rank = next((int(os.environ[name]) for name in LOCAL_RANK_VARIABLES if name in os.environ), None)
        _device_id = cupy.cuda.Device(None if rank is None else rank % device_count).id
    if int(cupy.cuda.Device(_device_id).compute_capability) < MIN_COMPUTE_CAPABILITY:
        raise RuntimeError(
            f"{get_device_name()} has compute capability {get_compute_capability()}, and the kernels need 8.0 or later"
        )
    activate_device()
    _get_cublas_handle()


def activate_device() -> None:
    """Make the selected GPU current in the calling thread. CUDA starts every new thread on device 0."""
    cupy.cuda.runtime.setDevice(_device_id)


def get_device_name() -> str:
    return str(cupy.cuda.runtime.getDeviceProperties(_device_id)["name"].decode())


def get_compute_capability() -> str:
    return f"{int(cupy.cuda.Device(_device_id).compute_capability) / 10:.1f}"


def get_total_memory() -> int:
    """Return the size of the GPU's memory, in bytes."""
    return int(cupy.cuda.Device(_device_id).mem_info[1])


def get_cupy_version() -> str:
    return str(cupy.__version__)


def _call_allocator[Result](allocate: Callable[..., Result], *arguments: Any) -> Result:
    """Call `allocate`, and convert CuPy's OutOfMemoryError to a MiniGPTError."""
    activate_device()
    try:
        return allocate(*arguments)
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise MiniGPTError(
            f"the GPU's {get_total_memory() / 2**30:.1f} GiB of memory are exhausted ({str(error).rstrip('.')}): "
            "use a smaller batch, context or model, or --backend numba"
        ) from error


def empty(shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
    return _call_allocator(cupy.empty, shape, dtype)


def zeros(shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
    return _call_allocator(cupy.zeros, shape, dtype)


def copy_array(destination: Array, source: Array) -> None:
    destination[...] = source


def copy_to_device(x: NDArray[Any]) -> Array:
    """Return a C-contiguous device copy of `x`. Unlike `cupy.asarray`, this allocates no pinned staging buffer."""
    array = empty(x.shape, x.dtype)
    if x.size:
        array.set(np.asarray(x, order="C"))
    return array


def copy_to_host(x: Array) -> NDArray[Any]:
    """Return a host copy of `x`, after synchronising with all queued work."""
    return _call_allocator(cupy.asnumpy, x)  # type: ignore[no-any-return]


def select_non_negative_values(x: Array) -> Array:
    return _call_allocator(lambda: x[x >= 0])


def is_device_array(x: Any) -> bool:
    return isinstance(x, cupy.ndarray)


def get_row_stride(x: Array) -> int | None:
    """Return the row stride of `x` in elements, or None if its rows are non-contiguous or overlap."""
    row_count, width = x.shape
    stride = x.strides[0] // x.itemsize if row_count > 1 else width  # an axis of size 1 has an arbitrary stride
    return int(stride) if stride >= width and (width == 1 or x.strides[1] == x.itemsize) else None


def compile_kernels(source: str, names: Sequence[str]) -> dict[str, Callable[..., None]]:
    """Compile `source` with NVRTC, and return the kernels by name. CuPy caches the cubin on disk by source hash."""
    module = cupy.RawModule(code=source, options=NVRTC_OPTIONS, name_expressions=tuple(names))
    return {name: module.get_function(name) for name in names}


@functools.cache
def _get_cublas_handle() -> tuple[int, Array]:
    """Return the cuBLAS handle and its workspace, preallocated because graph capture forbids allocation."""
    return cublas.create(), empty(WORKSPACE_BYTES, np.uint8)


def gemm(a: Array, b: Array, out: Array, accumulate: bool) -> None:
    """out = a b, or out += a b, accumulated in float32. Any of the three may be transposed, or have padded rows.

    `cupy.matmul` is rejected during graph capture, and cannot return float32 for bfloat16 operands.
    """
    if get_row_stride(out) is None:
        a, b, out = b.T, a.T, out.T
    (m, k), n = a.shape, out.shape[1]
    if (a.dtype, b.shape, out.shape, out.dtype) != (b.dtype, (k, n), (m, n), np.float32) or not get_row_stride(out):
        raise TypeError(f"cannot multiply {a.dtype}{a.shape} by {b.dtype}{b.shape} into {out.dtype}{out.shape}")
    transpose_a, *matrix_a = _describe_operand(a)
    transpose_b, *matrix_b = _describe_operand(b)
    _, *matrix_out = _describe_operand(out)
    scalars = np.array([1, accumulate], np.float32)
    alpha, beta = scalars.ctypes.data, scalars.ctypes.data + 4
    activate_device()
    with _cublas_lock:
        handle, workspace = _get_cublas_handle()
        cublas.set_stream(handle, cupy.cuda.get_current_stream().ptr)
        cublas.set_workspace(handle, workspace.data.ptr, WORKSPACE_BYTES)  # set_stream resets the workspace
        # cuBLAS is column-major, so it sees every row-major matrix transposed, and computes outᵀ = bᵀ aᵀ.
        cublas.gemm_ex(
            handle, transpose_b, transpose_a, n, m, k, alpha, *matrix_b, *matrix_a, beta, *matrix_out,
            cublas.ComputeType.COMPUTE_32F, cublas.GemmAlgo.DEFAULT,  # never TF32
        )


def _describe_operand(x: Array) -> tuple[int, int, int, int]:
    """Return the cuBLAS transpose operation, the address, the data type and the leading dimension of `x`."""
    for operation, view in (cublas.Operation.N, x), (cublas.Operation.T, x.T):
        if stride := get_row_stride(view):
            return operation, x.data.ptr, CUDA_DATA_TYPES[x.dtype], stride
    raise TypeError(f"cuBLAS needs contiguous rows or columns, not a matrix of shape {x.shape} and strides {x.strides}")


def capture_graph(launch_kernels: Callable[[], None]) -> Callable[[], None]:
    """Capture `launch_kernels` in a CUDA graph, and return the launcher. It must not allocate or synchronise."""
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()
        try:
            launch_kernels()
        finally:
            graph = stream.end_capture()
    return graph.launch  # type: ignore[no-any-return]

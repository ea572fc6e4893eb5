"""A memory pool for kernel outputs, aligned to cache lines.

The page faults of a new allocation take longer than most kernels. When the last array that references a block is freed,
the block returns to the pool, and the next output of that size class reuses it, often while it is still cached.
"""

import math
import threading
from collections import defaultdict

import numpy as np
from numpy.typing import DTypeLike

from minigpt.ops.arrays import Array

type Shape = tuple[int, ...]
MAX_POOLED_BYTES = 2**27  # bytes
MIN_POOL_BYTES = 2**26


def zeros(shape: int | Shape, dtype: DTypeLike = np.float32) -> Array:
    """Allocate an aligned zero-filled array of `shape` and `dtype` outside the pool, for long-lived data."""
    byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:byte_count].view(dtype).reshape(shape)


class MemoryPool:
    def __init__(self, bounded: bool = True) -> None:
        self._free_blocks: defaultdict[int, list[tuple[Array, int]]] = defaultdict(list)
        self._bounded = bounded
        self._allocated_bytes = self._peak_bytes = 0

    def empty(self, shape: Shape) -> Array:
        byte_count = max(4 * math.prod(shape), 64)
        # Four size classes per power of two let similar shapes reuse blocks.
        granularity = 1 << byte_count.bit_length() - 3
        size = -(-byte_count // granularity) * granularity
        free_blocks = self._free_blocks[size]
        try:
            block = free_blocks.pop()
        except IndexError:
            if size > MAX_POOLED_BYTES and self._bounded:
                return zeros(shape)
            block = self._allocate_block(size)
        return np.asarray(_Lease(free_blocks, block, shape))

    def _allocate_block(self, size: int) -> tuple[Array, int]:
        idle_bytes = sum(block_size * len(blocks) for block_size, blocks in list(self._free_blocks.items()))
        self._peak_bytes = max(self._peak_bytes, self._allocated_bytes - idle_bytes + size)
        if self._bounded and self._allocated_bytes + size > 1.25 * self._peak_bytes + MIN_POOL_BYTES:
            for blocks in list(self._free_blocks.values()):  # release the size classes that are no longer in use
                blocks.clear()
            self._allocated_bytes -= idle_bytes
        self._allocated_bytes += size
        memory = zeros(size, np.uint8)
        return memory, memory.ctypes.data


class _Lease:
    """The base object of the arrays that view a block. Its destructor returns the block to the pool."""

    __slots__ = ("__array_interface__", "_block", "_free_blocks")

    def __init__(self, free_blocks: list[tuple[Array, int]], block: tuple[Array, int], shape: Shape) -> None:
        self._free_blocks, self._block = free_blocks, block
        self.__array_interface__ = {"version": 3, "typestr": "<f4", "shape": shape, "data": (block[1], False)}

    def __del__(self) -> None:
        self._free_blocks.append(self._block)


class _ThreadState(threading.local):
    pool = MemoryPool()  # shared by all threads, except while one of them records a step


thread_state = _ThreadState()


def empty(*shape: int) -> Array:
    """Allocate an uninitialised float32 array from the pool."""
    return thread_state.pool.empty(shape)


def as_float32(x: Array) -> Array:
    """Return `x` as contiguous float32, copying it only if necessary."""
    return np.ascontiguousarray(x, np.float32)


def as_int32(x: Array) -> Array:
    return np.ascontiguousarray(x, np.int32)


def validate_output(x: Array) -> Array:
    """Return `x` if a kernel can write to it in place, and raise otherwise: a write to a copy would be discarded."""
    if x.dtype != np.float32 or not (x.flags.c_contiguous and x.flags.writeable):
        raise TypeError(
            f"an in-place operand must be writeable, contiguous float32, but has dtype={x.dtype}, "
            f"writeable={x.flags.writeable}, c_contiguous={x.flags.c_contiguous}"
        )
    return x


def broadcast_like(reference: Array, x: Array) -> Array:
    """Return `x` as contiguous float32, broadcast to the shape of `reference`."""
    return as_float32(x if x.shape == reference.shape else np.broadcast_to(x, reference.shape))

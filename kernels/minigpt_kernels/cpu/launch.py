"""Kernel launch from Python: either immediately, or recorded into a command table for replay."""

import struct
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from minigpt.ops.arrays import Array
from minigpt_kernels.cpu import memory, threads
from minigpt_kernels.cpu.numba_adapter import get_address
from minigpt_kernels.cpu.pointers import FloatBits
from minigpt_kernels.cpu.routine import Routine

ELEMENTS_PER_TASK = 16384  # for memory-bound kernels: enough to amortise the dispatch of a task


class _CommandTable:
    def __init__(self) -> None:
        self.rows = bytearray()
        self.scratch_size = 0
        self.temporaries: list[Array] = []  # converted arguments, which have no other owner


class _LaunchState(threading.local):
    def __init__(self) -> None:
        self.recording: _CommandTable | None = None
        self.row = np.zeros(threads.ROW_LENGTH, np.int64)
        self.row_address = self.row.ctypes.data


_state = _LaunchState()


class Kernel(Routine):
    """A decorator for `function(task, scratch, ...)`. `function(task_count, ...)` runs the tasks on the thread pool.

    Arrays and None are passed as pointers. `scratch` is a per-thread buffer of `scratch_size` floats.
    `prefetch_weights` is an array that the tasks read sequentially, which threads prefetch while they wait for the
    previous kernel.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        hints = list(function.__annotations__.values())[2:-1]
        format_codes = "".join("d" if hint is FloatBits else "q" for hint in hints)
        self._row_struct = struct.Struct(
            f"4q{format_codes}{8 * (threads.ROW_LENGTH - threads.ARGUMENTS - len(format_codes))}x"
        )

    def __call__(
        self, task_count: int, *arguments: Any, scratch_size: int = 0, prefetch_weights: Array | None = None
    ) -> None:
        values = [a if type(a) is int else get_address(a) if isinstance(a, np.ndarray) else a or 0 for a in arguments]
        table = _state.recording
        if table is None:
            self._row_struct.pack_into(_state.row.data, 0, self.address, task_count, 0, 0, *values)
            threads.run_job(_state.row_address, 1, scratch_size)
        else:
            weights = (0, 0) if prefetch_weights is None else (prefetch_weights.ctypes.data, prefetch_weights.size)
            table.rows += self._row_struct.pack(self.address, task_count, *weights, *values)
            table.temporaries += [a for a in arguments if isinstance(a, np.ndarray) and a.base is None]
            table.scratch_size = max(table.scratch_size, scratch_size)


class CapturedStep:
    """The kernel calls of one step, recorded once and replayed as a single job."""

    def __init__(self, step: Callable[..., Array], *inputs: Array) -> None:
        table, pool, shared_pool = _CommandTable(), memory.MemoryPool(bounded=False), memory.thread_state.pool
        _state.recording, memory.thread_state.pool = table, pool
        try:
            self._result = step(*inputs)
        finally:
            _state.recording, memory.thread_state.pool = None, shared_pool
        rows = np.frombuffer(table.rows, np.int64).reshape(-1, threads.ROW_LENGTH)
        weights = rows[:, threads.PREFETCH_ADDRESS : threads.ARGUMENTS]
        prefetch_rows = np.flatnonzero(weights[:, 0])
        if len(prefetch_rows):
            # A row with no weights of its own prefetches those of the next row that has any.
            next_rows = prefetch_rows[np.searchsorted(prefetch_rows, np.arange(prefetch_rows[-1]))]
            weights[: prefetch_rows[-1]] = weights[next_rows]
        self._job = rows.ctypes.data, len(rows), table.scratch_size
        self._keep_alive = rows, pool, step, inputs, table.temporaries

    def __call__(self) -> Array:
        threads.run_job(*self._job)
        return self._result


def ceil_div(count: int, divisor: int) -> int:
    """Return ⌈count / divisor⌉."""
    return -(-count // divisor)


def round_up(count: int, divisor: int) -> int:
    """Round `count` up to a multiple of `divisor`."""
    return ceil_div(count, divisor) * divisor


def split_rows(row_count: int, width: int) -> tuple[int, int]:
    """Return the task count and the rows per task for a row-wise kernel. Neither depends on the thread count."""
    rows_per_task = max(ELEMENTS_PER_TASK // width, 1)
    return ceil_div(row_count, rows_per_task), rows_per_task

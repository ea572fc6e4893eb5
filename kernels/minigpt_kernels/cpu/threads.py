"""The thread pool that runs the kernels.

A job is a table with one row per kernel call: its address, task count and arguments. One compiled loop runs the rows in
order, so a decode step is a single call from Python. Each thread first runs its own shard of a row's tasks, whose data
its cache probably contains, and then steals the remaining tasks of other shards. A descheduled worker therefore cannot
block tasks that it has not claimed. Workers spin between jobs, since a wake-up takes as long as ten small kernels, and
sleep after about a millisecond. Numba's threading layers are not used: they cost 6 µs per call, and each fails either
under concurrent calls or after a fork.
"""

import atexit
import ctypes
import functools
import math
import os
import queue
import sys
import threading

import numba
import numpy as np

from minigpt_kernels.cpu.cgroups import read_cpu_quotas
from minigpt_kernels.cpu.jit import jit_inline
from minigpt_kernels.cpu.memory import zeros
from minigpt_kernels.cpu.pointers import (
    Longs,
    as_float_pointer,
    atomic_add,
    atomic_load,
    call_address,
    compare_and_swap,
    max_int,
    min_int,
    pause,
    prefetch,
    to_long_pointer,
)
from minigpt_kernels.cpu.routine import Routine
from minigpt_kernels.cpu.target import LINE_WORDS

ROW_LENGTH = 32  # int64 fields in a row of a command table. The PREFETCH fields locate the next weights to be read.
ADDRESS, TASK_COUNT, PREFETCH_ADDRESS, PREFETCH_WORDS, ARGUMENTS = range(5)
MAX_PREFETCH_WORDS = 2**16

# Indices into the pool's shared state. Counters that different threads write are on separate cache lines.
# JOB_ID is odd while a job is running.
JOB_ID, TABLE, ROW_COUNT, SCRATCH, SCRATCH_BYTES, THREAD_COUNT, YIELD_ADDRESS, STOP = range(8)
ACTIVE_WORKERS, COMPLETED_TASKS, SLEEP_COUNT, CLAIMED_TASKS = 16, 32, 48, 64  # one CLAIMED_TASKS per shard, 16 apart
# On a loaded machine, a thread that yields is descheduled for milliseconds, so only idle workers yield early.
MAX_SPIN_COUNT, IDLE_MAX_SPIN_COUNT, SLEEP_SPIN_COUNT = 30000, 2000, 6000


@jit_inline
def _run_spin_iteration(state: Longs, spin_count: int, max_spin_count: int) -> int:
    """Pause, or yield the core once `spin_count` reaches `max_spin_count`. Return the incremented count."""
    if spin_count < max_spin_count:
        pause()
    else:
        call_address(state[YIELD_ADDRESS])  # the awaited thread may be runnable on this core
    return spin_count + 1


@jit_inline
def _run_shard(state: Longs, row: Longs, owner: int, task_base: int, scratch: int) -> int:
    """Claim and run the remaining tasks in thread `owner`'s shard of `row`. Return the number executed."""
    thread_count, counter, completed_count = state[THREAD_COUNT], state + CLAIMED_TASKS + 16 * owner, 0
    start, end = owner * row[TASK_COUNT] // thread_count, (owner + 1) * row[TASK_COUNT] // thread_count
    while True:
        claimed = atomic_load(counter)
        offset = max_int(claimed - task_base, 0)
        if start + offset >= end:
            return completed_count
        if compare_and_swap(counter, claimed, task_base + offset + 1):
            call_address(row[ADDRESS], start + offset, scratch, row + ARGUMENTS)
            completed_count += 1


@jit_inline
def _wait_for_tasks(state: Longs, expected_count: int, row: Longs, thread_index: int) -> None:
    """Wait for `expected_count` completed tasks, while prefetching this thread's shard of the next weights."""
    shard_words = row[PREFETCH_WORDS] // state[THREAD_COUNT]
    weights, prefetched_words, spin_count = (
        as_float_pointer(to_long_pointer(row[PREFETCH_ADDRESS])) + thread_index * shard_words, 0, 0
    )
    while atomic_load(state + COMPLETED_TASKS) < expected_count:
        if prefetched_words < min_int(shard_words, MAX_PREFETCH_WORDS):
            for j in range(prefetched_words, prefetched_words + 16 * LINE_WORDS, LINE_WORDS):
                prefetch(weights + j)
            prefetched_words += 16 * LINE_WORDS
        else:
            spin_count = _run_spin_iteration(state, spin_count, MAX_SPIN_COUNT)


@jit_inline
def _run_table(state: Longs, thread_index: int) -> None:
    """Run the job's rows in order. Counters are cumulative: `task_base` is the task count of all earlier rows."""
    scratch, task_base, unreported_count = state[SCRATCH] + thread_index * state[SCRATCH_BYTES], 0, 0
    row = to_long_pointer(state[TABLE])
    for _ in range(state[ROW_COUNT]):
        if row[TASK_COUNT] == 1:  # thread 0 runs single-task rows, and reports them before the next parallel row
            if thread_index == 0:
                _wait_for_tasks(state, 0 if unreported_count else task_base, row, thread_index)
                call_address(row[ADDRESS], 0, scratch, row + ARGUMENTS)
                unreported_count += 1
        else:
            if unreported_count:
                atomic_add(state + COMPLETED_TASKS, unreported_count)
            else:
                _wait_for_tasks(state, task_base, row, thread_index)
            unreported_count = 0
            for shard_offset in range(state[THREAD_COUNT]):
                completed_count = _run_shard(
                    state, row, (thread_index + shard_offset) % state[THREAD_COUNT], task_base, scratch
                )
                if completed_count:
                    atomic_add(state + COMPLETED_TASKS, completed_count)
                if atomic_load(state + COMPLETED_TASKS) >= task_base + row[TASK_COUNT]:
                    break
        task_base, row = task_base + row[TASK_COUNT], row + ROW_LENGTH
    spin_count = 0
    while thread_index == 0 and atomic_load(state + COMPLETED_TASKS) < task_base - unreported_count:
        spin_count = _run_spin_iteration(state, spin_count, MAX_SPIN_COUNT)


@Routine
def _serve_jobs(state: Longs, thread_index: int) -> None:
    """Publish and complete one job if `thread_index` is 0. Otherwise run jobs until idle for SLEEP_SPIN_COUNT spins."""
    if thread_index == 0:
        state[COMPLETED_TASKS] = 0
        for thread in range(state[THREAD_COUNT]):
            state[CLAIMED_TASKS + 16 * thread] = 0
        atomic_add(state + JOB_ID, 1)
        _run_table(state, 0)
        atomic_add(state + JOB_ID, 1)
        spin_count = 0
        while atomic_load(state + ACTIVE_WORKERS):  # the table must stay allocated until every worker has left it
            spin_count = _run_spin_iteration(state, spin_count, MAX_SPIN_COUNT)
        return
    last_job = spin_count = 0
    while spin_count < SLEEP_SPIN_COUNT and not atomic_load(state + STOP):
        job = atomic_load(state + JOB_ID)
        if job == last_job or job % 2 == 0:
            spin_count = _run_spin_iteration(state, spin_count, IDLE_MAX_SPIN_COUNT)
            continue
        atomic_add(state + ACTIVE_WORKERS, 1)
        if atomic_load(state + JOB_ID) == job:
            _run_table(state, thread_index)
        atomic_add(state + ACTIVE_WORKERS, -1)
        last_job, spin_count = job, 0
    atomic_add(state + SLEEP_COUNT, 1)


class ThreadPool:
    def __init__(self, thread_count: int) -> None:
        # A ctypes call releases the GIL.
        self._serve_jobs = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(_serve_jobs.address)
        state = zeros(CLAIMED_TASKS + 16 * thread_count, np.int64)
        self._state, self._address = state.data, state.ctypes.data
        if sys.platform == "win32":
            yield_function = ctypes.WinDLL("kernel32").SwitchToThread
        else:
            yield_function = ctypes.CDLL(None).sched_yield
        state[THREAD_COUNT], state[YIELD_ADDRESS] = thread_count, ctypes.cast(yield_function, ctypes.c_void_p).value
        self._wakeup_queue: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._wakeup_count = 0
        self._workers = [
            threading.Thread(target=self._run_worker, args=(index,), daemon=True) for index in range(1, thread_count)
        ]
        for worker in self._workers:
            worker.start()

    def _run_worker(self, thread_index: int) -> None:
        while not self._state[STOP]:
            self._serve_jobs(self._address, thread_index)
            self._wakeup_queue.get()

    def run_job(self, table_address: int, row_count: int, scratch_size: int) -> None:
        state = self._state
        if 4 * scratch_size > state[SCRATCH_BYTES]:
            self._scratch = zeros((state[THREAD_COUNT], math.ceil(scratch_size / 1024) * 1024))
            state[SCRATCH], state[SCRATCH_BYTES] = self._scratch.ctypes.data, self._scratch[0].nbytes
        state[TABLE], state[ROW_COUNT] = table_address, row_count
        while self._wakeup_count < state[SLEEP_COUNT]:
            self._wakeup_queue.put(None)
            self._wakeup_count += 1
        self._serve_jobs(self._address, 0)

    def shutdown(self) -> None:
        self._state[STOP] = 1
        for _ in self._workers:
            self._wakeup_queue.put(None)
        for worker in self._workers:
            worker.join()


_lock = threading.Lock()  # one job at a time
_pool: ThreadPool | None = None
_requested_count: int | None = None


def run_job(table_address: int, row_count: int, scratch_size: int) -> None:
    """Run the command table at `table_address`, with `scratch_size` floats of scratch memory per thread."""
    global _pool
    with _lock:
        if _pool is None:
            _pool = ThreadPool(get_thread_count())
        _pool.run_job(table_address, row_count, scratch_size)


def get_thread_count() -> int:
    return _requested_count or min(count_usable_cores(), int(numba.config.NUMBA_NUM_THREADS))


def set_thread_count(thread_count: int | None) -> None:
    """Set the pool size to min(`thread_count`, usable cores). None selects NUMBA_NUM_THREADS if set, or all cores."""
    global _pool, _requested_count
    with _lock:
        if _pool is not None:
            _pool.shutdown()
        _pool, _requested_count = None, thread_count and min(thread_count, count_usable_cores())


@functools.cache
def count_usable_cores() -> int:
    """Count the cores that this process's affinity mask and cgroup CPU quotas allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *read_cpu_quotas()])


def _reset_after_fork() -> None:
    """Discard the pool and its lock in a forked child, which inherits no worker threads."""
    global _lock, _pool
    _lock, _pool = threading.Lock(), None


atexit.register(set_thread_count, None)  # stop the workers before their machine code is unloaded
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)

"""Data-parallel training. Each process has a replica of the model, and computes one shard of every batch.

Gradients are additive, so one all-reduce gives each rank the gradient of the full batch. All ranks then apply the same
update, so weights are never transferred.
"""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from minigpt.errors import MiniGPTError
from minigpt.ops.arrays import Array
from minigpt.ops.backend import Backend

WORLD_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")  # MPICH, Open MPI, MVAPICH


class ProcessGroup:
    """A single-process group, in which every collective operation is the identity."""

    rank, size = 0, 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, the only one that reports progress and writes files."""
        return self.rank == 0

    def get_shard(self, count: int) -> slice:
        """Return this rank's slice of `count` items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def all_gather(self, value: Any) -> list[Any]:
        """All-gather `value`: return a list with one entry per rank, in rank order."""
        return [value]

    def all_reduce_scalar(self, value: float) -> float:
        return float(sum(self.all_gather(value)))

    def count_local_processes(self) -> int:
        return self.all_gather(platform.node()).count(platform.node())

    def all_reduce(self, ops: Backend, flat: Array) -> None:
        """Replace `flat` by its sum over all ranks."""

    def partition_cores(self, ops: Backend) -> None:
        """Partition the threads of `ops` among the local processes, to avoid oversubscribing the cores."""


class MPIProcessGroup(ProcessGroup):
    def __init__(self, mpi: Any) -> None:
        self._mpi, self._world = mpi, mpi.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size

    def all_gather(self, value: Any) -> list[Any]:
        return list(self._world.allgather(value))

    def all_reduce(self, ops: Backend, flat: Array) -> None:
        host_array = ops.to_numpy(flat)
        self._world.Allreduce(self._mpi.IN_PLACE, host_array)
        if host_array is not flat:
            flat[...] = ops.from_numpy(host_array)

    def partition_cores(self, ops: Backend) -> None:
        affinity = platform.node(), os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        sharing_count = self.all_gather(affinity).count(affinity)
        ops.set_threads(max((ops.describe().get("threads") or 1) // sharing_count, 1))


SINGLE_PROCESS = ProcessGroup()


class LaunchInfo(NamedTuple):
    """The environment `variable` that indicates a parallel launch, and `world_size` if the launcher exports it."""

    variable: str
    world_size: int | None


def detect_launch() -> LaunchInfo | None:
    """Detect a parallel launch from the environment. Return None if no launcher started this process."""
    environment = os.environ
    if launches := [_read_world_size(name) for name in WORLD_SIZE_VARIABLES if environment.get(name)]:
        return max(launches, key=lambda launch: launch.world_size or 0)
    if environment.get("PMI_PORT"):  # before Slurm's variables, which under mpiexec count its proxies
        return LaunchInfo("PMI_PORT", None)
    if environment.get("SLURM_PTY_PORT"):  # a command typed in the shell of `srun --pty` runs once
        return None
    if environment.get("SLURM_STEP_NUM_TASKS"):  # set by srun only; SLURM_NTASKS is also set in a plain batch script
        return _read_world_size("SLURM_STEP_NUM_TASKS")
    if environment.get("PMIX_RANK"):
        return _read_world_size("SLURM_NTASKS") if environment.get("SLURM_NTASKS") else LaunchInfo("PMIX_RANK", None)
    return None


def _read_world_size(variable: str) -> LaunchInfo:
    value = os.environ[variable]
    if not value.strip().isdecimal() or int(value) < 1:
        raise MiniGPTError(f"the environment variable {variable} must be a positive integer, not {value!r:.40}")
    return LaunchInfo(variable, int(value))


@contextmanager
def init_process_group() -> Iterator[ProcessGroup]:
    """Yield the process group of `mpiexec` or `srun`, or a single-process group. An exception aborts all ranks."""
    launch = detect_launch()
    if launch is None or launch.world_size == 1:
        yield SINGLE_PROCESS
        return
    setting = f"{launch.variable}={os.environ[launch.variable]}"
    try:
        from mpi4py import MPI
        from mpi4py.run import set_abort_status
    except (ImportError, RuntimeError) as error:
        hint = 'run `pip install ".[mpi]"` in a clone of minigpt'
        raise MiniGPTError(f"a parallel launch ({setting}) needs mpi4py and an MPI library: {hint}") from error

    # An MPI library that does not implement the launcher's protocol gives every process a world of size 1.
    world_size = MPI.COMM_WORLD.size
    if launch.world_size is not None:
        is_connected = world_size == launch.world_size
    else:
        is_connected = world_size > 1 or (launch.variable == "PMI_PORT" and MPI.get_vendor()[0] == "MPICH")
    if not is_connected:
        raise MiniGPTError(
            f"this is a parallel launch ({setting}), but mpi4py's MPI library reports a world size of {world_size}: "
            "use that library's mpiexec, or an `srun --mpi` type that it supports; for one process, use no launcher"
        )
    try:
        yield MPIProcessGroup(MPI)
    except BaseException:
        set_abort_status(1)  # otherwise the other ranks would deadlock
        raise

"""Time one case of an operation on a backend."""

import statistics
import time
from typing import Any, NamedTuple

import numpy as np

from minigpt.backend import get_backend
from minigpt.parity.cases import Case
from minigpt.parity.inputs import InputFactory
from minigpt.parity.table import get_operation_spec

MIN_CALL_COUNT = 3


class Timing(NamedTuple):
    seconds: float  # the median of one call
    bytes: int  # each input read once, and each result written once
    flops: int  # counted for matrix products only

    @property
    def gb_per_second(self) -> float:
        return self.bytes / self.seconds / 1e9

    @property
    def gflop_per_second(self) -> float | None:
        return self.flops / self.seconds / 1e9 if self.flops else None


def time_case(backend: Any, name: str, case: Case, seconds: float = 0.1) -> Timing:
    """Time `case` of the operation `name` for about `seconds`, after a warm-up call that compiles the kernels."""
    ops = get_backend(backend)
    factory = InputFactory(ops, np.float32, case.seed)
    invocation = get_operation_spec(name).prepare_case(factory, case)
    bytes_written = sum(result.nbytes for result in factory.run_invocation(invocation).values())
    bytes_read = sum(guarded.original.nbytes for guarded in factory.inputs.values())
    sync_buffer = ops.zeros(1, np.float32)
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < MIN_CALL_COUNT or time.perf_counter() < deadline:
        factory.restore_inputs()
        ops.to_numpy(sync_buffer)  # a device-to-host copy synchronises a GPU
        start = time.perf_counter()
        invocation.call()
        ops.to_numpy(sync_buffer)
        times.append(time.perf_counter() - start)
    return Timing(statistics.median(times), invocation.bytes or bytes_read + bytes_written, invocation.flops)

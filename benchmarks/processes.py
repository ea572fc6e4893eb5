"""Each engine runs in a worker process, which is suspended except during a call.

Idle OpenMP and BLAS threads spin after their work, and would compete with the next engine for cores.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from subprocess import PIPE
from typing import IO, Any

from benchmarks.paths import PEERS_DIRECTORY, REPOSITORY_ROOT, get_python_path


class EngineError(Exception):
    """An engine is not installed, or its worker process exited."""


@dataclass(frozen=True)
class EngineSpec:
    name: str
    environment: str
    factory: str  # "file:Class" under benchmarks/engines
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Worker:
    """A handle to an engine's worker process."""

    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def call_method(self, method: str, **arguments: Any) -> Any:
        self._resume_process()
        try:
            self.process.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
            self.process.stdin.flush()
        except OSError:  # the process has exited: closing discards the unsent bytes, and the reply is empty
            with contextlib.suppress(OSError):
                self.process.stdin.close()
        reply = self.process.stdout.readline()
        if not reply:
            raise self._read_error()
        self._suspend_process()
        return json.loads(reply)

    def wait_for_exit(self) -> float | None:
        """Wait for the process to exit, and return its peak resident memory in MB (None on Windows)."""
        self.process.stdin.close()
        megabytes = None
        if hasattr(os, "wait4"):
            os.kill(self.process.pid, signal.SIGCONT)  # not send_signal, which may reap the process and lose its usage
            _, status, usage = os.wait4(self.process.pid, 0)
            self.process.returncode = os.waitstatus_to_exitcode(status)
            megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
        if self.process.wait():
            raise self._read_error()
        return megabytes

    def _read_error(self) -> EngineError:
        """Return an EngineError with the last log line of the exited process."""
        status = self.process.wait()
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").strip().splitlines()
        return EngineError(lines[-1] if lines and status > 0 else f"the worker exited with status {status}")

    def _resume_process(self) -> None:
        if hasattr(signal, "SIGCONT"):
            self.process.send_signal(signal.SIGCONT)

    def _suspend_process(self) -> None:
        if hasattr(signal, "SIGSTOP"):
            self.process.send_signal(signal.SIGSTOP)
        else:
            time.sleep(0.3)  # Windows has no SIGSTOP, so wait until idle threads stop spinning


@contextlib.contextmanager
def launch_python(environment: str, arguments: list[str], threads: int) -> Iterator[Worker]:
    """Start `environment`'s interpreter with `arguments`, limiting every library to `threads` threads."""
    if not get_python_path(environment).exists():
        raise EngineError("not installed: run python -m benchmarks.setup_peers")
    # These two variables can make OpenBLAS select kernels for another CPU.
    variables = {
        name: value for name, value in os.environ.items() if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    variables |= {f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")}
    variables |= {"TORCHINDUCTOR_CACHE_DIR": str(PEERS_DIRECTORY / "torch-compile"), "HF_HUB_OFFLINE": "1"}
    command = [get_python_path(environment), *arguments]
    with tempfile.TemporaryFile() as log:
        # In its own process group, a suspended worker gets SIGHUP when this process exits, not when the shell does.
        process = subprocess.Popen(
            command, stdin=PIPE, stdout=PIPE, stderr=log, cwd=REPOSITORY_ROOT, env=variables, process_group=0
        )
        with process:
            try:
                yield Worker(process, log)
            finally:
                process.kill()


@contextlib.contextmanager
def start_worker(engine: EngineSpec, threads: int) -> Iterator[Worker]:
    with launch_python(engine.environment, ["-m", "benchmarks.worker"], threads) as worker:
        worker.call_method(f"benchmarks.engines.{engine.factory}", threads=threads, **engine.arguments)
        yield worker

"""Run parity tests, compute-sanitizer and benchmarks on a real GPU, offline and in under 8 minutes."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.paths import REPOSITORY_ROOT

MEASUREMENT_PREFIX = "measured: "  # marks the log lines that contain a measurement
WORKER_COMMAND = [sys.executable, "-m", "benchmarks.engines.on_gpu"]
PYTEST_COMMAND = [sys.executable, "-m", "pytest", "-q", "-k", "device or cupy"]
PARITY_TESTS = ["tests/cuda/test_operations.py", "tests/cuda/test_model.py", "tests/kernels/test_parity.py"]
EXCLUDE_CUBLAS = [
    argument for name in ("gemm", "nvjet", "cutlass") for argument in ("--kernel-name-exclude", f"kns={name}")
]
SOURCE_DIRECTORIES = [str(REPOSITORY_ROOT / name) for name in (".", "kernels", "weights")]
TARGET_SPEEDUPS = {("decode", "pytorch-graphs"): 2.0, ("training", "pytorch-eager"): 1.0}


class Step(NamedTuple):
    timeout_seconds: int  # a step that exceeds this is killed, and fails
    command: list[str]


def create_sanitizer_command(tool: str, *options: str) -> list[str]:
    return ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *options, *WORKER_COMMAND, "exercise"]


STEPS = {
    "parity": Step(140, [*PYTEST_COMMAND, *PARITY_TESTS]),
    "memcheck": Step(35, create_sanitizer_command("memcheck")),
    "racecheck": Step(45, create_sanitizer_command("racecheck", *EXCLUDE_CUBLAS)),
    "minigpt": Step(60, [*WORKER_COMMAND, "minigpt"]),
    "pytorch-eager": Step(25, [*WORKER_COMMAND, "pytorch-eager"]),
    "pytorch-graphs": Step(20, [*WORKER_COMMAND, "pytorch-graphs"]),
    "pytorch-compiled": Step(140, [*WORKER_COMMAND, "pytorch-compiled"]),
}


def run_step(step: Step, log: Path) -> str:
    """Run `step`, redirecting its output to `log`. Return "passed" or the cause of the failure."""
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(
                step.command, stdout=output, stderr=output, cwd=REPOSITORY_ROOT, start_new_session=True
            )
        except FileNotFoundError:
            return f"{step.command[0]} is not on the PATH"
    try:
        return f"failed: see {log}" if process.wait(step.timeout_seconds) else "passed"
    except subprocess.TimeoutExpired:
        return f"timed out after {step.timeout_seconds} s: see {log}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # compute-sanitizer and torch.compile start child processes
        process.wait()


def read_measurements(log: Path) -> dict[str, float]:
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    return dict(
        json.loads(line.removeprefix(MEASUREMENT_PREFIX)) for line in lines if line.startswith(MEASUREMENT_PREFIX)
    )


def format_comparison(throughputs: dict[str, dict[str, float]]) -> list[str]:
    lines, minigpt_throughputs = [], throughputs.get("minigpt", {})
    for engine, measurements in throughputs.items():
        for workload, throughput in measurements.items():
            line = f"{workload:<16}{engine:<18}{throughput:>14,.0f} tokens/s"
            if engine != "minigpt" and workload in minigpt_throughputs:
                ratio, target = minigpt_throughputs[workload] / throughput, TARGET_SPEEDUPS.get((workload, engine))
                line += f"   minigpt is {ratio:.2f}× as fast"
                line += f": {'meets' if ratio >= target else 'MISSES'} the target of {target:g}×" if target else ""
            lines.append(line)
    return sorted(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--steps", nargs="+", default=list(STEPS), choices=STEPS, metavar="NAME", help=", ".join(STEPS))
    parser.add_argument(
        "--out",
        type=Path,
        default=REPOSITORY_ROOT / "benchmarks/results",
        help="the output directory for gpu.json and the logs",
    )
    options = parser.parse_args()
    sys.path[:0] = SOURCE_DIRECTORIES  # a GPU host may have Python 3.12, on which pip cannot install minigpt
    os.environ["PYTHONPATH"] = os.pathsep.join([*SOURCE_DIRECTORIES, *filter(None, [os.environ.get("PYTHONPATH")])])
    import minigpt

    try:
        machine = minigpt.get_backend("cupy").describe()  # without a GPU, skipped tests would count as passed
        options.out.mkdir(parents=True, exist_ok=True)
    except (minigpt.MiniGPTError, OSError) as error:
        sys.exit(str(error))
    print(", ".join(machine.values()))
    outcomes, throughputs = {}, {}
    for name in options.steps:
        log, start = options.out / f"gpu-{name}.log", time.perf_counter()
        outcomes[name], throughputs[name] = run_step(STEPS[name], log), read_measurements(log)
        print(f"{name:<18}{time.perf_counter() - start:4.0f} s  {outcomes[name]}", flush=True)
    print(*format_comparison(throughputs), sep="\n")
    report = {"machine": machine, "outcomes": outcomes, "tokens_per_second": throughputs}
    (options.out / "gpu.json").write_text(json.dumps(report, indent=1), encoding="utf-8")
    sys.exit(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    main()

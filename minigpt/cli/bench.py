"""`minigpt bench`: benchmark the operations on each backend."""

import contextlib
import math
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minigpt.cli.cases import OpOption, ShapeOption, select_operations
from minigpt.cli.options import JsonOption, ThreadsOption, log, open_backend
from minigpt.cli.output import create_console, create_table, print_json
from minigpt.errors import MiniGPTError

if TYPE_CHECKING:
    from minigpt.ops.backend import Backend
    from minigpt.testing import Case, CheckResult, OperationSpec

SPIN_WAIT_SECONDS = 0.2  # a library's idle threads spin for this long, which would slow the next measurement
TIMING_KEYS = ("seconds", "bytes", "flops", "gb_per_second", "gflop_per_second")
Row = dict[str, Any]


def run_command(
    op: OpOption = None,
    shape: ShapeOption = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name or module:Class. Repeatable; all built-in backends by default."),
    ] = None,
    precision: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only float32, bfloat16, int8 or int4 cases.")
    ] = None,
    threads: ThreadsOption = None,
    seconds: Annotated[float, typer.Option(metavar="S", help="The minimum time to measure each case.")] = 0.1,
    as_json: JsonOption = False,
) -> None:
    """Benchmark each operation on each backend, and flag mismatches against the reference."""
    from minigpt.validation import validate_float

    validate_float("--seconds", seconds, lambda s: s >= 0, "of at least 0")
    specs, user_cases = select_operations(op, shape)
    backends = _open_backends(backend, precision or "float32", threads)
    benchmarks = [
        (spec, case)
        for spec in specs
        for case in [_apply_precision(case, spec.name, precision) for case in user_cases] or spec.large
        if precision in (None, case.precision)
    ]
    if not benchmarks:
        raise MiniGPTError(
            f"--op {', '.join(op or ['(all)'])} has no benchmark case for --precision {precision or 'float32'}"
        )
    log.info("backends: %s", ", ".join(ops.name for ops in backends))
    groups: list[list[Row]] = [[] for _ in benchmarks]
    with create_console(stderr=True).status("", refresh_per_second=2) as status:
        for ops in backends:
            status.update(f"checking {ops.name}")
            mismatches = _find_mismatches(ops, benchmarks, include_table=not user_cases)
            time.sleep(min(SPIN_WAIT_SECONDS, 2 * seconds))
            for rows, (spec, case) in zip(groups, benchmarks, strict=True):
                if case.is_supported_by(ops):
                    status.update(f"timing {spec.name} on {ops.name}")
                    rows.append(_measure_case(ops, spec.name, case, seconds, mismatches.get(spec.name)))
    if as_json:
        print_json([row for rows in groups for row in rows])
    else:
        _print_table(groups)


def _open_backends(names: list[str] | None, precision: str, threads: int | None) -> list["Backend"]:
    from minigpt.backend import BACKEND_NAMES

    if names:
        return [open_backend(name, precision, threads) for name in names]
    backends = [open_backend("numpy", precision, threads)]
    for name in reversed(BACKEND_NAMES[:-1]):
        with contextlib.suppress(MiniGPTError):  # `minigpt info` reports the cause
            backends.append(open_backend(name, precision, threads))
    return backends


def _apply_precision(case: "Case", name: str, precision: str | None) -> "Case":
    """Return `case` with weights in `precision`, if `name` is `linear` or, for bfloat16, its backward pass."""
    from dataclasses import replace

    matrix = {"linear": precision, "linear_backward": "rounded" if precision == "bfloat16" else None}.get(name)
    return case if matrix in (None, "float32", "float64") else replace(case, options={"matrix": matrix})


def _find_mismatches(
    ops: "Backend", benchmarks: list[tuple["OperationSpec", "Case"]], include_table: bool
) -> dict[str, "CheckResult"]:
    """Check `ops` on the cases in `benchmarks`, and log and return the largest mismatch of each failing operation.

    With `include_table`, a user-defined backend is also checked on each operation's `spec.cases` and `spec.wide`.
    """
    from minigpt.backend import BACKEND_NAMES
    from minigpt.parity.checker import select_worst_result
    from minigpt.testing import check_operation

    include_table = include_table and ops.name not in BACKEND_NAMES
    cases_by_name = {spec.name: [*spec.cases, *spec.wide] if include_table else [] for spec, _ in benchmarks}
    for spec, case in benchmarks:
        cases_by_name[spec.name].append(case)
    mismatches = {}
    for name, cases in cases_by_name.items():
        if failures := [result for result in check_operation(ops, name, cases) if not result.passed]:
            mismatches[name] = select_worst_result(failures)
            log.warning("mismatch on %s: %s", ops.name, mismatches[name])
    return mismatches


def _measure_case(ops: "Backend", name: str, case: "Case", seconds: float, mismatch: "CheckResult | None") -> Row:
    from minigpt.testing import time_case

    row = {"op": name, "case": str(case), "backend": ops.name, "passed": mismatch is None}
    if mismatch is not None and math.isinf(mismatch.error):  # the kernel may raise or corrupt memory
        return row | dict.fromkeys(TIMING_KEYS)
    timing = time_case(ops, name, case, seconds)
    return row | {key: getattr(timing, key) for key in TIMING_KEYS}


def _print_table(groups: list[list[Row]]) -> None:
    """Print a row per case and backend in `groups`. The speed-up is relative to the case's first backend."""
    from rich.text import Text

    numeric_columns = ["time", "GB/s", "GFLOP/s", "speed-up"]
    listing, name = create_table("operation and case", "backend", *numeric_columns, right=numeric_columns), None
    for first, *other_rows in filter(None, groups):
        if first["op"] != name:
            name = first["op"]
            listing.add_row(name, style="bold")
        for row in (first, *other_rows):
            speed_up: str | Text = ""
            if not row["passed"]:
                speed_up = Text("MISMATCH", "bold red")
            elif row is not first and first["passed"]:
                speed_up = f"{_format_number(first['seconds'] / row['seconds'])}×"
            listing.add_row(f"  {row['case']}" if row is first else "", row["backend"], *_format_timing(row), speed_up)
    create_console().print(listing)


def _format_timing(row: Row) -> list[str]:
    seconds = row["seconds"]
    if seconds is None:
        return ["", "", ""]
    return [
        f"{_format_number(seconds * 1e6)} µs" if seconds < 1e-3 else f"{_format_number(seconds * 1e3)} ms",
        _format_number(row["gb_per_second"]),
        _format_number(row["gflop_per_second"]) if row["flops"] else "",
    ]


def _format_number(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.1f}" if number >= 1 else f"{number:.2g}"

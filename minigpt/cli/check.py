"""`minigpt check`: compare a backend's outputs with the float64 reference."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minigpt.cli.cases import OpOption, ShapeOption, select_operations
from minigpt.cli.options import (
    MODEL_PANEL,
    BackendOption,
    JsonOption,
    PrecisionOption,
    ThreadsOption,
    log_backend,
    open_backend,
)
from minigpt.cli.output import create_console, create_table, print_json
from minigpt.errors import MiniGPTError

if TYPE_CHECKING:
    from minigpt.ops.backend import Backend
    from minigpt.testing import Case, CheckResult, OperationSpec

Group = tuple[str, list["CheckResult"]]  # the baseline of the comparison, and a result for each case


def run_command(
    op: OpOption = None,
    shape: ShapeOption = None,
    as_json: JsonOption = False,
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "-m",
            metavar="NAME",
            help="Check this model, not a small random one.",
            rich_help_panel=MODEL_PANEL,
        ),
    ] = None,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "float32",
    threads: ThreadsOption = None,
) -> None:
    """Compare a backend with the float64 reference."""
    from minigpt.parity.checker import select_worst_result

    operations, cases = select_operations(op, shape)
    ops = open_backend(backend, precision, threads)
    log_backend(ops, precision)
    with create_console(stderr=True).status("checking the model") as status:
        model_groups = list(_check_model(ops, precision, model)) if model or not op else []
        groups: list[Group] = []
        for operation in operations:
            status.update(f"checking {operation.name}")
            groups += _check_operation(ops, operation, cases)
        if not op:
            groups += _check_sequences(ops)
    groups = sorted(groups + model_groups, key=lambda group: group[0] == "differences")
    worst_results = [select_worst_result(results) for _, results in groups]
    rows = [
        {"against": against, "cases": len(results), "passed": worst.passed, **asdict(worst)}
        for (against, results), worst in zip(groups, worst_results, strict=True)
    ]
    passed, inherits = all(row["passed"] for row in rows), _get_inherited_operations(ops)
    if as_json:
        print_json({"backend": ops.name, "passed": passed, "inherits": inherits, "checks": rows})
    else:
        _print_report(rows, inherits, worst_results)
    if not passed:
        raise MiniGPTError("mismatch in " + ", ".join(dict.fromkeys(row["name"] for row in rows if not row["passed"])))


def _check_operation(ops: "Backend", operation: "OperationSpec", cases: list["Case"]) -> Iterator[Group]:
    from minigpt.testing import check_gradient, check_operation

    yield "reference", check_operation(ops, operation.name, cases or None)
    if operation.name.endswith("_backward"):
        smooth_cases = [case for case in cases or operation.cases if case.is_smooth]
        yield "differences", [check_gradient(operation.name, case) for case in smooth_cases]


def _check_sequences(ops: "Backend") -> Iterator[Group]:
    """Check operation sequences on `ops` if it is built in: `capture` cannot record user-defined Python operations."""
    from minigpt.backend import BACKEND_NAMES, Backend
    from minigpt.parity.checker import check_parity
    from minigpt.parity.table import SEQUENCE_SPECS

    if ops.name in BACKEND_NAMES:
        for spec in SEQUENCE_SPECS.values():
            yield "reference", [check_parity(ops, Backend(), spec, case) for case in spec.all_cases]


def _check_model(ops: "Backend", precision: str, source: str | None) -> Iterator[Group]:
    from minigpt.testing.finite_differences import check_model_gradient
    from minigpt.testing.model_parity import SMALL_CONFIG, check_model, create_random_model

    for result in check_model(ops, precision, source or SMALL_CONFIG):
        yield "reference", [result]
    yield "differences", [check_model_gradient(create_random_model(precision="float64"))]


def _get_inherited_operations(ops: "Backend") -> dict[str, list[str]]:
    """Return the operations that `ops` inherits from each built-in backend."""
    from minigpt.backend import BACKEND_NAMES
    from minigpt.ops.backend import list_inherited_operations

    bases = {cls.name: cls for cls in type(ops).__mro__ if vars(cls).get("name") in BACKEND_NAMES}  # type: ignore[attr-defined]
    by_base = {name: list_inherited_operations(ops, base) for name, base in bases.items() if name != ops.name}
    return {name: operations for name, operations in by_base.items() if operations}


def _print_report(rows: list[dict[str, Any]], inherits: dict[str, list[str]], results: list["CheckResult"]) -> None:
    from rich.text import Text

    stdout_console = create_console()
    numeric_columns = ["cases", "max error", "tolerance"]
    for against, heading in [("reference", "against float64"), ("differences", "by finite differences")]:
        listing = create_table(heading.ljust(24), *numeric_columns, "", right=numeric_columns)
        for row in rows:
            if row["against"] != against:
                continue
            errors = [f"{number:.1e}" if number else "0" for number in (row["error"], row["tolerance"])]
            status = Text("ok", "green") if row["passed"] else Text("MISMATCH", "bold red")
            listing.add_row(row["name"], str(row["cases"]), *errors, status)
        if listing.rows:
            stdout_console.print(listing, "")
    for base, operations in inherits.items():
        stdout_console.print(f"Inherited from {base}: {', '.join(operations)}\n")
    for result in results:
        if not result.passed:
            stdout_console.print(str(result))
    stdout_console.print(f"{sum(row['passed'] for row in rows)} of {len(rows)} checks pass.")

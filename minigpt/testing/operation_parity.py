"""Parity checks of single operations, by name. `backend` is any backend argument that `minigpt.load` accepts."""

from collections.abc import Iterable
from typing import Any

from minigpt.backend import Backend, get_backend
from minigpt.parity.cases import Case
from minigpt.parity.checker import CheckResult, check_parity
from minigpt.parity.table import get_operation_spec


def assert_matches(backend: Any, name: str, case: Case | None = None) -> None:
    """Raise AssertionError if the operation `name` on `backend` fails `case` (default: all in OPERATION_SPECS)."""
    results = check_operation(backend, name, None if case is None else [case])
    if failures := [str(result) for result in results if not result.passed]:
        raise AssertionError("\n".join([f"{len(failures)} of {len(results)} cases fail:", *failures[:10]]))


def check_operation(backend: Any, name: str, cases: Iterable[Case] | None = None) -> list[CheckResult]:
    """Check the operation `name` on each of `cases` whose precision `backend` supports, and return the results."""
    ops, spec = get_backend(backend), get_operation_spec(name)
    cases = spec.all_cases if cases is None else cases
    return [check_parity(ops, Backend(), spec, case) for case in cases if case.is_supported_by(ops)]


def check_case(backend: Any, name: str, case: Case) -> CheckResult:
    return check_parity(get_backend(backend), Backend(), get_operation_spec(name), case)

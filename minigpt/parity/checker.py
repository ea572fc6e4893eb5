"""Compare a backend's results with the reference's. Used by operation, model and GPU smoke tests."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from minigpt.ops.arrays import Array
from minigpt.ops.backend import Backend
from minigpt.parity.cases import EPSILON, Case, OperationSpec
from minigpt.parity.inputs import InputFactory
from minigpt.parity.invocations.linear import MATRIX_BITS
from minigpt.parity.table import NORMWISE_TOLERANCES

Results = Mapping[str, Array]
ErrorMetric = Callable[[str, Array, Array], tuple[float, str]]  # (name, actual, expected) -> (error, description)


@dataclass(frozen=True)
class CheckResult:
    name: str
    case: str
    error: float  # infinite after an exception, memory corruption, or a wrong dtype or shape
    tolerance: float
    detail: str = ""  # the location of the largest error, or the cause of an infinite one

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        magnitude = f"error {self.error:.2g}, tolerance {self.tolerance:.2g}" if self.error < math.inf else ""
        return f"{self.name} at {self.case}: " + "; ".join(filter(None, [magnitude, self.detail]))


class MismatchError(Exception):
    """A non-numerical mismatch, such as an incorrect shape."""


def select_worst_result(results: Iterable[CheckResult]) -> CheckResult:
    return max(results, key=lambda result: (not result.passed, result.error))


def check_parity(ops: Backend, reference: Backend, spec: OperationSpec, case: Case) -> CheckResult:
    """Run `case` in float32 on `ops` and in float64 on `reference`, and compare the results."""
    # A quantised product rounds a float32 intermediate. A float64 intermediate would sometimes round differently.
    dtype = np.float32 if case.options.get("matrix") in MATRIX_BITS else np.float64
    reference_factory = InputFactory(reference, dtype, case.seed)
    invocation = spec.prepare_case(reference_factory, case)
    expected, scales, on_host = reference_factory.run_invocation(invocation), invocation.scales, invocation.on_host
    del reference_factory, invocation  # free the reference's inputs before allocating the backend's

    def compute_actual_result() -> Results:
        factory = InputFactory(ops, np.float32, case.seed)
        actual = factory.run_invocation(spec.prepare_case(factory, case))
        if corruption := factory.find_corruption():
            raise MismatchError(corruption)
        for name, array in expected.items():
            _validate_type(name, actual[name], array.dtype if on_host else np.dtype(np.float32))
        return actual

    metric: ErrorMetric
    if spec.epsilons is None:
        metric, tolerance = compute_normwise_error, NORMWISE_TOLERANCES[case.precision]
    else:
        metric, tolerance = partial(compute_elementwise_error, scales=scales), spec.epsilons * EPSILON
    error, detail = compare_results(compute_actual_result, expected, metric)
    return CheckResult(spec.name, str(case), error, tolerance, detail)


def compare_results(
    compute_actual_result: Callable[[], Results], expected: Results, metric: ErrorMetric
) -> tuple[float, str]:
    """Return the maximum `metric` error against `expected`, and its description. A failure has infinite error."""
    try:
        return compute_max_error(compute_actual_result(), expected, metric)
    except MismatchError as mismatch:
        return math.inf, str(mismatch)
    except Exception as error:  # a kernel, a compiler or a driver can raise any type
        return math.inf, f"it raised {type(error).__name__}: {error}"


def compute_max_error(actual: Results, expected: Results, metric: ErrorMetric) -> tuple[float, str]:
    for name, array in expected.items():
        if actual[name].shape != array.shape:
            raise MismatchError(f"{name} has shape {actual[name].shape}, not {array.shape}")
    return max((metric(name, actual[name], array) for name, array in expected.items()), key=lambda pair: pair[0])


def compute_elementwise_error(
    name: str, actual: Array, expected: Array, scales: Mapping[str, Any]
) -> tuple[float, str]:
    """Compute the maximum of |actual - expected| / (|expected| + scale). See `Invocation` for the scales."""
    if actual.size == 0:
        return 0, ""
    with np.errstate(all="ignore"):
        errors = np.abs(actual - expected.astype(np.float64, copy=False)) / (np.abs(expected) + scales.get(name, 1))
    is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    errors = np.where(is_equal, 0, np.where(np.isnan(errors), math.inf, errors))
    index = np.unravel_index(errors.argmax(), errors.shape)
    element = f"{name}[{', '.join(map(str, index))}]" if index else name
    return float(errors[index]), f"{element} is {actual[index]:.9g}, not {expected[index]:.9g}"


def compute_normwise_error(name: str, actual: Array, expected: Array) -> tuple[float, str]:
    """Compute ‖actual - expected‖ / ‖expected‖, for results that accumulate the error of several operations."""
    with np.errstate(all="ignore"):
        error = np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-30)
    return math.inf if np.isnan(error) else float(error), f"largest in {name}"


def _validate_type(name: str, actual: object, dtype: np.dtype[Any]) -> None:
    if not isinstance(actual, np.ndarray):
        raise MismatchError(f"{name} is a {type(actual).__name__}, not an array")
    if actual.dtype != dtype:
        raise MismatchError(f"{name} is {actual.dtype}, not {dtype}")

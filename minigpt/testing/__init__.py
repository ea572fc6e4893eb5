"""Test any backend against the NumPy reference. See docs/backends.md for usage.

The case table in minigpt/parity drives the parity checks, the finite differences, the timings and the Hypothesis
strategies. Only `minigpt.testing.strategies` needs Hypothesis.
"""

from minigpt.parity.cases import Case, OperationSpec, case
from minigpt.parity.checker import CheckResult
from minigpt.parity.table import OPERATION_SPECS
from minigpt.testing.finite_differences import check_gradient, check_model_gradient
from minigpt.testing.model_parity import check_model, create_random_model
from minigpt.testing.operation_parity import assert_matches, check_case, check_operation
from minigpt.testing.timing import Timing, time_case

__all__ = [
    "OPERATION_SPECS",
    "Case",
    "CheckResult",
    "OperationSpec",
    "Timing",
    "assert_matches",
    "case",
    "check_case",
    "check_gradient",
    "check_model",
    "check_model_gradient",
    "check_operation",
    "create_random_model",
    "time_case",
]

"""Check the Numba backend against the reference, on each operation's small cases and a small model in each precision.

Usage: check_small_cases.py INSTRUCTIONS, where INSTRUCTIONS is the instruction set that the backend must select.
test_other_processors.py and .ci/test-arm run it, each time for a different processor.
"""

import sys

import minigpt
from minigpt.testing import OPERATION_SPECS, check_model, check_operation


def report_outcomes(name, outcomes):
    """Print the result for `name`, and return whether all `outcomes` passed."""
    failures = [str(outcome) for outcome in outcomes if not outcome.passed]
    print(f"{name}: {len(outcomes) - len(failures)} of {len(outcomes)} passed", *failures, sep="\n  ", flush=True)
    return bool(outcomes) and not failures


def check_backend(expected_instructions):
    ops = minigpt.get_backend("numba")
    instructions = ops.describe()["instructions"]
    if instructions != expected_instructions:
        sys.exit(f"the backend selected the instructions {instructions!r}, expected {expected_instructions!r}")
    results = [
        report_outcomes(name, list(check_operation(ops, name, OPERATION_SPECS[name].cases))) for name in OPERATION_SPECS
    ]
    results += [report_outcomes(f"{name} model", list(check_model(ops, name))) for name in ops.precisions]
    if not all(results):
        sys.exit(f"{results.count(False)} of {len(results)} groups of checks failed on {instructions}")


if __name__ == "__main__":
    check_backend(sys.argv[1])

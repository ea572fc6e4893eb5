"""Every operation of every backend, against the float64 reference."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt.backend import OPERATIONS, Backend
from minigpt.self_check import find_first_mismatch
from minigpt.testing import OPERATION_SPECS, assert_matches, check_model, strategies


@pytest.mark.parametrize("name", OPERATIONS)
def test_edge_cases_match_reference(ops, name):
    for case in OPERATION_SPECS[name].cases:
        assert_matches(ops, name, case)


@pytest.mark.parametrize("name", [name for name in OPERATIONS if OPERATION_SPECS[name].large])
def test_gpt2_sizes_match_reference(ops, name):
    if ops.name != "numpy":  # the reference has no size-dependent code paths
        for case in OPERATION_SPECS[name].large:
            assert_matches(ops, name, case)


@pytest.mark.parametrize(
    "name", [name for name in OPERATIONS if OPERATION_SPECS[name].wide or OPERATION_SPECS[name].smoke]
)
def test_wide_and_smoke_cases_match_reference(ops, name):
    for case in [*OPERATION_SPECS[name].wide, *OPERATION_SPECS[name].smoke]:
        assert_matches(ops, name, case)


def test_the_self_check_passes(ops):
    assert find_first_mismatch(ops, Backend()) is None


@pytest.mark.parametrize("name", OPERATIONS)
@given(data=st.data())
def test_random_shapes_match_reference(ops, name, data):
    assert_matches(ops, name, data.draw(strategies.cases(name)))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8", "int4"])
def test_model_matches_reference(ops, precision):
    if precision in ops.precisions:
        assert [str(result) for result in check_model(ops, precision) if not result.passed] == []

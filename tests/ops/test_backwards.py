"""Gradient checks: each manual backward pass matches the derivative of its forward pass."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigpt import Backend
from minigpt.backend import OPERATIONS
from minigpt.ops.softmax import softmax, softmax_backward
from minigpt.testing import OPERATION_SPECS, check_gradient, strategies


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name.endswith("_backward")])
@given(data=st.data())
def test_backward_matches_finite_differences(name, data):
    result = check_gradient(name, data.draw(strategies.cases(name, smooth=True)))
    assert result.passed, str(result)


@pytest.mark.parametrize(("name", "option"), [("attention_backward", "ragged"), ("linear_backward", "frozen")])
def test_ragged_and_frozen_cases_match_finite_differences(name, option):
    cases = [case for case in OPERATION_SPECS[name].cases if option in case.options and case.is_smooth]
    assert len(cases) >= 4
    assert [check_gradient(name, case).passed for case in cases] == [True] * len(cases)


@pytest.mark.parametrize(
    ("forward", "backward"),
    [
        (softmax, lambda d_out, x: softmax_backward(d_out, softmax(x))),
        (lambda x: Backend.dropout(x, 0.3, 7, 5), lambda d_out, x: Backend.dropout(d_out, 0.3, 7, 5)),
    ],
    ids=["softmax", "dropout"],
)
@given(seed=st.integers(0, 1000), width=st.integers(1, 9))
def test_softmax_and_dropout_backwards_match_numerical_jacobian(forward, backward, seed, width):
    x, d_out = np.random.default_rng(seed).normal(size=(2, width))
    jacobian = np.array([(forward(x + h) - forward(x - h)) / 2e-6 for h in 1e-6 * np.eye(width)])
    np.testing.assert_allclose(backward(d_out, x), jacobian @ d_out, atol=1e-8)

"""Large finite inputs, on every backend: intermediate overflow must not corrupt a representable float32 result."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import emulator
import minigpt

FLOAT32_MAX = np.finfo(np.float32).max
MAGNITUDES = np.array([*np.geomspace(11, 1e38, 200), 1e20, FLOAT32_MAX], np.float32)


@pytest.fixture(scope="module", params=["numpy", "numba", "cupy"])
def ops(request):
    """Yield each backend, with cupy on the emulator."""
    if request.param == "cupy" and (skip_reason := emulator.get_skip_reason()):
        pytest.skip(skip_reason)
    with emulator.install_emulator() if request.param == "cupy" else contextlib.nullcontext():
        yield minigpt.get_backend(request.param)


def run_operation(ops, name, *arrays):
    return ops.to_numpy(getattr(ops, name)(*map(ops.from_numpy, arrays)))


@pytest.mark.filterwarnings("error")
def test_gelu_saturates(ops):
    assert_array_equal(run_operation(ops, "gelu", MAGNITUDES), MAGNITUDES)
    assert_array_equal(run_operation(ops, "gelu", -MAGNITUDES), 0)


@pytest.mark.filterwarnings("error")
def test_gelu_gradient_saturates(ops):
    d_out = np.full_like(MAGNITUDES, 3)
    assert_array_equal(run_operation(ops, "gelu_backward", d_out, MAGNITUDES), 3)
    assert_array_equal(run_operation(ops, "gelu_backward", d_out, -MAGNITUDES), 0)


def test_gelu_propagates_nan(ops):
    x = np.full(5, np.nan, np.float32)
    assert np.isnan(run_operation(ops, "gelu", x)).all()
    assert np.isnan(run_operation(ops, "gelu_backward", np.ones_like(x), x)).all()


@pytest.mark.parametrize("magnitude", [1e20, FLOAT32_MAX])
def test_squared_norm_does_not_overflow(ops, magnitude):
    grads = np.full(100, magnitude, np.float32)
    assert_allclose(ops.squared_norm(ops.from_numpy(grads)), 100 * float(grads[0]) ** 2, rtol=1e-6)


@pytest.mark.parametrize("magnitude", [1e20, FLOAT32_MAX])
def test_log_probs_and_their_gradient_do_not_overflow(ops, magnitude):
    logits = ops.from_numpy(np.array([[0, magnitude, 1]] * 2, np.float32))
    targets, d_out = ops.from_numpy(np.array([1, 0], np.int32)), ops.from_numpy(np.ones(2, np.float32))
    log_probs, logsumexp = ops.log_probs(logits, targets)
    assert_array_equal(ops.to_numpy(log_probs), np.array([0, -magnitude], np.float32))
    assert_array_equal(ops.to_numpy(ops.log_probs_backward(d_out, logits, targets, logsumexp)), [[0, 0, 0], [1, -1, 0]])


@pytest.mark.parametrize("magnitude", [1e20, FLOAT32_MAX])
def test_softmax_does_not_overflow(ops, magnitude):
    scores = np.array([[0, magnitude, -np.inf], [magnitude, magnitude, 0]], np.float32)
    assert_array_equal(run_operation(ops, "softmax", scores), [[0, 1, 0], [0.5, 0.5, 0]])

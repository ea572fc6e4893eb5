"""Gradient checks of the lessons' backward passes, against finite differences."""

import numpy as np
import pytest

from minigpt.lessons.convolution import convolve_and_pool, create_lenet_weights, lenet, max_pool, max_pool_backward
from minigpt.lessons.descent import neuron
from minigpt.lessons.net import backpropagate_loss, create_mlp_weights, cross_entropy, mlp, squared_error
from minigpt.lessons.recurrence import create_elman_weights, create_lstm_weights, elman, lstm
from minigpt.lessons.recurrent import jordan
from minigpt.ops.arrays import Linear
from minigpt.ops.gelu import gelu
from minigpt.testing.finite_differences import compute_directional_derivative

rng = np.random.default_rng(0)
normal = rng.standard_normal


def sample_ids(*shape):
    return rng.integers(3, size=shape)


IMAGES = normal((2, 16, 20))
IMAGES[0, :9] = 0  # a constant region, in which max pooling has ties
CASES = {
    "neuron": (neuron, create_mlp_weights(1, 1, dtype=float), squared_error, normal((5, 1)), normal((5, 1))),
    "stack": (mlp, create_mlp_weights(3, 4, 5, 2, dtype=float), squared_error, normal((6, 3)), normal((6, 2))),
    "jordan": (jordan, create_mlp_weights(2, 4, 2, dtype=float), squared_error, normal((4, 2)), normal((4, 2))),
    "lenet": (lenet, create_lenet_weights(16, 20, 3, dtype=float), cross_entropy, IMAGES, sample_ids(2)),
    "elman": (elman, create_elman_weights(3, 5, dtype=float), cross_entropy, sample_ids(2, 7), sample_ids(2, 7)),
    "lstm": (lstm, create_lstm_weights(3, 5, dtype=float), cross_entropy, sample_ids(2, 7), sample_ids(2, 7)),
}


@pytest.mark.parametrize("name", CASES)
def test_backward_matches_finite_differences(name):
    network, weights, loss, x, targets = CASES[name]
    rng = np.random.default_rng(1)
    weights.values += rng.normal(0, 0.1, weights.values.shape)
    start = weights.values.copy()
    backpropagate_loss(network, weights, loss, x, targets)

    def compute_loss(perturbation):
        weights.values[:] = start + perturbation
        return loss(network(weights.layers, x)[0], targets)[0]

    for direction in rng.standard_normal((4, len(start))):
        assert compute_directional_derivative(compute_loss, direction) == pytest.approx(
            weights.gradient @ direction, rel=1e-6, abs=1e-8
        )


def test_convolution_matches_scipy():
    from scipy.signal import correlate

    x, kernel = np.random.default_rng(0).standard_normal((2, 8, 10, 3))
    out, _ = convolve_and_pool(Linear(kernel[:5, :5].reshape(-1, 1), None), x[None])
    expected = correlate(x, kernel[:5, :5], "valid").reshape(2, 2, 3, 2).max(axis=(1, 3))
    np.testing.assert_allclose(out[0, :, :, 0], gelu(expected))


def test_max_pool_routes_tied_gradient_to_first_maximum():
    x = np.ones((1, 2, 2, 1))
    assert max_pool_backward(np.full((1, 1, 1, 1), 3.0), x, max_pool(x)).ravel().tolist() == [3, 0, 0, 0]

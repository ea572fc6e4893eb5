"""Quantisation of one matrix: the storage format is valid, and each quantisation step reduces the error."""

import numpy as np
import pytest

from minigpt.ops.precision import GROUP_SIZE, round_to_bfloat16
from minigpt.quantisation.matrix import quantise_matrix
from minigpt.quantisation.rounding import (
    CODE_RANGES,
    round_to_codes,
    round_to_nearest,
    round_with_feedback,
    search_scales,
)

MAX_ERROR = {16: 0.005, 8: 0.02, 4: 0.15}  # relative: about twice what rounding normal numbers to that width costs


@pytest.fixture
def sample_normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)


def compute_relative_error(actual, expected):
    """Return the error of `actual` relative to the variation of `expected`, so a constant offset has no effect."""
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean(axis=0))


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (3, 4100), (128, 7), (300, 50)])
def test_any_shape_has_valid_codes_and_bounded_error(sample_normal, bits, inputs, outputs):
    weight, x = sample_normal(inputs, outputs), sample_normal(50, inputs)
    before = weight.copy()
    matrix = quantise_matrix(weight, sample_normal(4, 200, inputs), bits)
    assert np.array_equal(weight, before)
    assert matrix.codes.shape == weight.shape
    assert matrix.scales.shape == (-(-inputs // GROUP_SIZE), outputs)
    assert np.array_equal(matrix.scales, round_to_bfloat16(matrix.scales))
    if bits < 16:
        assert CODE_RANGES[bits][0] <= matrix.codes.min() <= matrix.codes.max() <= CODE_RANGES[bits][1]
    assert (x @ matrix).dtype == np.float32
    assert compute_relative_error(x @ matrix, x @ weight) < MAX_ERROR[bits]


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_large_input_and_weight_means_add_no_error(sample_normal, bits):
    x, weight = sample_normal(5, 200, 64), sample_normal(64, 40) + 30 * sample_normal(64, 1)
    x[..., :2] += 1000
    actual, expected = x[4] @ quantise_matrix(weight, x[:4], bits), x[4] @ weight
    assert np.sqrt(np.mean((actual - expected) ** 2)) < MAX_ERROR[bits] * np.sqrt(64)


def test_smoothing_bounds_outlier_channel_error(sample_normal):
    x, weight = sample_normal(5, 200, 64), sample_normal(64, 40)
    x[..., 0] *= 100
    weight[0] /= 100
    assert compute_relative_error(x[4] @ quantise_matrix(weight, x[:4], 8), x[4] @ weight) < MAX_ERROR[8]


def test_outlier_first_token_has_bounded_error(sample_normal):
    x, weight = sample_normal(5, 200, 64), sample_normal(64, 200)
    x[:, 0] = 300 * sample_normal(64)
    actual, expected = x[4] @ quantise_matrix(weight, x[:4], 4), x[4] @ weight
    assert compute_relative_error(actual[1:], expected[1:]) < MAX_ERROR[4]
    assert np.linalg.norm(actual[0] - expected[0]) / np.linalg.norm(expected[0]) < MAX_ERROR[4] / 2


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("constant_count", [1, 40, 64])
def test_constant_channels_and_zero_weights_quantise(sample_normal, bits, constant_count):
    x, weight = sample_normal(5, 200, 64), sample_normal(64, 40)
    x[..., :constant_count] = 0
    with np.errstate(all="raise", under="ignore"):
        for weights in weight, weight * (np.arange(64) % 2)[:, None].astype(np.float32), 0 * weight:
            actual, expected = x[4] @ quantise_matrix(weights, x[:4], bits), x[4] @ weights
            assert np.linalg.norm(actual - expected) <= MAX_ERROR[bits] * np.linalg.norm(expected) + 1e-20


def test_channel_constant_in_calibration_has_bounded_error(sample_normal):
    examples, x, weight = sample_normal(4, 200, 64), sample_normal(100, 64), sample_normal(64, 40)
    examples[..., 0] = 0
    assert compute_relative_error(x @ quantise_matrix(weight, examples, 8), x @ weight) < 2 * MAX_ERROR[8]


def test_largest_weight_maps_to_code_minus_8():
    group = np.array([[8, -8], [-7, 7], [1, 3]], np.float32)
    assert search_scales(group, np.ones(3), 4).tolist() == [-1, 1]


def test_error_feedback_has_lower_error_than_round_to_nearest(sample_normal):
    z, weight = sample_normal(2000, 20) @ sample_normal(20, 200) + sample_normal(2000, 200), sample_normal(200, 30)
    codes, scales = round_to_codes(weight, z.T @ z / len(z), 4)
    row_scales = scales.repeat(GROUP_SIZE, axis=0)[:200]
    nearest = round_to_nearest(weight, row_scales, 4)
    assert compute_relative_error(z @ (codes * row_scales), z @ weight) < 0.6 * compute_relative_error(
        z @ (nearest * row_scales), z @ weight
    )


def test_each_error_term_is_within_half_a_scale(sample_normal):
    weight, feedback = sample_normal(150, 9), np.triu(0.1 * sample_normal(150, 150), 1) + np.eye(150, dtype=np.float32)
    row_scales = np.full_like(weight, 0.1)
    errors = weight - round_with_feedback(weight, row_scales, feedback, 8) * row_scales
    assert np.abs(feedback @ errors).max() <= 0.05 + 1e-5

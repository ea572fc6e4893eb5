"""The reference operations, compared with SciPy and with independent loop implementations."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special, stats

from minigpt import Backend
from minigpt.ops.adam import AdamStep
from minigpt.ops.arrays import Linear, Norm
from minigpt.ops.precision import round_to_bfloat16, round_to_int8
from minigpt.ops.randomness import derive_key, uniform
from minigpt.ops.softmax import softmax

ops = Backend()
sizes = st.integers(1, 9)
rngs = st.integers(0, 2**32 - 1).map(np.random.default_rng)
matrices = arrays(np.float64, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=st.floats(-1e3, 1e3))


@given(matrices)
def test_softmax_matches_scipy(scores):
    assert_allclose(softmax(scores), special.softmax(scores, axis=-1), rtol=1e-12, atol=1e-300)


@given(matrices, rngs)
def test_log_probs_match_scipy(logits, rng):
    targets = rng.integers(logits.shape[1], size=len(logits))
    log_probs, logsumexp = ops.log_probs(logits, targets)
    assert_allclose(log_probs, special.log_softmax(logits, axis=-1)[range(len(logits)), targets], atol=1e-12)
    assert_allclose(logsumexp, special.logsumexp(logits, axis=-1), atol=1e-12)


@given(matrices)
def test_gelu_equals_sigmoid_form(x):
    assert_allclose(ops.gelu(x), x * special.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)), atol=1e-14)


def test_gelu_approximates_exact_gelu():
    x = np.linspace(-10, 10, 2001)
    assert np.abs(ops.gelu(x) - x * stats.norm.cdf(x)).max() < 5e-4


@given(rngs, sizes, st.integers(2, 9), st.sampled_from([1e-5, 0.1]))
def test_layer_norm_matches_zscore(rng, rows, width, epsilon):
    x, gain, bias = rng.normal(5, 2, (rows, width)), rng.normal(size=width), rng.normal(size=width)
    variance = stats.moment(x, 2, axis=-1, keepdims=True)
    expected = stats.zscore(x, axis=-1) * np.sqrt(variance / (variance + epsilon)) * gain + bias
    assert_allclose(ops.layer_norm(x, Norm(gain, bias), epsilon), expected, atol=1e-10)


@given(rngs, sizes, sizes, sizes)
def test_linear_matches_dgemm(rng, rows, inputs, outputs):
    x, weight, bias = (rng.normal(size=shape) for shape in [(rows, inputs), (inputs, outputs), outputs])
    assert_allclose(ops.linear(x, Linear(weight, bias)), linalg.blas.dgemm(1, x, weight) + bias, atol=1e-13)


@given(rngs, sizes, sizes)
def test_embedding_equals_one_hot_product(rng, rows, vocabulary):
    ids, table = rng.integers(vocabulary, size=rows), rng.normal(size=(vocabulary, 3))
    assert_array_equal(ops.embedding(ids, table), np.eye(vocabulary)[ids] @ table)


@given(rngs, sizes, st.integers(1, 5), sizes)
def test_attention_and_cached_attention_match_loop(rng, tokens, heads, head_size):
    qkv = rng.normal(size=(tokens, 3, heads, head_size))
    expected = np.empty((tokens, heads, head_size))
    for t, h in np.ndindex(tokens, heads):
        scores = [qkv[t, 0, h] @ qkv[s, 1, h] / math.sqrt(head_size) for s in range(t + 1)]
        expected[t, h] = np.average(qkv[: t + 1, 2, h], axis=0, weights=special.softmax(scores))
    qkv, expected = qkv.reshape(tokens, -1), expected.reshape(tokens, -1)
    assert_allclose(ops.attention(qkv, heads, np.array([0, tokens]), tokens, np.float64)[0], expected, atol=1e-13)
    cache = ops.new_cache(2, heads, tokens, head_size, np.float64)
    steps = [ops.cached_attention(qkv[[t]], cache, np.array([1]), np.array([t])) for t in range(tokens)]
    assert_allclose(np.concatenate(steps), expected, atol=1e-13)


@given(rngs, st.lists(sizes, min_size=2, max_size=5))
def test_ragged_attention_equals_attention_on_each_sequence(rng, lengths):
    sequences = [rng.normal(size=(length, 18)) for length in lengths]
    expected = [ops.attention(qkv, 2, np.array([0, len(qkv)]), len(qkv), np.float64)[0] for qkv in sequences]
    actual, _ = ops.attention(np.concatenate(sequences), 2, np.cumsum([0, *lengths]), max(lengths), np.float64)
    assert_allclose(actual, np.concatenate(expected), atol=1e-13)


@given(rngs, sizes, sizes)
def test_gather_and_its_backward_equal_one_hot_products(rng, rows, selected):
    x, d_out, indices = rng.normal(size=(rows, 3)), rng.normal(size=(selected, 3)), rng.integers(rows, size=selected)
    one_hot = np.eye(rows)[indices]
    assert_array_equal(ops.gather(x, indices), one_hot @ x)
    assert_allclose(ops.gather_backward(d_out, x, indices), one_hot.T @ d_out, atol=1e-13)


@given(rngs, sizes)
def test_squared_norm_matches_scipy(rng, size):
    grads = rng.normal(size=size)
    assert ops.squared_norm(grads) == pytest.approx(linalg.norm(grads) ** 2, rel=1e-13)


def test_adam_moments_are_exponential_moving_averages():
    history = np.random.default_rng(0).normal(size=(6, 4))
    params, mean, mean_square = np.ones(4), np.zeros(4), np.zeros(4)
    for n in range(1, 7):
        ages, clipped = np.arange(n)[::-1], 0.5 * history[:n]
        m, v = np.average(clipped, 0, 0.9**ages), np.average(clipped**2, 0, 0.95**ages)
        expected = params * (1 - 0.01 * 0.1) - 0.01 * m / (np.sqrt(v) + 1e-8)
        ops.adamw(params, history[n - 1].copy(), mean, mean_square, AdamStep(n, 0.01, 0.9, 0.95, 1e-8, 0.1, 0.5))
        assert_allclose(params, expected, rtol=1e-13)


@given(arrays(np.float32, 20, elements=st.floats(width=32, allow_nan=False)))
def test_round_to_bfloat16_matches_ml_dtypes(x):
    ties = np.float32(1) + np.arange(8, dtype=np.float32) / 256
    x = np.concatenate([x, ties])
    assert_array_equal(round_to_bfloat16(x), x.astype(ml_dtypes.bfloat16).astype(np.float32))


def test_int8_rounding_error_is_at_most_half_the_group_scale():
    x = np.random.default_rng(0).normal(size=(3, 2, 128)) * [[1], [100]]
    error = np.abs(round_to_int8(x.reshape(3, 256)).reshape(x.shape) - x)
    magnitude = np.maximum(np.abs(x), np.abs(x[..., ::2] + x[..., 1::2]).repeat(2, axis=-1))
    assert (error <= magnitude.max(axis=-1, keepdims=True) / 254).all()


def test_adjacent_int8_codes_sum_to_at_most_128():
    assert_array_equal(round_to_int8(np.full((1, 4), 63.5)), [[64] * 4])
    assert_array_equal(round_to_int8(np.array([[127.0, -127, 3.2]])), [[127, -127, 3]])


@pytest.mark.parametrize("seed", range(3))
def test_random_numbers_are_uniform_and_independent(seed):
    stream, other_stream = uniform(derive_key(seed, 0), 50_000), uniform(derive_key(seed, 1), 50_000)
    assert stats.kstest(stream, "uniform").pvalue > 1e-3
    assert stats.pearsonr(stream, other_stream).pvalue > 1e-3
    assert stats.pearsonr(stream[1:], stream[:-1]).pvalue > 1e-3
    assert_array_equal(uniform(derive_key(seed, 0), 10, start=700), stream[700:710])


def test_dropout_matches_rate_and_preserves_mean():
    out = ops.dropout(np.ones(50_000), 0.2, derive_key(0), 0)
    assert set(out) == {0, 1.25}
    assert stats.binomtest(int((out == 0).sum()), out.size, 0.2).pvalue > 1e-3

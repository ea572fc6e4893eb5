"""Each backend samples from the distribution that the sampling parameters define."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from minigpt.ops.randomness import derive_key
from minigpt.ops.sampling import SamplingParams


def count_samples(ops, logits, sample_count, temperature=1.0, top_k=None, top_p=1.0, seed=0):
    sampling_params = [
        SamplingParams(temperature, top_k or len(logits), top_p, derive_key(seed, i)) for i in range(sample_count)
    ]
    tokens = ops.sample(ops.from_numpy(np.tile(np.float32(logits), (sample_count, 1))), sampling_params)
    return np.bincount(tokens, minlength=len(logits))


@settings(max_examples=8)
@given(
    seed=st.integers(0, 1000),
    size=st.integers(2, 20),
    temperature=st.floats(0.7, 2),
    top_k=st.integers(2, 20),
    top_p=st.sampled_from([1.0, 0.9, 0.6]),
)
def test_sample_distribution_passes_chi_square_test(ops, seed, size, temperature, top_k, top_p):
    logits = np.random.default_rng(seed).uniform(-101, -99, size).astype(np.float32)
    kept_ids = sorted(range(size), key=lambda token: -logits[token])[:top_k]
    probs = special.softmax(np.float64(logits[kept_ids]) / temperature)
    while probs[: len(kept_ids) - 1].sum() >= top_p:
        kept_ids.pop()
    counts = count_samples(ops, logits, 1000, temperature, min(top_k, size), top_p, seed)
    assert counts[kept_ids].sum() == 1000
    if len(kept_ids) > 1:
        expected = 1000 * special.softmax(np.float64(logits[kept_ids]) / temperature)
        assert stats.chisquare(counts[kept_ids], expected).pvalue > 1e-5


@pytest.mark.parametrize(("top_p", "kept_count"), [(0.75, 2), (0.76, 3), (1e-12, 1), (1.0, 4)])
def test_top_p_keeps_smallest_nucleus(ops, top_p, kept_count):
    counts = count_samples(ops, np.log([0.5, 0.25, 0.125, 0.125]), 200, top_p=top_p)
    assert np.flatnonzero(counts).tolist() == list(range(kept_count))


def test_ties_keep_lowest_ids(ops):
    assert np.flatnonzero(count_samples(ops, [0, 1, 1, 0, 1], 100, top_k=2)).tolist() == [1, 2]
    assert np.flatnonzero(count_samples(ops, [0, 1, 1, 0, 1], 5, temperature=0.0)).tolist() == [1]


def test_repetition_penalty_decreases_positive_and_negative_logits(ops):
    logits = ops.from_numpy(np.float32([4, -4, 4, -4, 0]))
    ops.penalise(logits, ops.from_numpy(np.int32([0, 1, 4])), 2.0)
    assert ops.to_numpy(logits).tolist() == [2, -8, 4, -4, 0]

"""Properties of a model of any shape, on every backend."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import minigpt
from minigpt.generation.runner import Chunk
from minigpt.model.buffer import ParamBuffer, list_parameters
from minigpt.model.loss import (
    backpropagate_cross_entropy,
    compute_log_probs,
    create_example,
    create_next_token_examples,
)
from minigpt.testing import check_model, check_model_gradient, create_random_model
from minigpt.testing.strategies import draw_config

rngs = st.integers(0, 2**32 - 1).map(np.random.default_rng)
CLOSE = {"rtol": 0, "atol": 2e-5}  # logits here are below 8, so this is about forty float32 roundings


def sample_ids(config, rng, row_count):
    return rng.integers(config.vocab_size, size=(row_count, config.n_positions))


@given(draw_config(), rngs)
def test_logits_are_causal(backend, config, rng):
    model, ids = create_random_model(config, backend), sample_ids(config, rng, 1)[0]
    position, changed = rng.integers(1, len(ids)), ids.copy()
    changed[position:] = (ids[position:] + 1) % config.vocab_size
    before, after = model.logits(ids), model.logits(changed)
    assert_array_equal(before[:position], after[:position])
    assert not np.array_equal(before[position], after[position])


@given(draw_config(), rngs)
def test_cached_logits_equal_uncached(backend, config, rng):
    model, ids = create_random_model(config, backend), sample_ids(config, rng, 3)
    expected, scheduler = model.logits(ids), model.create_scheduler(3, config.n_positions)
    cached_counts = [0, 0, 0]
    while unfinished := [slot for slot in rng.permutation(3).tolist() if cached_counts[slot] < config.n_positions]:
        chunks = []
        for slot in unfinished[: rng.integers(1, 4)]:
            tokens = ids[slot, cached_counts[slot] :][: rng.choice([1, 1, 2, 9])].tolist()
            chunks.append(Chunk(slot, cached_counts[slot], tokens, logit_count=rng.choice([1, len(tokens)])))
            cached_counts[slot] += len(tokens)
        expected_rows = np.concatenate(
            [expected[c.slot, cached_counts[c.slot] - c.logit_count : cached_counts[c.slot]] for c in chunks]
        )
        assert_allclose(
            model.ops.to_numpy(scheduler.runner.run_forward(scheduler.params, chunks)), expected_rows, **CLOSE
        )


@given(draw_config(), rngs, st.integers(2, 7))
def test_batched_logits_equal_single(backend, config, rng, row_count):
    model, ids = create_random_model(config, backend), sample_ids(config, rng, row_count)
    assert_allclose(model.logits(ids), [model.logits(row) for row in ids], **CLOSE)


@given(draw_config(), rngs)
def test_scores_are_the_log_softmax_of_the_logits(backend, config, rng):
    model, ids = create_random_model(config, backend), sample_ids(config, rng, 2)
    log_probs = special.log_softmax(model.logits(ids[:, :-1]), axis=-1)
    assert_allclose(model.score(ids), np.take_along_axis(log_probs, ids[:, 1:, None], -1)[..., 0], **CLOSE)


@settings(max_examples=6)
@given(draw_config())
def test_backend_matches_float64_reference(backend, config):
    assert [str(result) for result in check_model(backend, "float32", config) if not result.passed] == []


@settings(max_examples=10)
@given(draw_config(), st.sampled_from([0.3, 0.0]), st.integers(0, 1000))
def test_gradient_matches_finite_differences(config, dropout, seed):
    result = check_model_gradient(create_random_model(replace(config, dropout=dropout), precision="float64"), seed)
    assert result.passed, str(result)


def test_splitting_into_passes_preserves_results(backend, tiny_model):
    single_pass, multi_pass = tiny_model(backend, vocab_size=40_000), tiny_model(backend, vocab_size=40_000)
    multi_pass.ops.tokens_per_pass = 16
    batch = np.random.default_rng(0).integers(40_000, size=(3, 17))
    assert_allclose(multi_pass.logits(batch[:, :-1]), single_pass.logits(batch[:, :-1]), **CLOSE)
    (loss, grads), (expected_loss, expected) = multi_pass.gradients(batch), single_pass.gradients(batch)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    for name in expected:
        assert np.linalg.norm(grads[name] - expected[name]) < 1e-5 * np.linalg.norm(expected[name]), name


@given(draw_config(), rngs)
def test_ragged_batch_with_loss_mask_equals_separate_sequences(backend, config, rng):
    model, reference = create_random_model(config, backend), create_random_model(config, "numpy", "float64")
    sequences = [rng.integers(config.vocab_size, size=rng.integers(2, config.n_positions + 2)) for _ in range(4)]
    masks = [np.append(rng.random(len(ids) - 1) < 0.5, True) for ids in sequences]
    examples = [create_example(ids, mask) for ids, mask in zip(sequences, masks, strict=True)]
    actual = compute_log_probs(model.create_context(), model.weights.params, examples)
    expected = [reference.score(ids)[mask[1:]] for ids, mask in zip(sequences, masks, strict=True)]
    assert_allclose(actual, np.concatenate(expected), **CLOSE)


def test_loss_mask_gradient_matches_zero_weights(backend, tiny_model):
    model, ids = tiny_model(backend), np.random.default_rng(0).integers(11, size=(3, 12))
    masks = np.arange(36).reshape(3, 12) % 3 == 2

    def compute_gradient(examples, weights):
        grads = ParamBuffer(model.ops, model.config, np.float32)
        backpropagate_cross_entropy(model.create_context(), model.weights.params, examples, weights, grads.params)
        return model.ops.to_numpy(grads.flat)

    actual = compute_gradient([create_example(row, mask) for row, mask in zip(ids, masks, strict=True)], 1)
    expected = compute_gradient(create_next_token_examples(ids), masks[:, 1:].ravel().astype(float))
    assert np.linalg.norm(actual - expected) < 1e-5 * np.linalg.norm(expected)


def test_float32_model_returns_float32(backend, tiny_model):
    model = tiny_model(backend, layer_norm_epsilon=np.float64(1e-5))
    results = [model.logits([1, 2]), model.score([1, 2]), *model.gradients([[1, 2]])[1].values()]
    assert {(type(result), result.dtype.name) for result in results} == {(np.ndarray, "float32")}


def test_result_is_not_overwritten_by_later_calls(backend, tiny_model):
    model = tiny_model(backend)
    logits, (_, grads) = model.logits([1, 2, 3]), model.gradients([[1, 2, 3]])
    copies = logits.copy(), grads["wte.weight"].copy()
    model.logits([4, 5, 6]), model.gradients([[4, 5, 6]]), model.generate([4, 5, 6])
    assert_array_equal(logits, copies[0])
    assert_array_equal(grads["wte.weight"], copies[1])


def test_gpt2_has_124_million_parameters():
    assert sum(np.prod(spec.shape) for spec in list_parameters(minigpt.Config()).values()) == 124_439_808


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"n_embd": 20, "n_head": 3}, "multiple"),
        ({"n_layer": 0}, "n_layer"),
        ({"vocab_size": 2.5}, "vocab_size"),
        ({"layer_norm_epsilon": 0}, "layer_norm_epsilon"),
        ({"dropout": 1}, "dropout"),
    ],
)
def test_invalid_config_is_rejected(changes, cause):
    with pytest.raises(minigpt.MiniGPTError, match=cause):
        minigpt.Config(**changes)

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from minigpt import MiniGPTError, interpret
from minigpt.interpret import Table, probes


def test_ridge_penalty_matches_explicit_leave_one_out():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 12))
    y = x[:, 0] + rng.normal(size=30)

    def fit_reference(x, y, penalty):
        centred = x - x.mean(axis=0)
        weights = np.linalg.solve(centred.T @ centred + penalty * np.eye(12), centred.T @ y)
        return weights, y.mean() - x.mean(axis=0) @ weights

    def compute_leave_one_out_error(penalty):
        fits = [fit_reference(np.delete(x, row, 0), np.delete(y, row), penalty) for row in range(30)]
        return sum((x[row] @ weights + bias - y[row]) ** 2 for row, (weights, bias) in enumerate(fits))

    expected = fit_reference(x, y, min(probes.RIDGE_PENALTIES * 30, key=compute_leave_one_out_error))[0]
    assert_allclose(probes.fit_ridge(x - x.mean(axis=0), y - y.mean()), expected, rtol=1e-8)


def test_best_unit_is_found_among_noisy_and_constant_channels():
    labels = np.arange(400) % 4 == 0
    vectors = np.random.default_rng(0).normal(size=(400, 20)) * 100
    vectors[:, 3], vectors[:, 7] = 5, vectors[:, 7] / 100 - 6 * labels + 50
    probe = probes.fit_probe_to_vectors(vectors[:200], Table([], labels[:200]), 0, 1)
    assert probe.unit == 7
    assert min(probe.accuracy(vectors[200:], labels[200:], by_unit) for by_unit in (False, True)) > 0.98


def test_sentence_vector_is_independent_of_the_batch(model, table, caplog):
    sentences = [*table.sentences[:9], "abc" * 9]
    vectors = interpret.sentence_vectors(model, sentences, [1, 0])
    for row, sentence in enumerate(sentences):
        activations = model.activations("\n" + sentence[:15])
        assert_allclose(
            vectors[:, row], [activations[f"blocks.{n}.resid_post"][1:].mean(axis=0) for n in (1, 0)], atol=1e-4
        )
    assert "first 15 tokens" in caplog.text


def test_reloaded_probe_classifies_scores_and_steers(model, table, tmp_path):
    test_set, train_set = table.split(30)
    assert test_set.labels.sum() == 15
    assert sorted(test_set.sentences + train_set.sentences) == sorted(table.sentences)
    interpret.fit_probe(model, train_set, layer=0).save(tmp_path / "probe.json")
    probe = interpret.load_probe(tmp_path / "probe.json")
    [vectors] = interpret.sentence_vectors(model, test_set.sentences, [0])
    assert probe.accuracy(vectors, test_set.labels) > 0.9
    for by_unit in False, True:
        scores = interpret.token_scores(model, probe, test_set.sentences[0], by_unit)
        assert scores.mean() == pytest.approx(probe.scores(vectors[0], by_unit), abs=1e-3)
    residuals = []
    for strength in 0, -2:
        hook = interpret.steering(model, probe, strength) | {"blocks.1.resid_pre": lambda name, x: residuals.append(x)}
        model.generate("abc", 1, hook=hook)
    steering_vector = -2 * probe.direction * np.linalg.norm(probe.centre) / np.linalg.norm(probe.direction)
    assert_allclose(residuals[1] - residuals[0], np.tile(steering_vector, (1, 3, 1)), atol=1e-4)


def test_invalid_tables_models_and_probe_files_are_rejected(model, tiny_model, table, tmp_path):
    with pytest.raises(MiniGPTError, match="both classes"):
        interpret.fit_probe(model, Table(["a", "b"], [1, 1]))
    with pytest.raises(MiniGPTError, match="same mean activations"):
        interpret.fit_probe(model, Table(["a", "a"], [0, 1]))
    probe, path = interpret.fit_probe(model, table), tmp_path / "probe.json"
    with pytest.raises(MiniGPTError, match="2 layers of width 20, but this model has 3 layers"):
        interpret.steering(tiny_model(n_layer=3), probe, 1)
    probe.save(path)
    valid_fields = json.loads(path.read_text())
    overrides = [
        {"unit": 20},
        {"centre": [1]},
        {"bias": float("nan")},
        {"format": "2"},
        {"layer": "0"},
        {"classes": []},
    ]
    for content in ["", "[]", "{}", *(json.dumps(valid_fields | override) for override in overrides)]:
        path.write_text(content)
        with pytest.raises(MiniGPTError, match="not a probe"):
            interpret.load_probe(path)

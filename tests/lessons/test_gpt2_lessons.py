"""The lessons that use pre-trained GPT-2: temperature, embeddings, attention and sentiment."""

import numpy as np
import pytest

from minigpt import MiniGPTError
from minigpt.interpret.embeddings import find_nearest_tokens
from minigpt.lessons import embeddings, run_lesson, temperature


@pytest.mark.weights
def test_greedy_decoding_repeats_and_distributions_follow_power_laws(lesson, gpt2):
    findings = lesson("temperature", model=gpt2)
    assert list(findings["likeliest"])[:2] == [" learn", " predict"]
    assert findings["repeats"]["0.0"] > 0.2 > 0.1 > findings["repeats"]["0.8"]
    assert all(-1.4 < slope < -0.8 for slope in findings["slopes"].values())


def test_fit_power_law_recovers_slope_and_coefficient():
    assert temperature.fit_power_law(0.3 * np.arange(1, 500) ** -1.5) == pytest.approx((-1.5, 0.3))


@pytest.mark.weights
def test_embeddings_solve_analogies_and_context_separates_word_senses(lesson, gpt2):
    findings = lesson("embeddings", model=gpt2)
    assert findings["losses"][1] < 0.7 * findings["losses"][0]
    assert findings["analogies"]["man king woman queen"] == "queen"
    assert " Tuesday" in findings["neighbours"]["Monday"]
    assert findings["cranes_in_order"][7] >= 0.9


def test_word2vec_clusters_words_with_the_same_contexts():
    categories = [
        group.split() for group in ["cat dog cow fox", "eats sees bites wants", "red old big raw", "pie jam nut egg"]
    ]
    text = " ".join(
        np.column_stack([np.random.default_rng(n).choice(category, 500) for n, category in enumerate(categories)]).flat
    )
    vocabulary, vectors, _ = embeddings.train_word2vec(text, steps=80)
    for category in categories:
        assert {
            vocabulary[n] for n in find_nearest_tokens(vectors, vectors[vocabulary.index(category[0])], 4).ids
        } == set(category)


def test_skip_gram_gradient_matches_finite_difference():
    rng = np.random.default_rng(0)
    batch = (rng.integers(5, size=8), rng.integers(5, size=(8, 3)))
    tables, direction = rng.normal(size=(2, 2, 5, 4))
    embeddings.skip_gram_loss(*batch, tables, grads := np.zeros_like(tables))
    loss_plus, loss_minus = (
        embeddings.skip_gram_loss(*batch, tables + step * direction, np.zeros_like(tables)) for step in (1e-6, -1e-6)
    )
    assert (loss_plus - loss_minus) / 2e-6 == pytest.approx((grads * direction).sum(), rel=1e-6)


@pytest.mark.weights
def test_heads_attend_to_disambiguating_tokens(lesson, gpt2):
    findings = lesson("attention", model=gpt2)
    assert findings["distinct"] == {"token": 2, "position": 20, "sum": 20}
    assert min(findings["bye_to_hello"]) < 0.05
    assert max(findings["bye_to_hello"]) > 0.4
    assert findings["bank_to_river"] > 2 * findings["bank_to_story"]
    assert findings["bank_to_river"] > 0.3
    assert all(antecedent > distractor for antecedent, distractor in findings["it_shares"][1:])
    assert findings["bank_cosines"]["by water"][7] > findings["bank_cosines"]["for money"][7]


@pytest.mark.weights
def test_sentiment_probe_classifies_and_steers(lesson, gpt2):
    findings = lesson("sentiment", model=gpt2)
    assert findings["accuracy"][7] >= 0.9
    assert findings["unit_accuracy"][7] >= 0.7
    assert findings["praise"] == sorted(findings["praise"])
    assert findings["praise"][-1] - findings["praise"][0] > 0.5


@pytest.mark.parametrize(
    ("name", "message"), [("temperature", "Zipf"), ("embeddings", "word2vec"), ("sentiment", "header")]
)
def test_data_is_validated_before_model_loads(tmp_path, name, message):
    (tmp_path / "short.txt").write_text("Too short.\n")
    with pytest.raises(MiniGPTError, match=message):
        run_lesson(name, out=tmp_path, data=[tmp_path / "short.txt"], model=tmp_path / "absent")

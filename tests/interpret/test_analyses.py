"""Each interpretability function against an independent computation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import minigpt
from minigpt import interpret
from minigpt.interpret import embeddings, predictions
from minigpt.tokenizer import CharTokenizer

TEXT = "a bad cafe"


def test_logit_lens_matches_the_model_with_later_blocks_zeroed(model, monkeypatch):
    monkeypatch.setattr(predictions, "MAX_LOGITS_PER_CHUNK", 3 * 11)
    ids, lens = model.encode(TEXT), interpret.logit_lens(model, TEXT, top=4)
    for layer, hook in enumerate([{"blocks.1.*_out": lambda name, x: 0 * x}, None]):
        probs = softmax(model.logits(ids, hook), axis=-1)
        assert (lens.ids[layer] == np.argsort(-probs)[:, :4]).all()
        assert_allclose(lens.probs[layer], np.sort(probs)[:, :-5:-1], rtol=1e-4)
        assert_allclose(lens.actual[layer], probs[np.arange(9), ids[1:]], rtol=1e-4)
    assert_allclose(interpret.surprise(model, TEXT), -np.log2(lens.actual[-1]), rtol=1e-4)
    assert_allclose(interpret.guesses(model, TEXT, 4).probs, lens.probs[-1], rtol=1e-4)
    assert_allclose(interpret.logit_lens(model, ids, 4, model.activations(ids)).probs, lens.probs, rtol=1e-4)


def test_padding_rows_are_never_returned(tiny_model):
    model = tiny_model(tokenizer=CharTokenizer.from_text("abc"))
    assert sorted(interpret.logit_lens(model, "a", top=99).ids[0, 0]) == [0, 1, 2]
    assert sorted(interpret.neighbours(model, "a", top=99).ids) == [1, 2]
    assert interpret.create_repeated_tokens(model).max() == 2


def test_attention_is_causal_and_rows_sum_to_one(model):
    patterns = interpret.attention_maps(model, TEXT)
    assert patterns.shape == (2, 5, 10, 10)
    assert not np.triu(patterns, 1).any()
    assert_allclose(patterns.sum(axis=-1), 1, rtol=1e-5)


def test_ablation_matches_zeroed_output_projection_rows(model, tiny_model):
    zeroed_model = tiny_model(tokenizer=model.tokenizer)
    with zeroed_model.weights.editing() as weights:
        weights["h.1.attn.c_proj.weight"][12:16] = 0
    expected = interpret.surprise(zeroed_model, TEXT)
    assert_allclose(interpret.surprise(model, TEXT, interpret.ablation(model, [(1, 3)])), expected, atol=1e-4)
    cost = np.mean(expected - interpret.surprise(model, TEXT))
    assert abs(cost) > 1e-3
    assert interpret.ablation_costs(model, TEXT)[1, 3] == pytest.approx(cost, abs=1e-4)


def test_neighbours_and_analogy_find_constructed_vectors(tiny_model, backend):
    model = tiny_model(backend)
    with model.weights.editing() as weights:
        table = weights["wte.weight"]
        table[1] = table[0] + 0.01
        table[2] *= 30  # the norm must not affect the result
        table[7] = np.array([-1, 1, 1]) @ embeddings.l2_normalise(table[2:5])
    assert interpret.neighbours(model, 0).ids[0] == 1
    matches = interpret.analogy(model, 2, 3, 4, top=99)
    assert matches.ids[0] == 7
    assert matches.similarities[0] == pytest.approx(1)
    assert not {2, 3, 4} & set(matches.ids)


def test_projection_preserves_distances_of_coplanar_points():
    rng = np.random.default_rng(0)
    planar_points = rng.normal(size=(9, 2))
    points = embeddings.project_pca(planar_points @ np.linalg.qr(rng.normal(size=(20, 2)))[0].T + 5)
    assert_allclose(*(np.linalg.norm(x[:, None] - x, axis=-1) for x in (points, planar_points)), atol=1e-9)
    assert embeddings.project_pca(np.ones((1, 20))).tolist() == [[0, 0]]


def test_trajectory_has_one_point_per_token_id(model):
    path = interpret.trajectory(model, TEXT, top=3)
    ids = np.column_stack([path.ids, path.fan_ids]).ravel()
    points = np.concatenate([path.points[:, None], path.fan_points], axis=1).reshape(-1, 2)
    assert ((ids[:, None] == ids) == (points[:, None] == points).all(axis=-1)).all()
    assert (path.fan_ids[:, 0] == model.logits(path.ids).argmax(axis=-1)).all()


@pytest.mark.parametrize(("window", "patch"), [(1, (1, 1)), (7, (7, 7)), (40, (20, 40)), (64, (20, 60))])
def test_moving_average_matches_sliding_window_mean(model, window, patch):
    matrix = interpret.weight_matrix(model, "h.0.attn.c_attn")
    expected = np.lib.stride_tricks.sliding_window_view(matrix, patch).mean(axis=(2, 3))
    assert_allclose(interpret.moving_average(matrix, window), expected, atol=1e-6)


def test_histogram_counts_values_in_equal_bins():
    counts, edges = interpret.histogram(np.array([[0.0, 0.5, 1.5], [0.9, 3.0, 2.5]]), bins=3)
    assert counts.tolist() == [3, 1, 2]
    assert edges.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("name", "arguments", "expected_message"),
    [
        ("attention_maps", [""], "the text is empty"),
        ("logit_lens", ["a" * 17], "17 tokens.* holds 16"),
        ("logit_lens", ["a", 0], "top must be"),
        ("neighbours", ["z"], "'z'"),
        ("neighbours", [11], "token id 11"),
        ("embedding_map", ["abc"], "words must be a non-empty list"),
        ("ablation", [[(2, 0)]], "no layer 2: they run from 0 to 1"),
        ("ablation", [(1, 0)], "pairs"),
        ("ablation_costs", ["a"], "at least 2 tokens"),
        ("induction_scores", [9], "length must be at most 8, .* not 9"),
        ("weight_matrix", ["h.2.ln_1"], "no parameter"),
    ],
)
def test_invalid_argument_is_rejected(model, name, arguments, expected_message):
    with pytest.raises(minigpt.MiniGPTError, match=expected_message):
        getattr(interpret, name)(model, *arguments)


@pytest.mark.weights
def test_gpt2_has_known_induction_heads_and_analogies(gpt2):
    scores = interpret.induction_scores(gpt2, length=24, count=2)
    assert set(map(tuple, np.argwhere(scores > 0.7).tolist())) == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}
    assert gpt2.tokenizer.decode(interpret.analogy(gpt2, "France", "Paris", "Japan", top=1).ids) == " Tokyo"
    assert " piano" in gpt2.tokenizer.decode(interpret.neighbours(gpt2, "violin", top=3).ids)

"""Quantised models match float32 within tolerance, for each precision and model shape."""

from pathlib import Path

import numpy as np
import pytest

import minigpt
from minigpt.model.params import list_linears
from minigpt.ops.backend import Backend
from minigpt.ops.precision import QuantisedWeight, RescoredWeight
from minigpt.ops.softmax import softmax
from minigpt.quantisation.text import sample_windows
from minigpt.tokenizer import CharTokenizer

BOUNDS = {"bfloat16": 0.0005, "int8": 0.006, "int4": 0.15}
ROOT = Path(__file__).parents[2]


def compute_kl(expected_logits, logits):
    p, q = softmax(expected_logits.astype(np.float64)), softmax(logits.astype(np.float64))
    return (p * np.log(p / q)).sum(axis=-1).mean()


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"n_positions": 1, "vocab_size": 2},
        {"n_positions": 8, "n_embd": 130, "n_inner": 7, "vocab_size": 300, "n_layer": 1},
    ],
    ids=["tiny", "one position", "ragged groups"],
)
def test_logits_are_close_to_float32(tiny_model, backend, precision, shape):
    if precision not in minigpt.get_backend(backend).precisions:
        pytest.skip(f"{backend} does not run {precision}")
    exact = tiny_model(**shape)
    ids = np.random.default_rng(0).integers(exact.config.vocab_size, size=(20, exact.config.n_positions))
    expected, actual = exact.logits(ids), tiny_model(backend, precision, **shape).logits(ids)
    assert actual.dtype == np.float32
    assert (
        0 < np.abs(actual - expected).mean() < {"bfloat16": 0.02, "int8": 0.1, "int4": 0.25}[precision] * expected.std()
    )


@pytest.mark.parametrize("precision", BOUNDS)
def test_untrained_and_all_zero_models_quantise(precision):
    config = minigpt.Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model, ids = minigpt.create(config, "numpy", precision), np.arange(8)
    assert compute_kl(minigpt.create(config, "numpy").logits(ids), model.logits(ids)) < BOUNDS[precision]
    with model.weights.editing() as named:
        for array in named.values():
            array[...] = 0
    assert np.abs(model.logits(ids)).max() < 1e-20


@pytest.mark.weights
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_real_model_meets_kl_bound_on_prose_and_code(locate_real_model, short_calibration, precision):
    exact, model = (minigpt.load(locate_real_model("distilgpt2"), precision=name) for name in ("float32", precision))
    for path in ROOT / "LICENSE", ROOT / "minigpt" / "model" / "gpt2.py":
        ids = exact.tokenizer.encode(path.read_text(encoding="utf-8"))[:200]
        assert compute_kl(exact.logits(ids), model.logits(ids)) < 2 * BOUNDS[precision]


@pytest.mark.parametrize(("precision", "bits"), [("bfloat16", (16, 8)), ("int8", (8, 4)), ("int4", (4, 4))])
def test_every_matrix_is_quantised_and_counted(tiny_model, precision, bits):
    model = tiny_model(precision=precision, vocab_size=100)
    *blocks, lm_head = (layer.weight for layer in list_linears(model.inference_params()))
    assert isinstance(lm_head, RescoredWeight)
    assert ({matrix.bits for matrix in blocks}, lm_head.quantised.bits) == ({bits[0]}, bits[1])
    stored = sum(m.codes.size * m.bits // 8 + 2 * m.scales.size * (m.bits < 16) for m in [*blocks, lm_head.quantised])
    assert model.bytes_per_token == stored + lm_head.top_k * 20 * 4


def test_float32_bytes_count_each_matrix_once(tiny_model):
    assert tiny_model().bytes_per_token == 4 * (2 * 12 * 20 * 20 + 11 * 20)


def test_backend_without_integer_products_uses_16_bit_lm_head(tiny_model):
    class FloatOnlyBackend(Backend):
        precisions = ("float32", "bfloat16")

    matrices = [layer.weight for layer in list_linears(tiny_model(FloatOnlyBackend(), "bfloat16").inference_params())]
    assert all(isinstance(matrix, QuantisedWeight) and matrix.bits == 16 for matrix in matrices)


def test_calibration_text_is_deterministic_and_covers_the_tokenizer(tiny_model):
    model = tiny_model(tokenizer=CharTokenizer.from_text("abcde"), n_positions=100)
    first, second = (sample_windows(model.ops, model.config, model.weights.params, model.tokenizer, 250) for _ in "12")
    assert first.shape == (3, 100)
    assert np.array_equal(first, second)
    assert set(first.ravel()) == set(range(5))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_weights_are_rejected(tiny_model, cache_directory, value):
    model = tiny_model(precision="int8")
    with model.weights.editing() as named:
        named["h.1.mlp.c_fc.weight"][0, 0] = value
    with pytest.raises(minigpt.MiniGPTError, match="weights contain NaN or infinity"):
        model.logits([1])
    assert list(cache_directory.iterdir()) == []

import copy

import numpy as np
import pytest

from minigpt import MiniGPTError
from minigpt.lessons.lesson import Lesson
from minigpt.lessons.scaling import count_flops_per_token, evaluate_baselines


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIGPT_CACHE", str(tmp_path / "cache"))


def test_flop_count_matches_executed_operations(tiny_model):
    model, linear_flops = tiny_model(n_inner=33), []
    ops, model.ops = model.ops, copy.copy(model.ops)
    model.ops.linear = lambda x, layer: linear_flops.append(2 * layer.weight.size) or ops.linear(x, layer)
    patterns = model.activations(np.zeros(model.config.n_positions // 2, int), "blocks.*.attn.pattern")
    linear_flops.clear()
    model.logits([0])
    # The last token costs a multiplication and an addition for every channel of each key and each value.
    attention = sum(2 * 2 * pattern[:, -1].size * model.config.head_size for pattern in patterns.values())
    assert count_flops_per_token(model.config) == sum(linear_flops) + attention


def test_loss_decreases_with_width(lesson):
    findings = lesson("scaling")
    bits = [size["bits"] for size in findings["sizes"]]
    assert bits == sorted(bits, reverse=True)
    assert findings["slope"] < -0.02


def test_bits_per_byte_ranks_models_and_compressors(lesson):
    bits = lesson("scaling")["compression"]
    assert 8 > bits["1-grams"] > bits["2-grams"] > bits["3-grams"] > bits["xz"] > 1
    assert bits["GPT of width 48"] < bits["2-grams"]
    assert bits["xz"] < bits["gzip"] < bits["1-grams"]


def test_quantisation_reduces_bytes_with_small_loss_change(lesson):
    float32, bfloat16, int8, int4 = lesson("scaling")["precisions"].values()
    assert float32["bytes"] > 1.8 * bfloat16["bytes"] > 3 * int8["bytes"] > 5 * int4["bytes"]
    assert abs(int8["bits"] - float32["bits"]) < abs(int4["bits"] - float32["bits"]) < 0.05 * float32["bits"]


def test_bits_are_counted_over_bytes_and_not_characters(tmp_path):
    """Uniform samples from four two-byte letters have an entropy of 1 bit per byte."""
    text = "".join(np.random.default_rng(0).choice(list("αβγδ"), 20_000))
    file = tmp_path / "test.txt"
    file.write_bytes(text[18_000:].encode())
    bits = evaluate_baselines(Lesson("scaling", quick=True), text[:18_000], file)
    assert bits["1-grams"] == pytest.approx(1, abs=0.02)
    assert min(bits.values()) > 0.98


@pytest.mark.parametrize(
    ("text", "message"),
    [("Too short.", "at least 2,000 characters, not 10"), ("a" * 3000, "'a'")],
    ids=["short", "constant"],
)
def test_rejects_short_or_constant_text(lesson, tmp_path, text, message):
    (tmp_path / "text.txt").write_text(text)
    with pytest.raises(MiniGPTError, match=message):
        lesson("scaling", data=[tmp_path / "text.txt"])

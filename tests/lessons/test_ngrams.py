import math

import numpy as np
import pytest

from minigpt import MiniGPTError
from minigpt.lessons.counting import NGramModel


def test_most_predictable_bigram_is_qu(lesson):
    assert lesson("ngrams")["pairs"]["surest"] == "qu"


def test_samples_improve_with_n(lesson):
    real_word_fractions = [row["real_words"] for row in lesson("ngrams")["letters"]]
    assert real_word_fractions[0] < 0.3
    assert real_word_fractions[0] < real_word_fractions[2] < real_word_fractions[4]
    assert real_word_fractions[-1] > 0.9


def test_high_order_ngrams_overfit(lesson):
    letters, words = lesson("ngrams")["letters"], lesson("ngrams")["words"]
    assert letters[2]["bits"] < letters[1]["bits"] < letters[0]["bits"]
    assert words[-1]["unseen"] > 0.8
    assert words[-1]["copied"] > 0.8 > 0.1 > words[1]["copied"]
    assert words[-1]["bits"] > words[1]["bits"]
    assert words[-1]["counted_bits"] < words[1]["counted_bits"]


@pytest.mark.parametrize("context", [b"", b"a", b"ra", b"zz", b"za"])
def test_probabilities_sum_to_one(context):
    model = NGramModel(b"abracadabra", max_order=3, vocab_size=256)
    assert sum(model.compute_probability(context, byte) for byte in range(256)) == pytest.approx(1)


def test_mean_surprisal_matches_manual_calculation():
    model = NGramModel("aab", max_order=2, vocab_size=2)
    a, b = (2 + 2 / 2) / (3 + 2), (1 + 2 / 2) / (3 + 2)
    assert model.compute_mean_surprisal("ab", 2) == pytest.approx(
        -(math.log2(a) + math.log2((1 + 2 * b) / (2 + 2))) / 2
    )


def test_generation_backs_off_at_end_of_text():
    generated = "".join(NGramModel("abc", max_order=3, vocab_size=3).generate_tokens(3, 50, np.random.default_rng(0)))
    assert len(generated) == 50
    assert "ac" not in generated
    assert "ba" not in generated


def test_accepts_non_latin_text(lesson, tmp_path):
    (tmp_path / "input.txt").write_text("Да, да! Нет.\r\n" * 50, encoding="utf-8-sig")
    findings = lesson("ngrams", data=[tmp_path / "input.txt"])
    assert set(findings["words"][1]["sample"].split()[:-1]) == {"да", "нет"}


def test_rejects_short_text(lesson, tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    with pytest.raises(MiniGPTError, match="at least 100 words, not 2"):
        lesson("ngrams", data=[tmp_path / "short.txt"])

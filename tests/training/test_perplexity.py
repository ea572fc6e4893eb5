"""Sliding-window perplexity, and `minigpt eval`."""

import json
import math

import pytest

from minigpt import MiniGPTError, get_backend
from minigpt.tokenizer import CharTokenizer, train_bpe
from minigpt.training import perplexity
from minigpt.training.perplexity import evaluate

TEXT = "ab🙂c é🙂 ba cab 🙂é cbaab"  # 23 characters


@pytest.fixture
def text_path(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("numpy", "float64", tokenizer=CharTokenizer.from_text(TEXT), n_positions=8)


@pytest.mark.parametrize("stride", range(1, 9))
@pytest.mark.parametrize("length", [2, 8, 9, 10, 17, 23])
def test_each_target_is_scored_once(model, text_path, monkeypatch, stride, length):
    monkeypatch.setattr(perplexity, "TOKENS_PER_BATCH", 24)
    text_path.write_text(TEXT[:length], encoding="utf-8")
    ids = model.tokenizer.encode(TEXT[:length])
    starts = {target: stride * max(math.ceil((target - 8) / stride), 0) for target in range(1, length)}
    total_loss = -sum(model.score(ids[start : target + 1])[-1] for target, start in starts.items())
    result = evaluate(model, text_path, stride)
    assert result.tokens == length - 1
    assert result.loss == pytest.approx(total_loss / (length - 1))
    assert result.perplexity == pytest.approx(math.exp(result.loss))
    assert result.bits_per_byte == pytest.approx(total_loss / math.log(2) / len(TEXT[1:length].encode()))


def test_bytes_are_counted_when_tokens_split_characters(tiny_model, text_path):
    result = evaluate(tiny_model(tokenizer=train_bpe("x", 257, get_backend("numpy")), vocab_size=257), text_path)
    assert result.tokens == len(TEXT.encode()) - 1
    assert result.bits_per_byte == pytest.approx(result.loss / math.log(2))


def test_invalid_stride_or_text_is_rejected(model, tiny_model, text_path):
    for stride, message in (0, "at least 1"), (9, "would skip tokens"):
        with pytest.raises(MiniGPTError, match=message):
            evaluate(model, text_path, stride)
    with pytest.raises(MiniGPTError, match="no tokenizer"):
        evaluate(tiny_model(), text_path)
    text_path.write_text("a", encoding="utf-8")
    with pytest.raises(MiniGPTError, match="at least 2 tokens"):
        evaluate(model, text_path)


def test_unknown_characters_are_skipped_and_counted(cli, model, text_path, tmp_path):
    expected = evaluate(model, text_path)
    text_path.write_text(f"Z{TEXT[:5]}ZZ\n{TEXT[5:]}", encoding="utf-8")
    assert evaluate(model, text_path) == expected._replace(skipped_characters=4)
    model.save(tmp_path / "model")
    outcome = cli("eval", text_path, "--model", tmp_path / "model", "--backend", "numpy")
    assert "skipped        4 characters" in outcome.out
    assert "such as 'Z', '\\n'" in outcome.err
    text_path.write_text("XYZ", encoding="utf-8")
    with pytest.raises(MiniGPTError, match="skipped 3 characters"):
        evaluate(model, text_path)


def test_eval_command_prints_the_result_of_evaluate(cli, model, text_path, tmp_path, backend):
    model.save(tmp_path / "model")
    arguments = "eval", text_path, "--model", tmp_path / "model", "--stride", 3, "--backend", backend
    expected = evaluate(model, text_path, 3)
    assert json.loads(cli(*arguments, "--json").out) == pytest.approx(expected._asdict(), rel=1e-5)
    lines = cli(*arguments).out.splitlines()
    assert lines[0] == f"perplexity     {expected.perplexity:.2f}"
    assert lines[3] == "tokens         22"

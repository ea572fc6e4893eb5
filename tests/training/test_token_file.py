"""nanoGPT's and llm.c's .bin files, in `train` and `eval`."""

import json
import pickle

import numpy as np
import pytest

import minigpt
from minigpt import MiniGPTError, get_backend
from minigpt.tokenizer import CharTokenizer, train_bpe
from minigpt.training import pretraining
from minigpt.training.corpus import Corpus
from minigpt.training.perplexity import evaluate

TEXT = "the naïve cat sat on the mat.\n" * 10
TOKENIZER = train_bpe(TEXT, 270, get_backend("numpy"))
IDS = TOKENIZER.encode(TEXT)


def encode_llmc(ids, magic=20240520, version=1, dtype="<u2"):
    return np.array([magic, version, len(ids), *[0] * 253], "<i4").tobytes() + np.asarray(ids, dtype).tobytes()


FORMATS = {
    "nanogpt": IDS.astype("<u2").tobytes(),
    "llmc-uint16": encode_llmc(IDS),
    "llmc-uint32": encode_llmc(IDS, 20240801, 7, "<u4"),
    "text": TEXT.encode(),
}


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("numpy", tokenizer=TOKENIZER, vocab_size=270)


def write_file(path, contents):
    path.write_bytes(contents)
    return path


@pytest.mark.parametrize("name", FORMATS)
def test_token_file_result_matches_text_result(model, run_training, read_weights, tmp_path, name):
    token_path, text_path = write_file(tmp_path / "a.BIN", FORMATS[name]), write_file(tmp_path / "a.txt", TEXT.encode())
    assert evaluate(model, token_path) == evaluate(model, text_path)
    model.save(tmp_path / "base")
    run_training("tokens", files=[token_path], model=tmp_path / "base", steps=2, context=8)
    run_training("text", files=[text_path], model=tmp_path / "base", steps=2, context=8)
    assert read_weights("tokens").tobytes() == read_weights("text").tobytes()


def test_shards_are_concatenated_without_a_separator(tmp_path):
    paths = [write_file(tmp_path / "0.bin", encode_llmc([1, 2])), write_file(tmp_path / "1.bin", encode_llmc([3]))]
    assert Corpus(paths).load_tokens(TOKENIZER, 270).read_windows([0], 3).tolist() == [[1, 2, 3]]


def test_new_model_uses_gpt2_tokenizer_and_resumes(run_training, tmp_path, monkeypatch):
    TOKENIZER.save(tmp_path / "gpt2")
    monkeypatch.setattr(pretraining.minigpt_weights, "locate", lambda *_, **__: tmp_path / "gpt2")
    path = write_file(tmp_path / "train.bin", FORMATS["nanogpt"])
    run_training("run", files=[path], steps=2, stop_at=1)
    with pytest.raises(MiniGPTError, match="--tokenizer char needs text"):
        run_training("other", files=[path], tokenizer="char")
    monkeypatch.undo()
    assert run_training("run", files=(), resume=True)["step"] == 2
    assert minigpt.load(tmp_path / "run", "numpy").tokenizer.decode(IDS) == TEXT


def test_model_without_a_tokenizer_is_evaluated_and_fine_tuned(cli, tiny_model, run_training, tmp_path):
    tiny_model("numpy", vocab_size=270).save(tmp_path / "base")
    path = write_file(tmp_path / "a.bin", FORMATS["nanogpt"])
    result = json.loads(cli("eval", path, "--model", tmp_path / "base", "--backend", "numpy", "--json").out)
    assert result["tokens"] == len(IDS) - 1
    assert result["bits_per_byte"] is None
    assert run_training("run", files=[path], model=tmp_path / "base", steps=1, context=8)["step"] == 1


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("keys", [("vocab_size", "itos", "stoi"), ("stoi", "itos", "vocab_size")])
def test_character_level_file_is_decoded_by_meta_pkl(model, run_training, tmp_path, protocol, keys):
    tokenizer = CharTokenizer.from_text(TEXT + "Z")
    stoi = dict(tokenizer.vocab)
    meta = {"vocab_size": len(stoi), "itos": dict(enumerate(stoi)), "stoi": stoi}
    write_file(tmp_path / "meta.pkl", pickle.dumps({key: meta[key] for key in keys}, protocol))
    path = write_file(tmp_path / "train.bin", tokenizer.encode(TEXT).astype("<u2").tobytes())
    assert evaluate(model, path) == evaluate(model, write_file(tmp_path / "a.txt", TEXT.encode()))
    run_training("run", files=[path], steps=1)
    assert minigpt.load(tmp_path / "run", "numpy").tokenizer.vocab == stoi


def test_meta_pkl_is_never_unpickled(model, tmp_path, caplog):
    class PicklePayload:
        def __reduce__(self):
            return (tmp_path / "created").touch, ()

    write_file(tmp_path / "meta.pkl", pickle.dumps(PicklePayload()))
    assert evaluate(model, write_file(tmp_path / "a.bin", FORMATS["nanogpt"])).tokens == len(IDS) - 1
    assert not (tmp_path / "created").exists()
    assert "no table of characters" in caplog.text


INVALID_FILES = {
    "is empty": b"",
    "is odd": FORMATS["nanogpt"] + b"\0",
    "token id 270 at index 2, but the vocabulary has 270": encode_llmc([1, 2, 270]),
    "token id 4294967295": encode_llmc([1, 2**32 - 1], 20240801, 7, "<u4"),
    "is truncated": FORMATS["llmc-uint16"][:-2],
    "llm.c version 2": encode_llmc(IDS, version=2),
    "magic number 20240326": encode_llmc(IDS, magic=20240326),
    "wider than 16 bits": IDS.astype("<u4").tobytes(),
    "holds zeros": bytes(64),
    "PyTorch checkpoint": b"PK\x03\x04\0\0",
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_token_file_is_rejected_with_the_cause(model, tmp_path, message):
    with pytest.raises(MiniGPTError, match=rf"a\.bin .*{message}"):
        evaluate(model, write_file(tmp_path / "a.bin", INVALID_FILES[message]))

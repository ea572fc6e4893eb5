"""Tests of `Model`'s arguments, return values and input validation."""

import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from threadpoolctl import threadpool_limits

import minigpt
from minigpt import MiniGPTError
from minigpt.tokenizer import CharTokenizer, train_bpe


def test_public_names_exist():
    assert all(getattr(minigpt, name) for name in minigpt.__all__)
    assert issubclass(MiniGPTError, ValueError)


def test_output_shapes(tiny_directory):
    model = minigpt.load(tiny_directory, "numpy")
    assert model.logits([1, 2, 3]).shape == (3, 11)
    assert model.logits(np.ones((2, 3), np.uint8)).shape == (2, 3, 11)
    assert [model.score(text).shape for text in ("", "a", "abc", "a" * 17)] == [(0,), (0,), (2,), (16,)]
    _, grads = model.gradients([[1, 2, 3]])
    assert (len(grads), grads["h.0.attn.c_attn.weight"].shape) == (28, (20, 60))


def test_logits_are_independent_of_id_strides(backend, tiny_model):
    model, ids = tiny_model(backend), np.arange(30).reshape(6, 5) % 11
    assert_array_equal(model.logits(ids.T[::-1, ::2]), model.logits(ids.T[::-1, ::2].tolist()))


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([], "1 or more"),
        ([1.0], "integers"),
        ([[1], [1, 2]], "differ in length"),
        ([[[1]]], "shape"),
        (3, "shape"),
        ([1] * 17, "17 tokens.*holds 16"),
        ("abc", "no tokenizer"),
    ],
)
def test_invalid_ids_are_rejected(tiny_model, ids, cause):
    with pytest.raises(MiniGPTError, match=cause):
        tiny_model().logits(ids)


def test_seeded_weights_match_on_every_backend(backend):
    config = minigpt.Config(vocab_size=11, n_positions=4, n_embd=20, n_layer=1, n_head=5)
    model, same, other = (minigpt.create(config, b, seed=s) for b, s in [(backend, 0), ("numpy", 0), ("numpy", 1)])
    assert_array_equal(model.ops.to_numpy(model.weights.flat), same.weights.flat)
    assert not np.array_equal(same.weights.flat, other.weights.flat)


def test_save_and_load_round_trip(backend, tiny_model, tmp_path):
    model = tiny_model(backend, n_inner=33, layer_norm_epsilon=0.01)
    model.save(tmp_path)
    loaded = minigpt.load(tmp_path, backend)
    assert loaded.config == model.config
    assert_array_equal(loaded.logits([1, 2, 3]), model.logits([1, 2, 3]))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: minigpt.load(None, "numpy"), "string or a path, not None"),
        (lambda m: minigpt.create({"n_embd": 8}, "numpy"), "minigpt.Config"),
        (lambda m: minigpt.create(m.config, "numpy", tokenizer="gpt2"), "tokenizer must be"),
        (lambda m: minigpt.create(minigpt.Config(n_embd=12 * 10**7), "numpy"), "memory.*n_embd=120000000"),
        (lambda m: minigpt.create(minigpt.Config(vocab_size=10**20), "numba"), "memory"),
        (lambda m: minigpt.create(minigpt.Config(n_layer=10**9), "numpy"), "n_layer is 1,000,000,000"),
        (lambda m: m.generate(None), "not None"),
        (lambda m: m.generate(b"abc"), "not b'abc'"),
        (lambda m: m.generate(["ab", "c"]), "generate_batch"),
        (lambda m: m.generate([2**70]), "from 0 to 10"),
        (lambda m: m.generate([]), "empty.*no tokenizer"),
        (lambda m: m.generate([1], temperature=10**400), "temperature"),
        (lambda m: m.generate_batch(None), "list of prompts, not NoneType"),
        (lambda m: m.generate_batch([[1]], seed=np.array(0.5)), "seed"),
        (lambda m: m.save(None), "path of a directory"),
        (lambda m: m.save(""), "path of a directory"),
    ],
)
def test_invalid_argument_error_names_the_cause(tiny_model, call, cause):
    with pytest.raises(MiniGPTError, match=cause):
        call(tiny_model())


def test_settings_accept_numpy_numbers(tiny_model):
    model = tiny_model()
    completion = model.generate([1] * 9, np.int8(127), temperature=np.float16(0.5), seed=np.uint8(1))
    assert_array_equal(completion.ids, model.generate([1] * 9, 127, temperature=0.5, seed=1).ids)


def test_lone_surrogate_in_stop_string_becomes_replacement_character(tiny_model):
    model = tiny_model(tokenizer=CharTokenizer.from_text("a\ufffd"))
    assert model.generate("a", temperature=100, stop="\ud800", seed=0).finish_reason == "stop"


def test_empty_prompt_without_start_token_is_rejected(tiny_model):
    with pytest.raises(MiniGPTError, match="prompt is empty"):
        tiny_model(tokenizer=CharTokenizer.from_text("abc")).generate("")


def test_thread_count_is_clamped_to_core_count():
    with threadpool_limits():  # restores the thread counts
        minigpt.Backend().set_threads(10**30)
        assert 1 <= (minigpt.Backend().describe()["threads"] or 1) <= os.cpu_count()


def test_save_and_load_expand_home_directory(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    tiny_model().save("~/model")
    assert minigpt.load("~/model", "numpy").config.n_embd == 20
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_save_replaces_previous_model_and_tokenizer(tiny_model, tmp_path):
    tiny_model(tokenizer=train_bpe("hi hi", 258, minigpt.Backend()), vocab_size=258).save(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("old", encoding="utf-8")
    (tmp_path / "notes.txt").touch()
    tiny_model(tokenizer=CharTokenizer.from_text("abc")).save(tmp_path)
    assert minigpt.load(tmp_path, "numpy").tokenizer.chat_template is None
    tiny_model().save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors", "notes.txt"]


def test_disk_full_during_save_keeps_previous_model(tiny_model, tmp_path, monkeypatch):
    tiny_model(tokenizer=CharTokenizer.from_text("abc")).save(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def raise_enospc(self, directory):
        (directory / "tokenizer.json").write_bytes(b"{")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(CharTokenizer, "save", raise_enospc)
    with pytest.raises(MiniGPTError, match="No space left"):
        tiny_model(tokenizer=CharTokenizer.from_text("xyz"), seed=1).save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

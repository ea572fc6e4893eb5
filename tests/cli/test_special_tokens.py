"""`--special` and `allow_special=`, and a tokenizer that has more tokens than the embedding has rows."""

import json

import numpy as np
import pytest

import minigpt
from minigpt import MiniGPTError
from minigpt.tokenizer import AddedToken, CharTokenizer, load_tokenizer

EOT = "<|endoftext|>"
VOCAB = CharTokenizer.from_text(f"\nab{EOT}[PAD]").vocab
EOT_ID, PAD_ID = len(VOCAB), len(VOCAB) + 1
PROMPT, PROMPT_IDS = f"a{EOT}b", [VOCAB["a"], EOT_ID, VOCAB["b"]]
SETTINGS = {"max_tokens": 8, "seed": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def model_directory(tiny_model, tmp_path_factory):
    """A model whose [PAD] token was added without resizing the embedding."""
    model_directory = tmp_path_factory.mktemp("special")
    tiny_model(vocab_size=PAD_ID).save(model_directory)
    CharTokenizer(VOCAB, [AddedToken(EOT, EOT_ID), AddedToken("[PAD]", PAD_ID)]).save(model_directory)
    (model_directory / "table.csv").write_text(
        "label,sentence\n" + "".join(f"x,{'a' * n}\ny,{'b' * n}\n" for n in range(1, 9))
    )
    return model_directory


@pytest.fixture(scope="module")
def model(model_directory):
    return minigpt.load(model_directory, "numpy")


@pytest.fixture
def run_json_command(cli, model_directory, monkeypatch):
    monkeypatch.chdir(model_directory)
    return lambda *arguments: json.loads(
        cli(*arguments, "--model", model_directory, "--backend", "numpy", "--json").out
    )


def test_allow_special_applies_to_every_generation_method(model):
    expected = model.generate(PROMPT_IDS, **SETTINGS).text
    assert model.generate(PROMPT, allow_special=True, **SETTINGS).text == expected
    assert "".join(model.stream(PROMPT, allow_special=True, **SETTINGS)) == expected
    assert model.generate_batch([PROMPT], allow_special=True, **SETTINGS)[0].text == expected


def test_special_token_is_plain_text_by_default(model):
    expected = model.generate([VOCAB[character] for character in PROMPT], **SETTINGS).text
    assert model.generate(PROMPT, **SETTINGS).text == expected
    assert model.generate(PROMPT_IDS, **SETTINGS).text != expected


@pytest.mark.parametrize("method", ["generate", "stream", "generate_batch"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [({"max_new_tokens": 3}, "unknown setting 'max_new_tokens'"), ({"allow_special": "no"}, "allow_special .* 'no'")],
)
def test_invalid_setting_is_rejected_by_name(model, method, settings, message):
    with pytest.raises(MiniGPTError, match=message):
        getattr(model, method)(["a"] if method == "generate_batch" else "a", **settings)


def test_generate_and_next_accept_special_flag(run_json_command, model):
    result = run_json_command("generate", PROMPT, "--special", "-n", 8, "--seed", 0, "--ignore-eos")
    assert result["ids"] == model.generate(PROMPT_IDS, **SETTINGS).ids.tolist()
    rows = run_json_command("next", PROMPT, "--special", "--top", 99)
    assert [row["id"] for row in rows] == np.argsort(-model.logits(PROMPT_IDS)[-1]).tolist()


@pytest.mark.parametrize("subcommand", ["lens", "surprise", "attention", "ablate 0.0", "path", "colour"])
def test_inspect_accepts_special_flag(run_json_command, subcommand):
    name, *heads = subcommand.split()
    arguments = "inspect", name, *["table.csv"] * (name == "colour"), PROMPT, *heads
    assert run_json_command(*arguments, "--special")["tokens"][-2:] == [EOT, "b"]
    assert run_json_command(*arguments)["tokens"][-2:] == [">", "b"]


def test_steer_accepts_special_flag(run_json_command, model):
    (row,) = run_json_command("inspect", "steer", "table.csv", PROMPT, "--special", "--strength", 0, "--seed", 0)
    assert row["text"] == model.generate(PROMPT_IDS, 32, seed=0).text


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_sampling_excludes_token_without_embedding_row(model_directory, precision):
    model = minigpt.load(model_directory, "numpy", precision)
    assert set(model.generate("[PAD]", 300, temperature=100, seed=0, ignore_eos=True).ids) == set(range(PAD_ID))


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate("a[PAD]", allow_special=True),
        lambda model: model.generate([0, PAD_ID]),
        lambda model: model.logits([[0, PAD_ID]]),
    ],
)
def test_token_without_embedding_row_is_rejected(model, call):
    with pytest.raises(MiniGPTError, match=rf"'\[PAD\]' has id {PAD_ID}, .* only {PAD_ID} rows"):
        call(model)


def test_save_preserves_added_token(model, tmp_path):
    model.save(tmp_path)
    assert load_tokenizer(tmp_path, model.ops).encode("[PAD]", allow_special=True).tolist() == [PAD_ID]


def test_empty_prompt_skips_eot_token_without_embedding_row(tiny_model):
    model = tiny_model(tokenizer=CharTokenizer(VOCAB, [AddedToken(EOT, EOT_ID)]), vocab_size=EOT_ID)
    assert model.generate("", **SETTINGS).text == model.generate("\n", **SETTINGS).text

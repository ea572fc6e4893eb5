"""Saving tokenizers, and loading the directories that other libraries save."""

import json

import numpy as np
import pytest

from minigpt import MiniGPTError
from minigpt.tokenizer import CharTokenizer, load_tokenizer, train_bpe

EOT = "<|endoftext|>"


@pytest.fixture(scope="module")
def trained_tokenizer(corpus, reference):
    return train_bpe(corpus + "####\n" * 99, 300, reference)


@pytest.fixture
def tokenizer_directory(trained_tokenizer, tmp_path):
    trained_tokenizer.save(tmp_path)
    return tmp_path


@pytest.fixture
def legacy_directory(tokenizer_directory):
    """Return a tokenizer directory with only vocab.json and merges.txt."""
    (tokenizer_directory / "tokenizer.json").unlink()
    (tokenizer_directory / "tokenizer_config.json").unlink()
    return tokenizer_directory


def edit_json(path, change):
    content = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    change(content)
    path.write_text(json.dumps(content), encoding="utf-8")


def assert_tokenizers_equal(loaded, original):
    assert (loaded.vocab, loaded.added, loaded.roles) == (original.vocab, original.added, original.roles)
    assert np.array_equal(loaded.merges, original.merges)


def test_load_returns_none_without_tokenizer_files(tmp_path, reference):
    assert load_tokenizer(tmp_path, reference) is None


def test_tokenizer_json_loads_without_other_files(tokenizer_directory, trained_tokenizer, reference):
    assert_tokenizers_equal(load_tokenizer(tokenizer_directory, reference), trained_tokenizer)
    for name in "vocab.json", "merges.txt", "tokenizer_config.json":
        (tokenizer_directory / name).unlink()
    edit_json(
        tokenizer_directory / "tokenizer.json",
        lambda fields: fields["model"].update(merges=[m.split() for m in fields["model"]["merges"]]),
    )
    assert_tokenizers_equal(load_tokenizer(tokenizer_directory, reference), trained_tokenizer)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text.replace("\n", " \n\n"),
        lambda text: text.partition("\n")[2].rstrip(),
    ],
    ids=["plain", "crlf", "bom and blanks", "no header"],
)
def test_merges_txt_variants_load_all_merges(legacy_directory, trained_tokenizer, reference, change):
    path = legacy_directory / "merges.txt"
    text = path.read_text(encoding="utf-8")
    assert text.startswith("#version: 0.2\n# #\n")
    path.write_bytes(change(text).encode())
    assert_tokenizers_equal(load_tokenizer(legacy_directory, reference), trained_tokenizer)


def test_char_tokenizer_overwrites_bpe_tokenizer(tokenizer_directory, corpus, reference):
    char_tokenizer = CharTokenizer.from_text(corpus + "\0\r\u2028Ġ")
    char_tokenizer.save(tokenizer_directory)
    loaded = load_tokenizer(tokenizer_directory, reference)
    assert (type(loaded), loaded.vocab, loaded.eot_id) == (CharTokenizer, char_tokenizer.vocab, None)


def test_legacy_added_tokens_round_trip(legacy_directory, reference):
    edit_json(legacy_directory / "added_tokens.json", lambda fields: fields.update({"[PAD]": 300, "naïve cat": 301}))
    edit_json(
        legacy_directory / "special_tokens_map.json", lambda fields: fields.update(pad_token={"content": "[PAD]"})
    )
    tokenizer = load_tokenizer(legacy_directory, reference)
    tokenizer.save(legacy_directory / "again")
    assert_tokenizers_equal(load_tokenizer(legacy_directory / "again", reference), tokenizer)
    assert (tokenizer.vocab_size, tokenizer.roles["pad_token"]) == (302, "[PAD]")
    assert tokenizer.encode("[PAD]naïve cat").tolist() == [*b"[PAD]", 301]
    assert tokenizer.encode("[PAD]naïve cat", allow_special=True).tolist() == [300, 301]
    assert tokenizer.decode([300, 301]) == "[PAD]naïve cat"


def test_custom_eos_token_sets_eot_id(tokenizer_directory, reference):
    edit_json(tokenizer_directory / "tokenizer_config.json", lambda fields: fields.update(eos_token="</s>"))
    assert load_tokenizer(tokenizer_directory, reference).eot_id == 300


TEMPLATE = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": EOT}}, {"Sequence": {"id": "A"}}]}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tokenizer.json", lambda fields: fields.update(normalizer={"type": "NFC"}), "normalizer"),
        ("tokenizer.json", lambda fields: fields.update(pre_tokenizer={"type": "Whitespace"}), "pre_tokenizer"),
        ("tokenizer.json", lambda fields: fields.update(pre_tokenizer=None), "pre_tokenizer"),
        ("tokenizer.json", lambda fields: fields["pre_tokenizer"].update(add_prefix_space=True), "add_prefix_space"),
        ("tokenizer.json", lambda fields: fields["pre_tokenizer"].update(use_regex=False), "use_regex"),
        ("tokenizer.json", lambda fields: fields.update(post_processor=TEMPLATE), "post_processor"),
        ("tokenizer.json", lambda fields: fields["model"].update(type="WordPiece"), "WordPiece"),
        ("tokenizer.json", lambda fields: fields["model"].update(dropout=0.1), "dropout"),
        ("tokenizer.json", lambda fields: fields["added_tokens"][0].update(lstrip="no"), "lstrip .* true or false"),
        ("tokenizer.json", lambda fields: fields["added_tokens"][0].update(id=-1), "needs an id"),
        ("tokenizer.json", lambda fields: fields["model"]["vocab"].update(extra=0), "2 tokens .* same id, 0"),
        (
            "tokenizer.json",
            lambda fields: fields["model"]["vocab"].update(extra=10**12),
            "'extra' must be an integer .* not 1000000000000",
        ),
        ("tokenizer.json", lambda fields: fields["model"]["merges"].append("q q"), "merge 44 needs the token 'qq'"),
        (
            "tokenizer.json",
            lambda fields: fields["model"]["merges"].append("a b c"),
            "merge 44 must be two tokens, not 'a b c'",
        ),
        ("tokenizer.json", lambda fields: fields.pop("model"), "the field 'model' is missing"),
        ("tokenizer.json", lambda fields: fields.update(model=[]), "wrong type"),
        ("tokenizer_config.json", lambda fields: fields.update(add_prefix_space=True), "add_prefix_space"),
        ("tokenizer_config.json", lambda fields: fields.update(add_bos_token=True), "add_bos_token"),
    ],
)
def test_unsupported_or_invalid_field_is_rejected_by_name(tokenizer_directory, reference, name, change, message):
    edit_json(tokenizer_directory / name, change)
    with pytest.raises(MiniGPTError, match=f"{name}: .*{message}"):
        load_tokenizer(tokenizer_directory, reference)


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("vocab.json", lambda path: path.write_bytes(path.read_bytes()[:99]), "truncated"),
        ("vocab.json", lambda path: path.write_bytes(b"[]"), "JSON object"),
        ("merges.txt", lambda path: path.write_bytes("a b".encode("utf-16")), "not UTF-8"),
        ("merges.txt", lambda path: path.write_bytes(b"\n".join(path.read_bytes().split(b"\n")[:9])), "truncated"),
        ("merges.txt", lambda path: path.unlink(), "No such file"),
    ],
)
def test_corrupt_file_is_rejected_by_name(legacy_directory, reference, name, corrupt, message):
    corrupt(legacy_directory / name)
    with pytest.raises(MiniGPTError, match=f"{name}: .*{message}"):
        load_tokenizer(legacy_directory, reference)

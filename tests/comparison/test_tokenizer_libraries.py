"""Token ids, compared with those of tiktoken, tokenizers and transformers."""

import json
import shutil
import sys

import numpy as np
import pytest
import tiktoken
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str
from transformers import AddedToken, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import minigpt
from minigpt.tokenizer import CharTokenizer, load_tokenizer, train_bpe
from minigpt_kernels.cpu.bpe_words import LETTER, NUMBER, SPACE, load_character_classes

EOT = "<|endoftext|>"
TEXT = "p   q\n\n\tr \u00a0s\x1c\x1ct  wait , what ! it 's. "
TEXT += f"We'll see\r\n12,345 déjà 日本語 😀 Ġ# #\0{EOT} a new word[PAD] "
FRAGMENTS = [*" '\n\t\x1c\x85\xa0\u3000.sdmtS7²é中𝒜😀\u0301\ud835\udc9c\u0c5c", "'ll", "'re", "'ve", "  ", " the", EOT]


@pytest.fixture(scope="module")
def tiktoken_encoding(gpt2_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", "")
        ranks = data_gym_to_mergeable_bpe_ranks(str(gpt2_directory / "merges.txt"), str(gpt2_directory / "vocab.json"))
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={EOT: 50256})


@pytest.fixture(scope="module")
def gpt2_tokenizer(gpt2_directory, ops):
    return load_tokenizer(gpt2_directory, ops)


@pytest.mark.weights
@settings(max_examples=15 * settings().max_examples)
@given(st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=150).map("".join))
@example(TEXT)
@example("p   q\n\n\tr \u00a0s\x1c\x1ct  ")
def test_ids_match_tiktoken(gpt2_tokenizer, tiktoken_encoding, text):
    assert gpt2_tokenizer.encode(text).tolist() == tiktoken_encoding.encode_ordinary(text)
    assert gpt2_tokenizer.encode(text, allow_special=True).tolist() == tiktoken_encoding.encode(
        text, allowed_special="all"
    )


@pytest.mark.weights
def test_every_token_matches_tiktoken(gpt2_tokenizer, tiktoken_encoding):
    ids = list(range(50257))
    assert [gpt2_tokenizer.token_bytes(id) for id in ids] == tiktoken_encoding.decode_tokens_bytes(ids)
    assert gpt2_tokenizer.decode(ids) == tiktoken_encoding.decode(ids)
    for separator in "", "\n":
        text = separator.join(tiktoken_encoding.decode([id]) for id in ids)
        assert gpt2_tokenizer.encode(text).tolist() == tiktoken_encoding.encode_ordinary(text)


@pytest.mark.parametrize(("category", "pattern"), [(LETTER, r"\p{L}"), (NUMBER, r"\p{N}"), (SPACE, r"\s")])
def test_character_classes_match_tiktoken(category, pattern):
    """Detect a change of tiktoken's Unicode version. `expected` then contains the new ranges for unicode.toml."""
    characters = "".join(chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000)
    byte_ranks = {bytes([byte]): byte for byte in range(256)}
    class_filter = tiktoken.Encoding("filter", pat_str=pattern, mergeable_ranks=byte_ranks, special_tokens={})
    expected = [ord(character) for character in class_filter.decode(class_filter.encode_ordinary(characters))]
    assert (load_character_classes() == category).nonzero()[0].tolist() == expected


def assert_matches_transformers(tokenizer, directory):
    GPT2Config().save_pretrained(directory)  # AutoTokenizer selects its class partly by model_type
    hf_tokenizer = AutoTokenizer.from_pretrained(directory)
    ids = tokenizer.encode(TEXT, allow_special=True).tolist()
    assert hf_tokenizer(TEXT).input_ids == ids
    assert hf_tokenizer(TEXT, split_special_tokens=True).input_ids == tokenizer.encode(TEXT).tolist()
    assert (hf_tokenizer.decode(ids), len(hf_tokenizer), hf_tokenizer.eos_token_id) == (
        TEXT,
        tokenizer.vocab_size,
        tokenizer.eot_id,
    )
    return hf_tokenizer


@pytest.mark.parametrize("tokenizer_type", ["characters", "bpe", pytest.param("gpt2", marks=pytest.mark.weights)])
def test_tokenizer_round_trips_through_transformers(tokenizer_type, tmp_path, locate_real_model):
    ops = minigpt.get_backend("numpy")
    factories = {
        "characters": lambda: CharTokenizer.from_text(TEXT),
        "bpe": lambda: train_bpe(TEXT, 290, ops),
        "gpt2": lambda: load_tokenizer(locate_real_model("gpt2"), ops),
    }
    tokenizer = factories[tokenizer_type]()
    tokenizer.save(tmp_path / "minigpt")
    hf_tokenizer = assert_matches_transformers(tokenizer, tmp_path / "minigpt")

    hf_tokenizer.add_special_tokens({"pad_token": "[PAD]", "extra_special_tokens": ["wait"]})
    hf_tokenizer.add_tokens(["new word"])
    hf_tokenizer.save_pretrained(tmp_path / "transformers")
    extended = load_tokenizer(tmp_path / "transformers", ops)
    assert_matches_transformers(extended, tmp_path / "transformers")
    extended.save(tmp_path / "resaved")
    assert assert_matches_transformers(extended, tmp_path / "resaved").pad_token_id == hf_tokenizer.pad_token_id


def test_vocab_and_merges_files_match_transformers(tmp_path):
    ops = minigpt.get_backend("numpy")
    train_bpe(TEXT, 290, ops).save(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"pad_token": "[PAD]"}), encoding="utf-8")
    assert_matches_transformers(load_tokenizer(tmp_path, ops), tmp_path)


FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")
CONTENTS = ["ab", "bc", "abc", "[X]", "X", " x", "x ", "é", "Ġx", "猫é", "<|end", "text"]
CONTEXTS = [*" \n\x1c\xa0_7²-\u0301\u200d陈", "  ", " the", EOT]
ADDED_TOKENS = st.dictionaries(
    st.sampled_from(CONTENTS), st.fixed_dictionaries(dict.fromkeys(FLAGS, st.booleans())), min_size=1
)
TEXTS = st.lists(st.lists(st.sampled_from(CONTENTS + CONTEXTS), max_size=25).map("".join), min_size=5, max_size=10)


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    train_bpe(TEXT, 290, minigpt.Backend()).save(directory)
    GPT2Config().save_pretrained(directory)
    return directory


def assert_same_ids_and_text(tokenizer, hf_tokenizer, texts):
    for text in texts:
        for allow_special in True, False:
            ids = tokenizer.encode(text, allow_special=allow_special).tolist()
            assert ids == hf_tokenizer(text, split_special_tokens=not allow_special).input_ids
            assert tokenizer.decode(ids) == hf_tokenizer.decode(ids)


@settings(max_examples=10 * settings().max_examples)
@given(ADDED_TOKENS, TEXTS)
def test_added_token_flags_match_tokenizers(base_directory, tmp_path_factory, added, texts):
    directory = tmp_path_factory.mktemp("added")
    hf_tokenizer = tokenizers.Tokenizer.from_file(str(base_directory / "tokenizer.json"))
    hf_tokenizer.add_tokens([tokenizers.AddedToken(content, **flags) for content, flags in added.items()])
    hf_tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer = load_tokenizer(directory, minigpt.Backend())
    for text in texts:
        for allow_special in True, False:
            hf_tokenizer.encode_special_tokens = not allow_special
            ids = tokenizer.encode(text, allow_special=allow_special).tolist()
            assert ids == hf_tokenizer.encode(text).ids
            assert tokenizer.decode(ids) == hf_tokenizer.decode(ids, skip_special_tokens=False)


@given(ADDED_TOKENS, TEXTS)
def test_added_token_flags_match_transformers_after_saving(base_directory, tmp_path_factory, added, texts):
    directory = tmp_path_factory.mktemp("added")
    hf_tokenizer = AutoTokenizer.from_pretrained(base_directory)
    hf_tokenizer.add_tokens([AddedToken(content, **flags) for content, flags in added.items()])
    hf_tokenizer.save_pretrained(directory / "transformers")
    tokenizer = load_tokenizer(directory / "transformers", minigpt.Backend())
    assert_same_ids_and_text(tokenizer, hf_tokenizer, texts)
    tokenizer.save(directory / "minigpt")
    assert_same_ids_and_text(tokenizer, AutoTokenizer.from_pretrained(directory / "minigpt"), texts)
    assert load_tokenizer(directory / "minigpt", minigpt.Backend()).added == tokenizer.added


MASK = {"content": "[X]", "lstrip": True, "rstrip": False, "single_word": False, "normalized": True}
EOT_WITH_RSTRIP = {"content": EOT, "special": True, "rstrip": True}


@pytest.mark.parametrize(
    "files",
    [
        {"added_tokens.json": {"ab": 290, "bc": 291}, "special_tokens_map.json": {"pad_token": "bc"}},
        {"special_tokens_map.json": {"mask_token": MASK}},
        {"special_tokens_map.json": {"mask_token": MASK}, "added_tokens.json": {"[X]": 290}},
        {"tokenizer_config.json": {"mask_token": {"__type": "AddedToken", **MASK}}},
        {"tokenizer_config.json": {"added_tokens_decoder": {289: EOT_WITH_RSTRIP, 290: {"content": "ab"}}}},
    ],
)
@pytest.mark.parametrize("keep_tokenizer_json", [False, True])
def test_added_tokens_in_metadata_files_match_transformers(base_directory, tmp_path, files, keep_tokenizer_json):
    shutil.copytree(base_directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer_config.json").unlink()
    if not keep_tokenizer_json:
        (tmp_path / "tokenizer.json").unlink()
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content), encoding="utf-8")
    tokenizer = load_tokenizer(tmp_path, minigpt.Backend())
    assert_same_ids_and_text(tokenizer, AutoTokenizer.from_pretrained(tmp_path), [f"abc ab  [X] {EOT}  x"])


def test_token_added_without_embedding_resize_loads_and_saves(base_directory, tmp_path):
    hf_tokenizer = AutoTokenizer.from_pretrained(base_directory)
    config = GPT2Config(vocab_size=len(hf_tokenizer), n_positions=16, n_embd=8, n_layer=1, n_head=2)
    hf_model = GPT2LMHeadModel(config).eval()
    hf_model.save_pretrained(tmp_path / "transformers")
    hf_tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    hf_tokenizer.save_pretrained(tmp_path / "transformers")

    model = minigpt.load(tmp_path / "transformers", "numpy")
    expected = hf_model(**hf_tokenizer("wait , what", return_tensors="pt")).logits[0].detach().numpy()
    np.testing.assert_allclose(model.logits("wait , what"), expected, atol=1e-6)
    model.save(tmp_path / "minigpt")
    assert AutoTokenizer.from_pretrained(tmp_path / "minigpt")("a[PAD]").input_ids == hf_tokenizer("a[PAD]").input_ids

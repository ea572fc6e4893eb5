"""Added tokens. tests/comparison checks the same rules against `tokenizers` and transformers."""

import sys

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from minigpt import Backend
from minigpt.tokenizer import AddedToken, BPETokenizer, CharTokenizer, load_tokenizer, train_bpe
from minigpt.tokenizer.added_tokens import WHITESPACE

BYTES = train_bpe("", 257, Backend())


def create_tokenizer(*added):
    return BPETokenizer(BYTES.vocab, BYTES.merges, BYTES.ops, added)


@pytest.mark.parametrize(
    ("added", "text", "expected"),
    [
        ([AddedToken("ab", 300), AddedToken("bc", 301)], "abc", [300, *b"c"]),
        ([AddedToken("ab", 300, normalized=True), AddedToken("bc", 301)], "abc", [*b"a", 301]),
        ([AddedToken("X", 300, lstrip=True)], "a\x1c \nX b", [*b"a\x1c", 300, *b" b"]),
        ([AddedToken("X", 300, rstrip=True)], "a X \xa0b", [*b"a ", 300, *b"b"]),
        ([AddedToken("X", 300, single_word=True)], "X aX X_ -X", [300, *b" aX X_ -", 300]),
    ],
    ids=["leftmost", "normalized", "lstrip", "rstrip", "single_word"],
)
def test_flags_apply_after_save_and_load(tmp_path, added, text, expected):
    create_tokenizer(*added).save(tmp_path)
    assert load_tokenizer(tmp_path, Backend()).encode(text, allow_special=True).tolist() == expected


def test_added_token_in_vocabulary_keeps_its_bytes():
    tokenizer = create_tokenizer(AddedToken("é", 0xE9, special=False))
    assert tokenizer.encode("é陈").tolist() == [0xE9, 0xE9, 0x99, 0x88]
    assert tokenizer.decode(tokenizer.encode("陈")) == "陈"


@pytest.mark.parametrize(("text", "expected"), [("café", "café"), ("Ġx", " x"), ("é 猫", "é 猫")])
def test_new_added_token_decodes_to_expected_text(text, expected):
    assert create_tokenizer(AddedToken(text, 300)).decode([300]) == expected


def test_whitespace_equals_unicode_property():
    assert "".join(regex.findall(r"\p{White_Space}", "".join(map(chr, range(sys.maxunicode + 1))))) == WHITESPACE


@settings(max_examples=15 * settings().max_examples)
@given(
    st.lists(st.tuples(*[st.booleans()] * 5), min_size=3, max_size=3),
    st.lists(st.sampled_from(["[X]", "ab", "b ", " ", "\n", "a", "-"]), max_size=20).map("".join),
    st.booleans(),
)
def test_recut_preserves_the_ids_with_any_flags(flags, text, allow_special):
    added = [AddedToken(content, 300 + index, *flags[index]) for index, content in enumerate(["[X]", "ab", "b "])]
    for tokenizer in create_tokenizer(*added), CharTokenizer(CharTokenizer.from_text("[X]ab \n-").vocab, added):
        ids = [id for chunk in tokenizer.recut(text) for id in tokenizer.encode(chunk, allow_special=allow_special)]
        assert ids == tokenizer.encode(text, allow_special=allow_special).tolist()

"""Encoding, decoding, chunking and training, through the tokenizer classes."""

import codecs
import copy
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minigpt import MiniGPTError
from minigpt.tokenizer import AddedToken, BPETokenizer, CharTokenizer, load_tokenizer, train_bpe

EOT = "<|endoftext|>"
FRAGMENTS = [*" '\n\x1c\xa0.s1猫😀\ud835\udc9c", "'ll", "the", " cat", "  ", EOT, "[a b]"]


@given(st.text())
def test_any_text_round_trips(bpe, text):
    ids = bpe.encode(text)
    assert (ids.dtype, ids.ndim) == (np.int32, 1)
    assert bpe.decode(ids) == text


@pytest.mark.parametrize("container", [list, tuple, np.array, iter, lambda ids: np.array(ids, np.uint64)])
@pytest.mark.parametrize("repeats", [0, 1, 20])
def test_decode_accepts_any_sequence_type(bpe, corpus, container, repeats):
    assert bpe.decode(container(bpe.encode(corpus * repeats).tolist())) == corpus * repeats


def test_end_of_text_requires_allow_special(bpe):
    text = f"a {EOT}{EOT}b"
    assert bpe.eot_id not in bpe.encode(text)
    special = bpe.encode(text, allow_special=True)
    assert special.dtype == np.int32
    assert special.tolist() == [*b"a ", bpe.eot_id, bpe.eot_id, *b"b"]
    assert bpe.decode(special) == bpe.decode(bpe.encode(text)) == text


def test_lone_surrogates_become_replacement_characters(bpe, ops):
    assert bpe.decode(bpe.encode("a\ud800b")) == "a\ufffdb"
    assert bpe.decode(bpe.encode(f"\udc00{EOT}", allow_special=True)) == f"\ufffd{EOT}"
    assert np.array_equal(train_bpe(["\ud800"], 259, ops).merges, train_bpe(["\ufffd"], 259, ops).merges)
    char_tokenizer = CharTokenizer.from_text("a\ud800")
    assert char_tokenizer.decode(char_tokenizer.encode("\udfffa")) == "\ufffda"


@given(st.lists(st.integers(0, 299), max_size=400))
def test_streamed_bytes_equal_decoded_text(bpe, ids):
    stream = codecs.getincrementaldecoder("utf-8")("replace")
    assert "".join(stream.decode(bpe.token_bytes(id)) for id in ids) + stream.decode(b"", True) == bpe.decode(ids)


def test_incomplete_utf8_decodes_to_replacement_character(bpe):
    assert bpe.decode([0x61, 0xE6, 0x97]) == "a\ufffd"


@pytest.mark.parametrize("container", [list, np.array])
@pytest.mark.parametrize("valid_count", [0, 1000])
@pytest.mark.parametrize("invalid_id", [-1, 300, 2**40])
def test_decode_rejects_out_of_range_id(bpe, container, valid_count, invalid_id):
    with pytest.raises(MiniGPTError, match=rf"token id {invalid_id} is not in the vocabulary \(0 to 299\)"):
        bpe.decode(container([7] * valid_count + [invalid_id]))


@pytest.mark.parametrize("ids", [5, None, [1.5], "text", np.zeros((2, 2), int), np.zeros((999, 2), int)])
def test_decode_rejects_invalid_types(bpe, ids):
    with pytest.raises(MiniGPTError, match="token id"):
        bpe.decode(ids)


def test_encode_rejects_bytes(bpe):
    with pytest.raises(MiniGPTError, match="must be a str, not bytes"):
        bpe.encode(b"text")


@settings(max_examples=15 * settings().max_examples)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join), st.integers(1, 9), st.booleans())
def test_recut_preserves_ids(reference, text, size, allow_special):
    trained = train_bpe(text, 400, reference)  # every word is one token, so a boundary in a word changes the ids
    added = [*trained.added.values(), AddedToken("[a b]", 400, special=False)]
    tokenizer = BPETokenizer(trained.vocab, trained.merges, reference, added)
    chunks = list(tokenizer.recut(text[start : start + size] for start in range(0, len(text), size)))
    assert "".join(chunks) == text
    ids = [id for chunk in chunks for id in tokenizer.encode(chunk, allow_special=allow_special)]
    assert ids == tokenizer.encode(text, allow_special=allow_special).tolist()


@pytest.mark.parametrize("line", ["some words\n", "日本語、猫。", "a=1;b=2;"])
def test_recut_buffers_at_most_one_chunk(bpe, line):
    for tokenizer in bpe, CharTokenizer.from_text(line):
        chunks = itertools.islice(tokenizer.recut(itertools.repeat(line)), 50)
        assert max(map(len, chunks)) <= len(line)


def test_training_is_independent_of_chunk_boundaries(bpe, ops, corpus):
    assert np.array_equal(train_bpe(iter(corpus), 300, ops).merges, bpe.merges)
    assert (bpe.vocab_size, bpe.eot_id) == (300, 299)


def test_training_warns_on_early_termination(ops, caplog):
    tokenizer = train_bpe(["hi hi"], 900, ops)
    assert [tokenizer.token_bytes(id) for id in range(256, tokenizer.vocab_size)] == [b"hi", b" hi", EOT.encode()]
    assert "stopped early, at 259 tokens of 900" in caplog.text


@pytest.mark.parametrize("size", [256, -1, 300.0, 10**9])
def test_training_rejects_invalid_vocab_size(reference, size):
    with pytest.raises(MiniGPTError, match=f"vocab_size must be an integer from 257 .* not {size}"):
        train_bpe("text", size, reference)


def test_deep_copy_encodes_after_original_is_deleted(ops, corpus):
    original = train_bpe(corpus, 280, ops)
    expected, tokenizer_copy = original.encode(corpus), copy.deepcopy(original)
    del original
    assert np.array_equal(tokenizer_copy.encode(corpus), expected)


def test_encode_rejects_byte_missing_from_vocabulary(ops):
    tokenizer = BPETokenizer({"a": 0, "b": 1, "ab": 2}, np.array([[0, 1, 2]], np.int32), ops)
    assert tokenizer.encode("bab").tolist() == [1, 2]
    with pytest.raises(MiniGPTError, match=r"'é' \(U\+00E9\)"):
        tokenizer.encode("abé")


@given(st.text(min_size=1))
def test_characters_round_trip(text):
    tokenizer = CharTokenizer.from_text(iter(text))
    assert (tokenizer.vocab_size, tokenizer.eot_id) == (len(set(text)), None)
    assert tokenizer.encode(text).tolist() == [sorted(set(text)).index(character) for character in text]
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(("character", "name"), [("\n", r"'\\n' \(U\+000A\)"), ("😀", r"'😀' \(U\+1F600\)")])
def test_encode_rejects_unknown_character(character, name):
    with pytest.raises(MiniGPTError, match=name):
        CharTokenizer.from_text("abc").encode(f"ab{character}c")


def test_from_text_rejects_empty_text():
    with pytest.raises(MiniGPTError, match="empty text"):
        CharTokenizer.from_text([""])


@pytest.mark.weights
def test_gpt2_tokenizer_returns_known_ids(gpt2_directory, ops):
    tokenizer = load_tokenizer(gpt2_directory, ops)
    assert (tokenizer.vocab_size, tokenizer.eot_id) == (50257, 50256)
    assert tokenizer.encode("Hello, world!").tolist() == [15496, 11, 995, 0]
    for text in "p   q\n\n\tr \u00a0s\x1c\x1ct  ", "wait , what ! it 's":
        assert tokenizer.decode(tokenizer.encode(text)) == text

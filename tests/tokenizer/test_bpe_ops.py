"""The two BPE operations: the reference against the definition, and the kernels against the reference."""

import copy
import itertools
import random
import string
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from minigpt.ops import bpe as reference
from minigpt_kernels.cpu import bpe as kernels
from minigpt_kernels.cpu.bpe_words import CHUNK_SIZE, find_chunk_bounds

BYTES = np.arange(256, dtype=np.int32)
FRAGMENTS = [*" '\n\t\0\x1c\x85\xa0\u3000.,sdmtrevlaZ7²é中𝒜😀\u0301", "'ll", "'re", "'ve", "  ", "abc" * 5, "x" * 59]
edge_case_texts = st.lists(st.sampled_from(FRAGMENTS), max_size=120).map("".join)
texts = edge_case_texts | st.text()
extended_settings = settings(max_examples=15 * settings().max_examples)  # each example takes under a millisecond


@st.composite
def draw_merges(draw):
    """Generate arbitrary merge rules (a Hypothesis strategy): unordered, duplicated, and many pairs to one token."""
    token = st.sampled_from([*b"ab ", 256, 257, 258, 259, 70_000])
    return np.array(draw(st.lists(st.tuples(token, token, token), max_size=30)), np.int32).reshape(-1, 3)


def apply_merges_naively(tokens, merges):
    rules = {(left, right): (rank, merged) for rank, (left, right, merged) in enumerate(merges.tolist())}
    while candidates := [(rules[pair], i) for i, pair in enumerate(itertools.pairwise(tokens)) if pair in rules]:
        (_, merged), i = min(candidates)
        tokens = [*tokens[:i], merged, *tokens[i + 2 :]]
    return tokens


def generate_words(count, seed=0):
    rng = random.Random(seed)
    return "".join(rng.choice(FRAGMENTS) + "".join(rng.choices("abcdeé", k=rng.randint(1, 9))) for _ in range(count))


@pytest.mark.parametrize(
    "words",
    [
        ["Hello", ",", " world", "!!", " 42", "nd"],
        ["I", "'ll", "go", " '", "s", " it", "'", "S", "!'", "s", "\n", "'t"],
        ["p", "  ", " q", "\n\n", "\t", "r", " ", "\xa0", "s", "\x1c\x1c", "t", "  "],
        ["e", "\u0301", "日本", "²½", " 😀"],
    ],
)
def test_pattern_splits_text_into_expected_words(words):
    assert reference.get_word_pattern().findall("".join(words)) == words


@extended_settings
@given(draw_merges(), st.text("ab", max_size=70))
def test_lowest_rank_merges_first(ops, merges, word):
    for text in word, " " + word, word[:4]:
        assert ops.bpe_encoder(BYTES, merges)(text).tolist() == apply_merges_naively(list(text.encode()), merges)


@extended_settings
@given(texts)
@example(
    "".join(random.Random(0).choices(FRAGMENTS[:-1], k=30_000))
)  # long enough to cover every alignment with a block boundary
def test_kernel_pretokenization_matches_reference(text):
    # With unlimited merges every word is one token, so any difference in pre-tokenization changes the ids.
    merges = kernels.bpe_train([text], 100_000)
    ids = kernels.bpe_encoder(BYTES, merges)(text)
    assert ids.dtype == np.int32
    assert len(ids) == len(reference.get_word_pattern().findall(text))
    assert np.array_equal(ids, reference.bpe_encoder(BYTES, merges)(text))


@extended_settings
@given(st.lists(texts | st.text("ab ", max_size=60), max_size=3), st.integers(0, 40))
def test_training_kernel_equals_the_reference(chunks, n_merges):
    assert np.array_equal(kernels.bpe_train(iter(chunks), n_merges), reference.bpe_train(iter(chunks), n_merges))


def test_training_merges_most_frequent_pair_and_breaks_ties_by_id(ops):
    a, b, c, d = b"abcd"
    assert ops.bpe_train(["cd", "ad", "ab", "dc", "dc"], 9).tolist() == [
        [d, c, 256],
        [a, b, 257],
        [a, d, 258],
        [c, d, 259],
    ]
    assert ops.bpe_train(["aaa"], 9).tolist() == [[a, a, 256], [256, a, 257]]
    assert ops.bpe_train([], 9).shape == (0, 3)


def test_training_kernel_preserves_counts_when_tables_resize():
    chunks = [generate_words(4**size, seed=size) for size in range(8)]
    assert np.array_equal(kernels.bpe_train(chunks, 40), reference.bpe_train(chunks, 40))


def test_concurrent_encoding_of_long_text_matches_reference():
    text = generate_words(60_000) + "é" * (3 * CHUNK_SIZE) + " 中。" * 9
    merges = kernels.bpe_train([text[:50_000]], 600)
    expected, encode = reference.bpe_encoder(BYTES, merges)(text), kernels.bpe_encoder(BYTES, merges)
    assert len(list(find_chunk_bounds(text))) > 2 * kernels.MIN_CHUNKS_PER_THREAD
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(ids, expected) for ids in pool.map(encode, [text] * 8))
    with pytest.raises(UnicodeEncodeError):
        encode(text + "\ud800")


@pytest.mark.parametrize("alphabet", ["z", " ", string.ascii_lowercase])
def test_very_long_word_round_trips(ops, alphabet):
    """Encode one very long word, as a regression test against quadratic time complexity."""
    size = 100_000 if ops.name == "numpy" else 1_000_000
    text = "".join(random.Random(0).choices(alphabet, k=size))
    merges = ops.bpe_train([text], 30)
    token_bytes = [bytes([byte]) for byte in range(256)]
    for left, right, _ in merges:
        token_bytes.append(token_bytes[left] + token_bytes[right])
    ids = ops.bpe_encoder(BYTES, merges)(text)
    assert len(ids) < 0.97 * size
    assert b"".join(token_bytes[id] for id in ids.tolist()) == text.encode()


def test_kernel_rejects_out_of_range_ids_and_copying():
    for invalid_id in -1, 2**21:
        with pytest.raises(ValueError, match="ids and ranks"):
            kernels.bpe_encoder(BYTES, np.array([[1, 2, invalid_id]], np.int32))
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(kernels.bpe_encoder(BYTES, np.empty((0, 3), np.int32)))

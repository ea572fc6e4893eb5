"""Byte-pair encoding: split text into words, encode each word as bytes, and merge adjacent tokens into longer ones.

Training learns the merges, most frequent pair first. Encoding applies them in the same order.
"""

import functools
import heapq
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
NO_TOKEN = -1  # separates words, and marks an index whose token was merged into the previous one


@functools.cache
def get_word_pattern() -> re.Pattern[str]:
    """Compile GPT-2's pre-tokenization pattern, which splits text into words. No token spans two words."""
    # Every Unicode release adds letters. A fixed table keeps the ids the same under any version of Python.
    table = tomllib.loads(Path(__file__).with_name("unicode.toml").read_text(encoding="utf-8"))
    letter, number, space = (
        re.sub(r"(\w+)\s?", lambda code: chr(int(code[1], 16)), table[category])
        for category in ("letter", "number", "space")
    )
    return re.compile(
        "'(?:s|t|re|ve|m|ll|d)"  # a contraction's suffix,
        f"| ?[{letter}]+"  # or letters, with the space before them,
        f"| ?[{number}]+"  # or digits,
        f"| ?[^{letter}{number}{space}]+"  # or punctuation and all other characters,
        f"|[{space}]+(?![^{space}])"  # or whitespace, except its last character if a word follows,
        f"|[{space}]"  # or that last character, if the next word does not include it
    )


def merge_word(tokens: list[int], rules: dict[tuple[int, int], tuple[int, int]]) -> list[int]:
    """Merge the pair in `tokens` with the lowest rank, leftmost first, until no rule applies.

    `rules` maps (left, right) to (rank, merged). The candidates are in a heap and the tokens in a doubly linked list,
    so a word of n bytes takes O(n log n) steps. Rescanning it after every merge would take O(n²).
    """
    tokens = [NO_TOKEN, *tokens, NO_TOKEN]
    previous_index = list(range(-1, len(tokens) - 1))
    next_index = list(range(1, len(tokens) + 1))
    candidates: list[tuple[tuple[int, int], int]] = []

    def get_rule(index: int) -> tuple[int, int] | None:
        return rules.get((tokens[index], tokens[next_index[index]]))

    def push_candidate(index: int) -> None:
        if rule := get_rule(index):
            heapq.heappush(candidates, (rule, index))

    for index in range(1, len(tokens) - 2):
        push_candidate(index)
    while candidates:
        rule, index = heapq.heappop(candidates)
        if get_rule(index) == rule:  # otherwise the candidate is stale: one of its tokens has been merged
            right = next_index[index]
            tokens[index], tokens[right] = rule[1], NO_TOKEN
            next_index[index] = next_index[right]
            previous_index[next_index[right]] = index
            push_candidate(previous_index[index])
            push_candidate(index)
    return [token for token in tokens if token != NO_TOKEN]


def bpe_encoder(byte_ids: Ids, merges: Ids) -> Callable[[str], Ids]:
    """Build an encoder from text to ids.  byte_ids (256,): each byte's id; merges (M, 3): left, right, merged id."""
    byte_to_id = byte_ids.tolist()
    rules = {(left, right): (rank, merged) for rank, (left, right, merged) in enumerate(merges.tolist())}

    @functools.lru_cache(maxsize=1 << 16)  # a few thousand distinct words make up most of a text
    def encode_word(word: str) -> list[int]:
        return merge_word([byte_to_id[byte] for byte in word.encode("utf-8")], rules)

    def encode_text(text: str) -> Ids:
        return np.array([token for word in get_word_pattern().findall(text) for token in encode_word(word)], np.int32)

    return encode_text


def bpe_train(chunks: Iterable[str], n_merges: int) -> Ids:
    """Learn merges from `chunks`: repeatedly replace the most frequent adjacent pair with a new token.  -> (M, 3)

    Byte b has id b, and the new ids increment from 256. M < n_merges if every word has become a single token.
    """
    counts = Counter(word for chunk in chunks for word in get_word_pattern().findall(chunk))
    words = [[*word.encode("utf-8"), NO_TOKEN] for word in counts]
    # Each distinct word is stored once, and its tokens are weighted by its frequency.
    tokens = np.array([token for word in words for token in word], np.int64)
    weights = np.array([count for word, count in zip(words, counts.values(), strict=True) for _ in word], np.int64)

    merges = []
    for merged in range(256, 256 + n_merges):
        pair = find_most_frequent_pair(tokens, weights)
        if pair is None:
            break
        indices = find_pair(tokens, *pair)
        tokens[indices] = merged
        tokens, weights = np.delete(tokens, indices + 1), np.delete(weights, indices + 1)
        merges.append((*pair, merged))
    return np.array(merges, np.int32).reshape(-1, 3)


def find_most_frequent_pair(tokens: NDArray[np.int64], weights: NDArray[np.int64]) -> tuple[int, int] | None:
    """Return the adjacent pair in `tokens` with the largest sum of `weights`. Break ties by lowest (left, right)."""
    left, right = tokens[:-1], tokens[1:]
    in_word = (left != NO_TOKEN) & (right != NO_TOKEN)
    if not in_word.any():
        return None
    packed_pairs = left[in_word] * 2**32 + right[in_word]
    pairs, pair_indices = np.unique(packed_pairs, return_inverse=True)
    return divmod(int(pairs[np.bincount(pair_indices, weights[:-1][in_word]).argmax()]), 2**32)


def find_pair(tokens: NDArray[np.int64], left: int, right: int) -> NDArray[np.int64]:
    """Return the start index of each non-overlapping (`left`, `right`) in `tokens`: "aaa" contains "aa" once."""
    indices: list[int] = []
    for index in np.flatnonzero((tokens[:-1] == left) & (tokens[1:] == right)).tolist():
        if not indices or index > indices[-1] + 1:
            indices.append(index)
    return np.array(indices, np.int64)

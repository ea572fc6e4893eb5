"""Splits a corpus into a training set and a validation set, which consists of the end of every file."""

from collections.abc import Iterable

import numpy as np

from minigpt.ops.arrays import Array
from minigpt.training.corpus import TokenDataset

MAX_BLOCK_COUNT = 64  # smaller files are grouped, so that few short documents are split


class TokenSubset:
    """The ranges [start, end) of `tokens`, indexed as one concatenated sequence."""

    def __init__(self, tokens: TokenDataset, starts: Array, ends: Array) -> None:
        self._tokens = tokens
        self._cumulative_lengths = np.cumsum(ends - starts)
        self._offsets = ends - self._cumulative_lengths

    def __len__(self) -> int:
        return int(self._cumulative_lengths[-1])

    def read_windows(self, starts: Iterable[int] | Array, length: int) -> Array:
        """Return the window of `length` ids at each offset in `starts`.  -> (B, length)"""
        indices = np.asarray(starts, np.int64)[:, None] + np.arange(length)
        indices += self._offsets[np.searchsorted(self._cumulative_lengths, indices, side="right")]
        return self._tokens.read_ids(indices)


def split_tokens(tokens: TokenDataset, holdout: float, corpus_version: int) -> tuple[TokenSubset, TokenSubset]:
    """Split `tokens` into a training set and a validation set: the last `holdout` fraction of each block.

    A block is one file, or consecutive small files. With `corpus_version` 1 the whole corpus is one block.
    """
    boundaries = [0]
    for file_end in tokens.file_ends if corpus_version > 1 else ():
        if file_end < len(tokens) and file_end - boundaries[-1] >= len(tokens) / MAX_BLOCK_COUNT:
            boundaries.append(file_end)
    starts, ends = np.array(boundaries, np.int64), np.array([*boundaries[1:], len(tokens)], np.int64)
    split_indices = starts + ((ends - starts) * (1 - holdout)).astype(np.int64)
    return TokenSubset(tokens, starts, split_indices), TokenSubset(tokens, split_indices, ends)

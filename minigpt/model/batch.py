"""The input of one forward pass: one representation for training, scoring and generation.

The tokens of all sequences are concatenated, with no padding. Every layer but attention treats each token
independently, so only attention needs the sequence boundaries.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from minigpt.model.kv_cache import KVCache
from minigpt.ops.arrays import Array
from minigpt.ops.backend import Backend


class Batch(NamedTuple):
    """N tokens of B sequences. The arrays are int32, in the backend's memory."""

    ids: Array  # (N,)
    positions: Array  # (N,): each token's position in its sequence
    sequence_offsets: Array  # (B + 1,): sequence b has the tokens from offset b to offset b + 1
    max_length: int  # no sequence has more tokens in this batch
    logit_indices: Array | None = None  # (S,): the tokens whose hidden states are returned; None for all
    cache: KVCache | None = None  # in generation: the keys and values of the sequences' earlier tokens
    slots: Array | None = None  # (N,): with a cache, the slot of each token's sequence


def create_batch(ops: Backend, sequences: Sequence[Array] | Array, logit_indices: Array | None = None) -> Batch:
    """Concatenate `sequences` of token ids into a Batch. Each sequence starts at position 0."""
    lengths = [len(ids) for ids in sequences]
    offsets = np.array([0, *accumulate(lengths)], np.int32)
    positions = np.arange(offsets[-1], dtype=np.int32) - offsets[:-1].repeat(lengths)
    return Batch(
        ids=ops.from_numpy(np.concatenate(sequences, dtype=np.int32)),
        positions=ops.from_numpy(positions),
        sequence_offsets=ops.from_numpy(offsets),
        max_length=max(lengths),
        logit_indices=None if logit_indices is None else ops.from_numpy(logit_indices.astype(np.int32)),
    )


def compute_spans(lengths: Sequence[int]) -> list[slice]:
    """Return the slice of each item in a concatenation of items with the given `lengths`."""
    return [slice(start, end) for start, end in pairwise(accumulate(lengths, initial=0))]


def split_range(count: int, max_size: int) -> Iterator[slice]:
    """Split range(`count`) into the minimum number (at least 1) of balanced slices of at most `max_size` items."""
    slice_count = -(-count // max(max_size, 1))
    return (slice(count * i // slice_count, count * (i + 1) // slice_count) for i in range(slice_count))


def partition_passes(lengths: Sequence[int], max_tokens: int) -> Iterator[slice]:
    """Group consecutive `lengths` into forward passes of at most `max_tokens`. A longer sequence is a separate pass."""
    start, token_count = 0, 0
    for index, length in enumerate(lengths):
        if token_count and token_count + length > max_tokens:
            yield slice(start, index)
            start, token_count = index, 0
        token_count += length
    if token_count:
        yield slice(start, len(lengths))

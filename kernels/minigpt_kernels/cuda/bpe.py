"""Launch bpe.cu for long texts. Short texts, and training, which is sequential, use the CPU kernels."""

import functools
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minigpt_kernels.cuda.device import Array, copy_to_device, copy_to_host, empty, select_non_negative_values, zeros
from minigpt_kernels.cuda.launch import BLOCK_SIZE, Kernel, ceil_div

Ids = NDArray[np.int32]

MIN_GPU_CHARACTERS = 1 << 21  # the CPU needs about 10 ms for this many, far longer than the transfers take
CHUNKS_PER_LAUNCH = 256  # of 65,536 characters each: bounds the GPU memory
MAX_WORD_BYTES = 128

_merge_words = Kernel("bpe.cu", "merge_words")


class Encoder:
    def __init__(self, byte_ids: Ids, merges: Ids) -> None:
        from minigpt_kernels.cpu import bpe  # Numba is slow to import, and a model without a tokenizer does not need it

        self.byte_ids, self.merges = byte_ids, merges
        self.encode_text_on_cpu = bpe.bpe_encoder(byte_ids, merges)

    @functools.cached_property
    def device_tables(self) -> dict[str, Any]:
        """The lookup tables of `merge_words` in device memory, by parameter name."""
        from minigpt_kernels.cpu.bpe_words import load_character_classes

        left, right, merged_ids = self.merges.T.astype(np.uint64)
        # Reversed, so that a duplicate merge gets its last rank.
        pairs, reversed_ranks = np.unique((left << 32 | right)[::-1], return_index=True)
        ranks = len(merged_ids) - 1 - reversed_ranks
        device_tables: dict[str, Array] = {
            "byte_ids": self.byte_ids.astype(np.int32),
            "ranks": ranks.astype(np.int32),
            "merged_ids": merged_ids.astype(np.int32),
            "character_classes": load_character_classes(),
            "pairs": pairs,
        }
        return {name: copy_to_device(table) for name, table in device_tables.items()} | {"pair_count": len(pairs)}

    def encode(self, text: str) -> Ids:
        if len(text) < MIN_GPU_CHARACTERS:
            return self.encode_text_on_cpu(text)
        from minigpt_kernels.cpu.bpe_words import find_chunk_bounds

        starts = [chunk.start for chunk in find_chunk_bounds(text)][::CHUNKS_PER_LAUNCH]
        spans = pairwise([*starts, len(text)])
        return np.concatenate([self.encode_text_on_gpu(text[start:end]) for start, end in spans])

    def encode_text_on_gpu(self, text: str) -> Ids:
        """Encode `text` in one launch. Fall back to the CPU if a word exceeds MAX_WORD_BYTES."""
        utf8 = copy_to_device(np.frombuffer(text.encode("utf-8"), np.uint8))
        ids, has_long_word = empty(utf8.size, np.int32), zeros(1, np.int32)
        _merge_words(
            ceil_div(utf8.size, BLOCK_SIZE),
            BLOCK_SIZE,
            ids=ids,
            has_long_word=has_long_word,
            bytes=utf8,
            size=utf8.size,
            max_word_bytes=MAX_WORD_BYTES,
            **self.device_tables,
        )
        if copy_to_host(has_long_word)[0]:
            return self.encode_text_on_cpu(text)
        return copy_to_host(select_non_negative_values(ids))


def bpe_encoder(byte_ids: Ids, merges: Ids) -> Callable[[str], Ids]:
    return Encoder(byte_ids, merges).encode


def bpe_train(chunks: Iterable[str], n_merges: int) -> Ids:
    from minigpt_kernels.cpu import bpe

    return bpe.bpe_train(chunks, n_merges)

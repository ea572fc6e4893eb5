"""Byte-pair encoding. Bound by the latency of hash table lookups.

Merging one word takes about twenty dependent lookups, so the kernel avoids it. About 90% of English words are a single
token, which one lookup in the token table finds. The ids of other words are stored in a two-way set-associative word
cache, one cache line per word. Long texts are split into chunks and encoded in parallel.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minigpt.ops.bpe import Ids
from minigpt_kernels.cpu import threads
from minigpt_kernels.cpu.bpe_intrinsics import HASH_MULTIPLIER, copy_48_bytes, get_pointer, load_8_bytes
from minigpt_kernels.cpu.bpe_merging import BUCKET_SIZE, EMPTY_SLOT, NO_RANK, insert_merge_rule, merge_word
from minigpt_kernels.cpu.bpe_training import bpe_train
from minigpt_kernels.cpu.bpe_words import (
    CHUNK_SIZE,
    PADDING,
    PADDING_BYTES,
    find_chunk_bounds,
    find_words,
    load_character_classes,
)
from minigpt_kernels.cpu.jit import jit_function, jit_inline
from minigpt_kernels.cpu.pointers import as_int_pointer, to_byte_pointer, to_int_pointer, to_long_pointer

__all__ = ["bpe_encoder", "bpe_train"]

Int64Array = NDArray[np.int64]

# A word's key is two int64: up to 15 bytes and the length. A key of up to 12 bytes also holds one token id.
KEY_BYTES, TOKEN_BYTES, ID_MASK = 15, 12, 0xFFFFFF00
# A line of the word cache holds a key, up to 11 ids, and their count.
CACHE_LINE_COUNT, IDS_PER_LINE = 1 << 14, 11
# A thread state holds the addresses of the shared tables, then the word cache, then scratch memory.
CACHE_OFFSET, SCRATCH_OFFSET = 128, 128 + 64 * CACHE_LINE_COUNT
SCRATCH_PER_BYTE = 64  # 4 bytes each for a word's start, first-probe id and output ids, and 48 for merging
HUGE_PAGE_BYTES = 2 << 20
MIN_CHUNKS_PER_THREAD = 4  # amortises the start of a thread
MAX_THREADS = 4  # UTF-8 encoding holds the GIL, and cannot supply more threads


@jit_inline
def compute_word_key(word: Any, size: int) -> tuple[int, int, int]:
    """Return the 128-bit key (head, tail) of the first `size` bytes at `word`, and its hash."""
    head = load_8_bytes(word) << (64 - 8 * min(size, 8))
    tail = load_8_bytes(word + 8) << 8 << (56 - 8 * min(max(size - 8, 0), 7)) | min(size, KEY_BYTES + 1)
    return head, tail, ((head >> 32) + head + (tail >> 24) + tail) * HASH_MULTIPLIER >> 40


@jit_inline
def find_token_slot(tokens: Any, mask: int, head: int, tail: int, word_hash: int) -> int:
    """Return the slot of the key (`head`, `tail`) in `tokens`, or the empty slot that ends its linear probe."""
    slot = word_hash & mask
    while (tokens[slot] ^ head) | (tokens[slot + 1] & ~ID_MASK ^ tail) and tokens[slot + 1]:
        slot = (slot + 2) & mask
    return slot


@jit_inline
def find_cache_line(primary: int, head: int, tail: int) -> int:
    """Return the address of the word cache line that stores the key (`head`, `tail`), or 0 on a miss."""
    key, secondary = to_long_pointer(primary), to_long_pointer(primary ^ 64)
    in_primary = (key[0] ^ head) | (key[1] ^ tail) == 0
    in_secondary = (secondary[0] ^ head) | (secondary[1] ^ tail) == 0
    return primary if in_primary else (primary ^ 64) if in_secondary else 0


@jit_inline
def insert_cache_line(primary: int, head: int, tail: int, ids: Any, count: int) -> None:
    """Store a word's `ids` in the cache line `primary`, evicting the previous entry to the secondary line."""
    key, secondary = to_long_pointer(primary), to_long_pointer(primary ^ 64)
    if key[1]:
        for i in range(8):
            secondary[i] = key[i]
    copy_48_bytes(key + 2, ids)
    key[0], key[1], to_int_pointer(primary + 16)[IDS_PER_LINE] = head, tail, count


@jit_function
def fill_tables(
    byte_ids: Ids, merges: Ids, rules: Int64Array, tokens: Int64Array, token_bytes: Any, scratch: Int64Array
) -> None:
    """Insert `merges` into `rules`, and single-token words into `tokens`. A `token_bytes` row: 31 bytes, length."""
    for rank in range(merges.shape[1]):
        insert_merge_rule(get_pointer(rules), len(rules) - BUCKET_SIZE, merges[0, rank], merges[1, rank], rank)
    vocabulary = get_pointer(byte_ids), get_pointer(merges[2]), get_pointer(rules), len(rules) - BUCKET_SIZE
    ids = as_int_pointer(get_pointer(scratch))
    for rank in range(-256, merges.shape[1]):  # frequent tokens are inserted first, so one probe finds them
        if rank < 0:
            token = byte_ids[rank + 256]
            token_bytes[token, 0], token_bytes[token, 31] = rank + 256, 1
        else:
            left, right, token = merges[0, rank], merges[1, rank], merges[2, rank]
            left_length = np.int64(token_bytes[left, 31])
            token_bytes[token, 31] = min(left_length + np.int64(token_bytes[right, 31]), TOKEN_BYTES + 1)
            for i in range(TOKEN_BYTES):
                token_bytes[token, i] = token_bytes[left, i]
            for i in range(TOKEN_BYTES):
                token_bytes[token, left_length + i] = token_bytes[right, i]
        word = get_pointer(token_bytes) + 32 * token
        size: Any = np.int64(token_bytes[token, 31])  # as uint8 it would make indices uint64, which unify to float64
        if 0 < size <= TOKEN_BYTES and merge_word(word, size, ids, vocabulary, get_pointer(scratch) + 16) == 1:
            head, tail, word_hash = compute_word_key(word, size)
            slot = find_token_slot(get_pointer(tokens), len(tokens) - 2, head, tail, word_hash)
            tokens[slot], tokens[slot + 1] = head, tail | ids[0] << 8


@jit_inline
def encode_words(
    text: Any, starts: Any, word_count: int, first_probe_ids: Any, ids: Any, tree: Any, thread_state: int
) -> int:
    """Write the token ids of `word_count` words to `ids`, and return the id count."""
    header = to_long_pointer(thread_state)
    vocabulary = to_int_pointer(header[1]), to_int_pointer(header[2]), to_long_pointer(header[3]), header[5]
    tokens, mask = to_long_pointer(header[4]), header[6]
    # Probe one slot per word first. The loop is branch-free, so the processor overlaps dozens of lookups.
    for word in range(word_count):
        start = starts[word]
        head, tail, word_hash = compute_word_key(text + start, starts[word + 1] - start)
        entry = tokens[(word_hash & mask) + 1]
        token = (entry & ID_MASK) >> 8
        first_probe_ids[word] = token | -((tokens[word_hash & mask] ^ head) | (entry & ~ID_MASK ^ tail) != 0)

    count = 0
    for word in range(word_count):
        if first_probe_ids[word] >= 0:
            ids[count] = first_probe_ids[word]
            count += 1
            continue
        start = starts[word]
        size = starts[word + 1] - start
        head, tail, word_hash = compute_word_key(text + start, size)
        entry = tokens[find_token_slot(tokens, mask, head, tail, word_hash) + 1]
        if entry:
            ids[count] = (entry & ID_MASK) >> 8
            count += 1
            continue
        primary = thread_state + CACHE_OFFSET + 64 * (word_hash & (CACHE_LINE_COUNT - 1))
        line = find_cache_line(primary, head, tail)
        if line:
            copy_48_bytes(ids + count, to_int_pointer(line + 16))  # the next word overwrites the excess
            count += to_int_pointer(line + 16)[IDS_PER_LINE]
            continue
        id_count = merge_word(text + start, size, ids + count, vocabulary, tree)
        if size <= KEY_BYTES and id_count <= IDS_PER_LINE:
            insert_cache_line(primary, head, tail, ids + count, id_count)
        count += id_count
    return count


@jit_function
def encode_chunk(padded: bytes, thread_state: int) -> Ids:
    text, capacity = get_pointer(padded), len(padded) & -2
    starts = to_int_pointer(thread_state + SCRATCH_OFFSET)
    tree = to_long_pointer(thread_state + SCRATCH_OFFSET + 12 * capacity)
    first_probe_ids, ids = starts + capacity, starts + 2 * capacity
    word_count = find_words(
        text, len(padded) - PADDING_BYTES, to_byte_pointer(to_long_pointer(thread_state)[0]), starts
    )
    count = encode_words(text, starts, word_count, first_probe_ids, ids, tree, thread_state)
    result = np.empty(count, np.int32)
    for i in range(count):
        result[i] = ids[i]
    return result


def allocate_huge_pages(count: int) -> Int64Array:
    """Allocate `count` int64 aligned to HUGE_PAGE_BYTES. Page faults on small pages would dominate encoding time."""
    memory = np.empty(count + 2 * HUGE_PAGE_BYTES // 8, np.int64)  # NumPy asks Linux for huge pages from 4 MB on
    return memory[-memory.ctypes.data % HUGE_PAGE_BYTES // 8 :][:count]


class ChunkCollector:
    """Concatenates the chunks' ids in order as they complete, so that later chunks reuse their memory."""

    def __init__(self, capacity: int) -> None:
        self.ids, self.lock = np.empty(capacity, np.int32), threading.Lock()
        self.pending: dict[int, Ids] = {}
        self.chunk_count = self.id_count = 0

    def add_chunk(self, index: int, ids: Ids) -> None:
        with self.lock:
            self.pending[index] = ids
            while (chunk := self.pending.pop(self.chunk_count, None)) is not None:
                end = self.id_count + len(chunk)
                if end > len(self.ids):
                    self.ids.resize(2 * end, refcheck=False)
                self.ids[self.id_count : end] = chunk
                self.chunk_count, self.id_count = self.chunk_count + 1, end

    def get_ids(self) -> Ids:
        self.ids.resize(self.id_count, refcheck=False)
        return self.ids


class Encoder:
    """The lookup tables of one vocabulary, and a pool of per-thread states."""

    def __init__(self, byte_ids: Ids, merges: Ids) -> None:
        byte_ids, merges = np.array(byte_ids, np.int32), np.array(merges.T, np.int32, order="C")
        ids = np.append(byte_ids, merges)
        if (byte_ids.shape, len(merges)) != ((256,), 3) or ids.min() < 0 or max(ids.max(), merges.shape[1]) >= NO_RANK:
            raise ValueError(
                f"byte_ids has shape {byte_ids.shape}, merges has shape {merges.T.shape}, and ids span {ids.min()} to "
                f"{ids.max()}: expected (256,) and (M, 3), with ids and ranks from 0 to {NO_RANK - 1}"
            )
        slot_count = 2 << (256 + merges.shape[1]).bit_length()
        tokens, rules = np.split(allocate_huge_pages(3 * slot_count), [2 * slot_count])
        tokens[:], rules[:] = 0, EMPTY_SLOT
        fill_tables(byte_ids, merges, rules, tokens, np.zeros((ids.max() + 1, 32), np.uint8), np.empty(256, np.int64))
        self.tables = load_character_classes(), byte_ids, merges[2], rules, tokens
        self.masks = len(rules) - BUCKET_SIZE, len(tokens) - 2
        self.idle_states: list[tuple[int, Int64Array]] = []  # a call removes a state while using it, for thread safety

    def __getstate__(self) -> None:
        raise TypeError("an encoder holds addresses and cannot be copied: build another with bpe_encoder")

    def create_thread_state(self, capacity: int) -> tuple[int, Int64Array]:
        thread_state = allocate_huge_pages((SCRATCH_OFFSET + SCRATCH_PER_BYTE * capacity) // 8)
        thread_state[: SCRATCH_OFFSET // 8] = 0
        thread_state[:7] = [*(table.ctypes.data for table in self.tables), *self.masks]
        return thread_state.ctypes.data, thread_state

    def encode(self, text: str) -> Ids:
        if len(text) > CHUNK_SIZE:
            return self.encode_text_parallel(text)
        try:
            thread_state = self.idle_states.pop()
        except IndexError:
            thread_state = self.create_thread_state(4 * CHUNK_SIZE + PADDING_BYTES)
        ids = encode_chunk(text.encode() + PADDING, thread_state[0])
        self.idle_states.append(thread_state)
        return ids

    def encode_text_parallel(self, text: str) -> Ids:
        bounds = list(find_chunk_bounds(text))
        collector, pending_chunks = ChunkCollector(len(text)), iter(list(enumerate(bounds)))

        def encode_pending_chunks() -> None:
            for i, chunk_slice in pending_chunks:
                if len(chunk := text[chunk_slice]) <= CHUNK_SIZE:
                    collector.add_chunk(i, self.encode(chunk))
                else:  # a chunk with no word boundary needs a larger thread state
                    padded = chunk.encode() + PADDING
                    thread_state = self.create_thread_state(len(padded))
                    collector.add_chunk(i, encode_chunk(padded, thread_state[0]))

        thread_count = min(threads.get_thread_count(), MAX_THREADS, len(bounds) // MIN_CHUNKS_PER_THREAD)
        with ThreadPoolExecutor(MAX_THREADS) as pool:
            futures = [pool.submit(encode_pending_chunks) for _ in range(thread_count - 1)]
            encode_pending_chunks()
        for future in futures:
            future.result()  # re-raises the worker's exception
        return collector.get_ids()


def bpe_encoder(byte_ids: Ids, merges: Ids) -> Callable[[str], Ids]:
    """Return an encoder from text to ids.  byte_ids (256,); merges (M, 3): left, right and merged id, by rank."""
    return Encoder(byte_ids, merges).encode

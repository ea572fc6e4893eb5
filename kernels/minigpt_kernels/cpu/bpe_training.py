"""BPE training. Bound by the latency of random memory accesses.

The reference recounts every pair for every merge. This kernel reads the text once into a hash table of distinct words,
and maintains a count and a linked list of positions for each pair. A merge visits only the positions that it changes.
"""

import heapq
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minigpt.ops.bpe import Ids
from minigpt_kernels.cpu.bpe_intrinsics import HASH_MULTIPLIER, get_pointer, load_8_bytes
from minigpt_kernels.cpu.bpe_words import PADDING, PADDING_BYTES, find_chunk_bounds, find_words, load_character_classes
from minigpt_kernels.cpu.jit import jit_function, jit_inline

Int64Array = NDArray[np.int64]
NO_INDEX = -1
MAX_WORD_BYTES = 2**31 // 3  # position lists use int32 links, and a byte is inserted up to three times


@jit_inline
def find_slot(text: Any, start: int, size: int, slots: Any, word_bytes: Any, ends: Any) -> int:
    """Return the slot in `slots` that stores the word's 1-based index, or the empty slot ending its linear probe."""
    last_offset = (size - 1) & -8  # the last 8-byte load may extend beyond the word
    excess_bits = 8 * (last_offset + 8 - size)
    word_hash = size
    for offset in range(0, last_offset, 8):
        word_hash = (word_hash ^ (word_hash >> 32) ^ load_8_bytes(text + start + offset)) * HASH_MULTIPLIER
    word_hash ^= load_8_bytes(text + start + last_offset) << excess_bits
    slot: int = ((word_hash ^ (word_hash >> 32)) * HASH_MULTIPLIER >> 32) & (len(slots) - 1)
    while slots[slot]:
        stored_start = ends[slots[slot] - 1]
        if ends[slots[slot]] - stored_start == size:
            tail = load_8_bytes(text + start + last_offset)
            difference = (tail ^ load_8_bytes(word_bytes + stored_start + last_offset)) << excess_bits
            for offset in range(0, last_offset, 8):
                difference |= load_8_bytes(text + start + offset) ^ load_8_bytes(word_bytes + stored_start + offset)
            if not difference:
                break
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@jit_function
def count_words(
    padded: bytes, classes: Any, slots: Ids, word_bytes: Any, ends: Int64Array, counts: Int64Array, word_count: int
) -> int:
    """Add the words of `padded` to the hash table `slots`, and return the new count of distinct words."""
    text, starts = get_pointer(padded), np.empty(len(padded), np.int32)
    for i in range(find_words(text, len(padded) - PADDING_BYTES, get_pointer(classes), get_pointer(starts))):
        start = starts[i]
        size = starts[i + 1] - start
        slot = find_slot(text, start, size, slots, get_pointer(word_bytes), get_pointer(ends))
        if not slots[slot]:
            for offset in range(size):
                word_bytes[ends[word_count] + offset] = text[start + offset]
            word_count += 1
            slots[slot], ends[word_count] = word_count, ends[word_count - 1] + size
        counts[slots[slot]] += 1
    return word_count


@jit_function
def index_words(slots: Ids, word_bytes: Any, ends: Int64Array, word_count: int) -> None:
    for word in range(1, word_count + 1):
        start = ends[word - 1]
        text = get_pointer(word_bytes)
        slots[find_slot(text, start, ends[word] - start, slots, text, get_pointer(ends))] = word


@jit_function
def learn_merges(word_bytes: NDArray[np.uint8], ends: Int64Array, counts: Int64Array, n_merges: int) -> Ids:
    """Learn up to `n_merges` merges. Word w is word_bytes[ends[w - 1] : ends[w]], and occurs counts[w] times."""
    size = ends[-1]
    # Per position: the token, the word, the adjacent positions, and the pair that starts there.
    tokens, word_indices, pair_indices = np.empty(size, np.int32), np.empty(size, np.int32), np.empty(size, np.int32)
    previous_positions, next_positions = np.empty(size, np.int32), np.empty(size, np.int32)
    # Per pair: both ids packed in an int64, the count, and the head of its position list.
    pair_keys = np.empty(3 * size, np.int64)
    pair_counts = np.empty(3 * size, np.int64)
    list_heads = np.empty(3 * size, np.int32)
    link_positions, link_next = np.empty(3 * size, np.int32), np.empty(3 * size, np.int32)
    changed = np.empty(size, np.int32)  # the positions with a new pair, in ascending order
    pair_count = link_count = changed_count = 0
    for word in range(1, len(ends)):
        for position in range(ends[word - 1], ends[word]):
            tokens[position], word_indices[position], pair_indices[position] = word_bytes[position], word, NO_INDEX
            previous_positions[position], next_positions[position] = position - 1, position + 1
            changed[position] = position
        previous_positions[ends[word - 1]] = next_positions[ends[word] - 1] = NO_INDEX
    changed_count = size

    # Every new pair contains the newest token, so an array indexed by its other token replaces a hash table.
    pair_lookup = np.empty(max(256 * 256, 2 * (256 + n_merges)), np.int32)
    pair_lookup[:] = NO_INDEX
    queue = [(1, 0, 0)]  # (-count, pair key, pair index); this sentinel is popped last
    merges = np.empty(3 * n_merges, np.int32)
    for rank in range(n_merges):
        first_new_pair = pair_count
        for i in range(changed_count - 1, -1, -1):  # in reverse, so that each list is in ascending order
            position = changed[i]
            if next_positions[position] == NO_INDEX:
                continue
            left, right = tokens[position], tokens[next_positions[position]]
            index = 256 * left + right if rank == 0 else 2 * min(left, right) + (left > right)
            if pair_lookup[index] < first_new_pair:
                pair_lookup[index] = pair_count
                pair_keys[pair_count] = left << 32 | right
                pair_counts[pair_count] = 0
                list_heads[pair_count] = NO_INDEX
                pair_count += 1
            pair = pair_indices[position] = pair_lookup[index]
            pair_counts[pair] += counts[word_indices[position]]
            link_positions[link_count], link_next[link_count], list_heads[pair] = position, list_heads[pair], link_count
            link_count += 1
        for new_pair in range(first_new_pair, pair_count):
            heapq.heappush(queue, (-pair_counts[new_pair], pair_keys[new_pair], new_pair))

        # Counts only decrease, so stale heap entries are updated lazily, when popped.
        priority, pair_key, best_pair = heapq.heappop(queue)
        while priority < 0 and -priority != pair_counts[best_pair]:
            if pair_counts[best_pair]:
                heapq.heappush(queue, (-pair_counts[best_pair], pair_key, best_pair))
            priority, pair_key, best_pair = heapq.heappop(queue)
        if priority > 0:
            return merges[: 3 * rank]
        merges[3 * rank], merges[3 * rank + 1], merges[3 * rank + 2] = pair_key >> 32, pair_key & 0xFFFFFFFF, 256 + rank

        changed_count, link = 0, list_heads[best_pair]
        while link != NO_INDEX:
            position, link = link_positions[link], link_next[link]
            if pair_indices[position] != best_pair:
                continue
            previous, removed = previous_positions[position], next_positions[position]
            if previous != NO_INDEX and pair_indices[previous] != NO_INDEX:
                changed[changed_count] = previous
                changed_count += 1
            for affected in (previous, position, removed):
                if affected != NO_INDEX and pair_indices[affected] != NO_INDEX:
                    pair_counts[pair_indices[affected]] -= counts[word_indices[position]]
                    pair_indices[affected] = NO_INDEX
            tokens[position], next_positions[position] = 256 + rank, next_positions[removed]
            changed[changed_count] = position
            changed_count += 1
            if next_positions[removed] != NO_INDEX:
                previous_positions[next_positions[removed]] = position
    return merges


def ensure_capacity(array: NDArray[Any], capacity: int) -> NDArray[Any]:
    if capacity <= len(array):
        return array
    resized = np.zeros(2 * capacity, array.dtype)
    resized[: len(array)] = array
    return resized


def bpe_train(chunks: Iterable[str], n_merges: int) -> Ids:
    """Learn up to `n_merges` merges from the texts in `chunks`, as rows of left, right and merged ids.  -> (M, 3)"""
    slots, word_bytes = np.zeros(1, np.int32), np.zeros(1, np.uint8)
    ends, counts, word_count = np.zeros(1, np.int64), np.zeros(1, np.int64), 0
    for padded in (text[bounds].encode() + PADDING for text in chunks for bounds in find_chunk_bounds(text)):
        max_word_count = word_count + len(padded)
        if ends[word_count] + len(padded) > MAX_WORD_BYTES:
            raise MemoryError(f"the distinct words of the training text exceed the limit of {MAX_WORD_BYTES:,} bytes")
        word_bytes = ensure_capacity(word_bytes, ends[word_count] + len(padded))
        ends, counts = ensure_capacity(ends, max_word_count), ensure_capacity(counts, max_word_count)
        if len(slots) < max(max_word_count, 2 * word_count):
            slots = np.zeros(1 << (2 * max_word_count).bit_length(), np.int32)
            index_words(slots, word_bytes, ends, word_count)
        word_count = count_words(padded, load_character_classes(), slots, word_bytes, ends, counts, word_count)
    return learn_merges(word_bytes, ends[: word_count + 1], counts, min(n_merges, int(ends[word_count]))).reshape(-1, 3)

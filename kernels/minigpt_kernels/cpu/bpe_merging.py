"""BPE merging of one word. Bound by the latency of dependent hash table lookups.

A branch misprediction would add to the latency of each lookup, so the code is nearly branch-free. A lookup reads the
eight rules of one cache line and takes their minimum. The next merge is the root of a tournament tree, which has the
same depth for all short words and bounds a word of n bytes to O(n log n) steps.
"""

from typing import Any

from minigpt_kernels.cpu.bpe_intrinsics import HASH_MULTIPLIER
from minigpt_kernels.cpu.jit import jit_inline

FIELD_BITS = 21  # a rule is one int64: left id, right id and rank, in this many bits each
NO_RANK = BOUNDARY_TOKEN = (1 << FIELD_BITS) - 1  # the rank of a pair with no rule; the sentinel around a word
EMPTY_SLOT = 2**63 - 1
BUCKET_SIZE = 8


@jit_inline
def insert_merge_rule(rules: Any, mask: int, left: int, right: int, rank: int) -> None:
    """Insert (`left`, `right`) -> `rank` into `rules` by linear probing. `mask` aligns a hash to a bucket."""
    pair = left << FIELD_BITS | right
    slot = (pair * HASH_MULTIPLIER >> 36) & mask
    while rules[slot] != EMPTY_SLOT and rules[slot] >> FIELD_BITS != pair:
        slot = (slot + 1) & (mask | (BUCKET_SIZE - 1))
    rules[slot] = pair << FIELD_BITS | rank


@jit_inline
def find_rank(rules: Any, mask: int, left: int, right: int) -> int:
    """Return the merge rank of the pair (`left`, `right`), or NO_RANK if it has no rule."""
    pair = left << FIELD_BITS | right
    bucket = (pair * HASH_MULTIPLIER >> 36) & mask
    while True:
        rank = NO_RANK
        for slot in range(BUCKET_SIZE):  # the XOR yields the rank for a matching pair, and a larger value otherwise
            rank = min(rank, rules[bucket + slot] ^ (pair << FIELD_BITS))
        if rules[bucket + BUCKET_SIZE - 1] == EMPTY_SLOT or rank != NO_RANK:
            return rank
        bucket = (bucket + BUCKET_SIZE) & mask


@jit_inline
def set_leaf(tree: Any, leaf_count: int, position: int, rank: int) -> None:
    """Set the leaf of `tree` at `position` to `rank`, and each ancestor to its children's minimum (rank, position)."""
    node, best = leaf_count + position, rank << 32 | position
    tree[node] = best
    while leaf_count > 1:
        best = min(best, tree[node ^ 1])
        node, leaf_count = node >> 1, leaf_count >> 1
        tree[node] = best


@jit_inline
def merge_word(word: Any, size: int, ids: Any, vocabulary: Any, tree: Any) -> int:
    """Write the token ids of the `size` bytes at `word` to `ids`; return their count. `tree`: 6 · size + 64 int64."""
    byte_ids, merged_ids, rules, mask = vocabulary
    leaf_count = 16
    while leaf_count <= size:
        leaf_count *= 2
    # Bytes occupy positions 1 to size. A token is stored at its first byte, and its width at both of its ends.
    tokens, widths = tree + 2 * leaf_count, tree + 2 * leaf_count + size + 2
    for position in range(leaf_count):
        tree[leaf_count + position] = NO_RANK << 32
    tokens[0], widths[0], tokens[size + 1] = BOUNDARY_TOKEN, 1, BOUNDARY_TOKEN
    previous = BOUNDARY_TOKEN
    for position in range(size):
        token = byte_ids[word[position]]
        tokens[position + 1], widths[position + 1] = token, 1
        tree[leaf_count + position] = find_rank(rules, mask, previous, token) << 32 | position
        previous = token
    for node in range(leaf_count - 1, 0, -1):
        tree[node] = min(tree[2 * node], tree[2 * node + 1])

    count = size
    while tree[1] >> 32 != NO_RANK:
        position, merged = tree[1] & 0xFFFFFFFF, merged_ids[tree[1] >> 32]
        left, right = position - widths[position - 1], position + widths[position]
        end = right + widths[right]
        tokens[position] = merged
        widths[position] = widths[end - 1] = end - position
        set_leaf(tree, leaf_count, right, NO_RANK)
        set_leaf(tree, leaf_count, position, find_rank(rules, mask, merged, tokens[end]))
        set_leaf(tree, leaf_count, left, find_rank(rules, mask, tokens[left], merged))
        count -= 1

    position = 1
    for i in range(count):
        ids[i] = tokens[position]
        position += widths[position]
    return count

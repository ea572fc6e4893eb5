// Merging one word is a chain of dependent look-ups, so it is latency-bound. The GPU hides that latency by merging
// all words of a text in parallel. There is one thread per byte, and the thread at a word's first byte merges it.
#include "common.cuh"

enum CharacterClass { OTHER, LETTER, NUMBER, SPACE };
constexpr int NO_TOKEN = -1, NO_MERGE = 0x7FFFFFFF;

// Valid UTF-8. Whether GPT-2's pre-tokenizer starts a word at a byte depends only on the adjacent characters.
struct Text {
    const u8* bytes;
    i64 size;
    const u8* character_classes;  // by code point

    __device__ int get_byte(i64 index) const { return 0 <= index && index < size ? bytes[index] : 0; }
    __device__ bool is_continuation_byte(i64 index) const { return (get_byte(index) & 0xC0) == 0x80; }

    __device__ i64 find_next_character(i64 index) const {
        do index++;
        while (is_continuation_byte(index));
        return index;
    }

    // Return the class of the character that contains this byte, or SPACE past the end of the text.
    __device__ int get_class(i64 index) const {
        if (index >= size) return SPACE;
        while (is_continuation_byte(index)) index--;
        int continuation_count = find_next_character(index) - index - 1;
        int code_point = get_byte(index) & 0x7F >> continuation_count;
        for (int i = 1; i <= continuation_count; i++) code_point = code_point << 6 | (get_byte(index + i) & 0x3F);
        return character_classes[code_point];
    }

    // Return the length of 's, 't, 'm, 'd, 're, 've or 'll if one of them starts a word at `index`, or else 0.
    __device__ int match_contraction(i64 index) const {
        if (get_byte(index) != '\'' || (index > 0 && (get_byte(index - 1) == ' ' || get_class(index - 1) == OTHER)))
            return 0;
        int a = get_byte(index + 1), b = get_byte(index + 2);
        if (a == 's' || a == 't' || a == 'm' || a == 'd') return 2;
        return ((a == 'r' || a == 'v') && b == 'e') || (a == 'l' && b == 'l') ? 3 : 0;
    }

    __device__ bool is_word_start(i64 index) const {
        if (index == 0 || index == size) return true;
        if (is_continuation_byte(index)) return false;
        if (get_class(index) == SPACE)  // the first or the last character of a run of whitespace
            return get_class(index - 1) != SPACE || get_class(find_next_character(index)) != SPACE;
        if (get_byte(index - 1) == ' ' || match_contraction(index - 1)) return false;
        return get_class(index) != get_class(index - 1) || match_contraction(index - 2) == 2 ||
               match_contraction(index - 3) == 3;
    }
};

// Return the rank of the merge (left, right), or NO_MERGE, by binary search in the sorted `pairs`.
__device__ inline int find_merge_rank(int left, int right, const u64* pairs, const int* ranks, int pair_count) {
    u64 pair = u64(left) << 32 | right;
    int low = 0, high = pair_count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (pairs[middle] < pair) low = middle + 1;
        else high = middle;
    }
    return low < pair_count && pairs[low] == pair ? ranks[low] : NO_MERGE;
}

// `ids` has one element per byte. A word's tokens go to its first elements, and NO_TOKEN to the others.
// The time is quadratic in a word's length, so a word longer than `max_word_bytes` only sets `has_long_word`.
__global__ void merge_words(int* ids, int* has_long_word, const u8* bytes, i64 size, const u8* character_classes,
                            const int* byte_ids, const u64* pairs, const int* ranks, int pair_count,
                            const int* merged_ids, int max_word_bytes) {
    Text text = {bytes, size, character_classes};
    i64 start = get_global_thread_id();
    if (start >= size || !text.is_word_start(start)) return;
    int* word = ids + start;
    int length = 0;
    do word[length] = byte_ids[bytes[start + length]];
    while (++length <= max_word_bytes && !text.is_word_start(start + length));
    if (length > max_word_bytes) {
        *has_long_word = 1;
        return;
    }
    while (true) {
        int best_rank = NO_MERGE, best_index = 0;
        for (int i = 0; i + 1 < length; i++) {
            int rank = find_merge_rank(word[i], word[i + 1], pairs, ranks, pair_count);
            if (rank < best_rank) best_rank = rank, best_index = i;
        }
        if (best_rank == NO_MERGE) return;
        word[best_index] = merged_ids[best_rank];
        for (int i = best_index + 1; i + 1 < length; i++) word[i] = word[i + 1];
        word[--length] = NO_TOKEN;
    }
}

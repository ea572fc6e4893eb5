"""GPT-2's pre-tokenizer, without a regular expression.

A regex engine is bound by branch mispredictions, about one per word. The pattern depends only on where the character
class changes, so vector comparisons convert 64 bytes to bit masks (letters, numbers, spaces), and shifts combine those
into a mask of word starts. Only apostrophes and non-ASCII characters are processed individually.
"""

import functools
import re
import tomllib
from collections.abc import Iterator
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minigpt_kernels.cpu.bpe_intrinsics import BLOCK_BYTES, count_bits, match_byte_range, pop_lowest_bit
from minigpt_kernels.cpu.jit import jit_inline

OTHER, LETTER, NUMBER, SPACE = range(4)
PADDING = b" " * (BLOCK_BYTES + 8)  # appended to every text, so that vector loads may read past its end
PADDING_BYTES = len(PADDING)
CHUNK_SIZE = 1 << 16  # characters per chunk: its text, word starts and ids fit in cache
_WORD_END = re.compile(r"\S[ \t\n]|[0-9A-Za-z][,.;/\"]|[一-龥][。，]")


@functools.cache
def load_character_classes() -> NDArray[np.uint8]:
    """Return the character class of every code point, from the reference's Unicode table."""
    table = tomllib.loads(resources.files("minigpt.ops").joinpath("unicode.toml").read_text(encoding="utf-8"))
    classes = np.zeros(0x110000, np.uint8)
    for character_class, name in (LETTER, "letter"), (NUMBER, "number"), (SPACE, "space"):
        for span in table[name].split():
            low, high = span.split("-")
            classes[int(low, 16) : int(high, 16) + 1] = character_class
    return classes


def find_chunk_bounds(text: str) -> Iterator[slice]:
    """Split `text` at word boundaries. A chunk exceeds CHUNK_SIZE only if `_WORD_END` has no match in range."""
    start = 0
    while len(text) - start > CHUNK_SIZE and (match := _WORD_END.search(text, start + CHUNK_SIZE - 4096)):
        yield slice(start, match.start() + 1)
        start = match.start() + 1
    yield slice(start, None)


@jit_inline
def classify_character(text: Any, offset: int, classes: Any) -> tuple[int, int]:
    """Return the class and the end offset of the UTF-8 character that contains byte `offset`."""
    while text[offset] & 0xC0 == 0x80:
        offset -= 1
    lead = text[offset] + 0
    continuation_count = (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0)
    code_point = lead & (0x7F >> continuation_count)
    end = offset + 1 + continuation_count
    while offset + 1 < end:
        offset += 1
        code_point = code_point << 6 | text[offset] & 0x3F
    return classes[code_point], end


@jit_inline
def get_contraction_length(text: Any, offset: int) -> int:
    """Return the contraction length at `text[offset]`: 2 for 's 't 'm 'd, 3 for 're 've 'll, and otherwise 0."""
    a, b = text[offset + 1], text[offset + 2]
    if (a == 0x73) | (a == 0x74) | (a == 0x6D) | (a == 0x64):
        return 2
    return 3 if ((a == 0x72) | (a == 0x76)) & (b == 0x65) | (a == 0x6C) & (b == 0x6C) else 0


@jit_inline
def shift_mask(bits: int, previous_block: int, shift: int) -> int:
    """Shift the mask `bits` forward by `shift` bytes, carrying in the high bits of `previous_block`."""
    return bits << shift | (previous_block >> (BLOCK_BYTES - shift)) & ((1 << shift) - 1)


@jit_inline
def find_words(text: Any, size: int, classes: Any, starts: Any) -> int:
    """Write each word's start offset, then `size`, to `starts`, and return the word count.

    `starts` needs a capacity of size + PADDING_BYTES.
    """
    count = previous_letters = previous_numbers = previous_spaces = previous_blanks = 0
    previous_suffixes2 = previous_suffixes3 = 0
    for base in range(0, size, BLOCK_BYTES):
        letters = match_byte_range(text + base, 0x41, 0x5A) | match_byte_range(text + base, 0x61, 0x7A)
        numbers = match_byte_range(text + base, 0x30, 0x39)
        blanks = match_byte_range(text + base, 0x20, 0x20)
        spaces = blanks | match_byte_range(text + base, 0x09, 0x0D)
        last_spaces, pending = spaces, match_byte_range(text + base, 0x80, 0xFF)
        multibyte_last_spaces = 0
        while pending:  # every byte of a multibyte character gets that character's class
            position, _ = pop_lowest_bit(pending)
            character_class, end = classify_character(text, base + position, classes)
            span = ~(-1 << (end - base - position)) << position
            pending &= ~span
            letters |= span * (character_class == LETTER)
            numbers |= span * (character_class == NUMBER)
            if character_class == SPACE:
                spaces |= span
                if text[base + position] >= 0xC0 and classify_character(text, end, classes)[0] != SPACE:
                    multibyte_last_spaces |= 1 << position
        space_follows = classify_character(text, base + BLOCK_BYTES, classes)[0] == SPACE
        last_spaces &= ~((spaces >> 1) & ~(-1 << 63) | space_follows << 63)

        # A word starts at each class change and at the last space of a run. A blank (U+0020) joins the next word.
        start_mask = letters ^ shift_mask(letters, previous_letters, 1)
        start_mask |= numbers ^ shift_mask(numbers, previous_numbers, 1)
        start_mask |= spaces ^ shift_mask(spaces, previous_spaces, 1)
        start_mask &= ~shift_mask(blanks, previous_blanks, 1)
        start_mask |= last_spaces | multibyte_last_spaces | (base == 0)

        suffixes2 = suffixes3 = 0
        pending = start_mask & match_byte_range(text + base, 0x27, 0x27)
        while pending:  # a contraction is a word of its own, without the letters that follow it
            position, pending = pop_lowest_bit(pending)
            length = get_contraction_length(text, base + position)
            suffixes2 |= (length == 2) << position
            suffixes3 |= (length == 3) << position
        start_mask &= ~shift_mask(suffixes2 | suffixes3, previous_suffixes2 | previous_suffixes3, 1)
        start_mask |= shift_mask(suffixes2, previous_suffixes2, 2) | shift_mask(suffixes3, previous_suffixes3, 3)
        if size - base < BLOCK_BYTES:
            start_mask &= ~(-1 << (size - base))

        write_index, count = count, count + count_bits(start_mask)
        while start_mask:  # write 20 entries unconditionally, which makes the loop's exit predictable
            for step in range(20):
                position, start_mask = pop_lowest_bit(start_mask)
                starts[write_index + step] = base + position
            write_index += 20
        previous_letters, previous_numbers, previous_spaces, previous_blanks = letters, numbers, spaces, blanks
        previous_suffixes2, previous_suffixes3 = suffixes2, suffixes3
    starts[count] = size
    return count

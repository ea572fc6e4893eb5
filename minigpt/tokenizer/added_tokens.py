"""Added tokens: strings that are matched before the text is split into words, by the rules of `tokenizers`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

# Unicode's White_Space property. `str.isspace` also accepts U+001C to U+001F.
WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680" + "".join(map(chr, range(0x2000, 0x200B))) + "\u2028\u2029\u202f\u205f\u3000"
_WHITESPACE_RUN = re.compile(f"[{WHITESPACE}]*")
ADDED_TOKEN_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")
Segment = str | int  # plain text, or the id of an added token


class AddedToken(NamedTuple):
    """A string that is one token regardless of the merges. The flags are those of tokenizer.json."""

    text: str
    id: int
    special: bool = True  # matched only with `allow_special`
    normalized: bool = False  # matched in a second pass, in the text that the first pass did not match
    lstrip: bool = False  # consumes the whitespace before it
    rstrip: bool = False  # consumes the whitespace after it
    single_word: bool = False  # not matched next to a word character

    def may_span_pair(self, pair: str) -> bool:
        """Return whether a match of this token, or its required context, can include both characters of `pair`."""
        if pair in self.text:
            return True
        is_adjacent = pair[0] == self.text[-1] or pair[1] == self.text[0]
        if self.lstrip or self.rstrip:
            return is_adjacent or not pair.strip(WHITESPACE)
        return is_adjacent and self.single_word


class AddedTokenSplitter:
    """Splits text at the leftmost-longest matches of added tokens, in up to two passes."""

    def __init__(self, tokens: Sequence[AddedToken], allow_special: bool) -> None:
        self._tokens, self._allow_special = {token.text: token for token in tokens}, allow_special
        groups = [[token for token in tokens if token.normalized == normalized] for normalized in (False, True)]
        self.patterns = [
            _compile_alternatives(token.text for token in group)
            for group in groups
            if any(allow_special or not token.special for token in group)
        ]

    def split_text(self, text: str) -> list[Segment]:
        segments: list[Segment] = [text]
        for pattern in self.patterns:
            segments = [part for segment in segments for part in self._split_segment(segment, pattern)]
        return segments

    def _split_segment(self, segment: Segment, pattern: re.Pattern[str]) -> Iterator[Segment]:
        if not isinstance(segment, str):
            yield segment
            return
        offset = 0  # the end of the text that has been consumed
        for match in pattern.finditer(segment):
            token, (start, end) = self._tokens[match[0]], match.span()
            if token.special and not self._allow_special:
                continue
            if token.single_word and _has_word_character(segment[start - 1 : start] + segment[end : end + 1]):
                continue
            if token.lstrip and end <= offset:  # whitespace that the previous token consumed
                continue
            text_before = segment[offset:start]
            yield text_before.rstrip(WHITESPACE) if token.lstrip else text_before
            yield token.id
            offset = _skip_whitespace(segment, max(end, offset)) if token.rstrip else end
        yield segment[offset:]


def _compile_alternatives(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def _skip_whitespace(text: str, start: int) -> int:
    match = _WHITESPACE_RUN.match(text, start)
    return match.end() if match else start


def _has_word_character(characters: str) -> bool:
    import regex  # unlike that of `re`, its \w follows Unicode's definition, which includes combining marks

    return regex.search(r"\w", characters) is not None

"""Incremental detokenisation: emit only complete characters, and never a part of a stop string."""

import codecs
from collections.abc import Iterable


class TextStream:
    def __init__(self, stops: Iterable[str]) -> None:
        self.stops = list(stops)
        self.stopped = False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a token may end inside a character
        self._buffer = ""  # a possible prefix of a stop string

    def push_token(self, token_bytes: bytes, is_last: bool) -> str:
        """Decode `token_bytes`, and return the text that cannot begin a stop string. `is_last` flushes the buffer."""
        text = self._buffer + self._decoder.decode(token_bytes, is_last)
        stop_offsets = [offset for stop in self.stops if (offset := text.find(stop)) >= 0]
        if stop_offsets:
            self.stopped = True
            return text[: min(stop_offsets)]
        final_length = len(text) if is_last or not self.stops else self._find_stop_prefix(text)
        self._buffer = text[final_length:]
        return text[:final_length]

    def _find_stop_prefix(self, text: str) -> int:
        """Return the offset of the longest suffix of `text` that is a prefix of a string in `stops`."""
        return next(i for i in range(len(text) + 1) if any(stop.startswith(text[i:]) for stop in self.stops))

"""The character-level tokenizer: one token for each distinct character of the training text."""

import sys
from collections.abc import Iterable
from functools import cached_property
from typing import Self

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.ops.bpe import Ids
from minigpt.tokenizer.base import Tokenizer, create_unknown_character_error, replace_surrogates, to_byte_string

UNKNOWN_ID = -1


def to_code_points(text: str) -> Ids:
    return np.frombuffer(text.encode("utf-32-le"), "<i4")


class CharTokenizer(Tokenizer):
    """A tokenizer in which each token is one Unicode character."""

    @classmethod
    def from_text(cls, text: str | Iterable[str]) -> Self:
        """Assign ids to the distinct characters of `text`, a string or chunks, in code point order."""
        is_present = np.zeros(sys.maxunicode + 1, bool)
        for chunk in [text] if isinstance(text, str) else text:
            is_present[to_code_points(replace_surrogates(chunk))] = True
        if not is_present.any():
            raise MiniGPTError("cannot build a vocabulary from an empty text")
        return cls({chr(code): id for id, code in enumerate(np.flatnonzero(is_present).tolist())})

    @cached_property
    def _code_point_to_id(self) -> Ids:
        ids = {ord(token): id for token, id in self.vocab.items() if len(token) == 1}
        table = np.full(max(ids, default=0) + 2, UNKNOWN_ID, np.int32)  # higher code points clip to the last entry
        table[list(ids)] = list(ids.values())
        return table

    def _encode_ordinary_text(self, text: str) -> Ids:
        ids = self._code_point_to_id.take(to_code_points(text), mode="clip")
        if ids.min(initial=0) == UNKNOWN_ID:
            raise create_unknown_character_error(text[ids.argmin()])
        return ids

    def _list_vocab_byte_strings(self) -> list[str]:
        return [to_byte_string(token) for token in self.vocab]

    def _serialise_files(self) -> dict[str, str]:
        # To Hugging Face this is BPE with no merges. GPT2Tokenizer would decode the characters as bytes.
        return self._serialise_json_files("PreTrainedTokenizerFast", merges=[], decoder={"type": "Fuse"})

"""The byte-level BPE tokenizer of GPT-2. The algorithm is in ops/bpe.py; this module manages the vocabulary."""

import json
import logging
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.ops.backend import Backend
from minigpt.ops.bpe import Ids, get_word_pattern
from minigpt.tokenizer.added_tokens import AddedToken
from minigpt.tokenizer.base import (
    END_OF_TEXT,
    MAX_VOCAB_SIZE,
    Tokenizer,
    create_unknown_character_error,
    replace_surrogates,
    to_byte_string,
)
from minigpt.tokenizer.characters import to_code_points

# Tokenizer files represent each byte as one printable character: itself if it is printable, or else one from U+0100
# upwards. A space is therefore Ġ.
_UNPRINTABLE_BYTES = [*range(33), *range(127, 161), 173]
BYTE_CHARACTERS = [
    chr(256 + _UNPRINTABLE_BYTES.index(byte) if byte in _UNPRINTABLE_BYTES else byte) for byte in range(256)
]
GPT2_ROLES = dict.fromkeys(["bos_token", "eos_token", "unk_token"], END_OF_TEXT)


class BPETokenizer(Tokenizer):
    """Byte-level BPE. `vocab` uses BYTE_CHARACTERS; `merges` (M, 3) contains left, right and merged ids, by rank."""

    def __init__(
        self,
        vocab: Mapping[str, int],
        merges: Ids,
        ops: Backend,
        added: Iterable[AddedToken] = (),
        roles: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(vocab, added, roles)
        self.merges, self.ops = merges, ops
        # Some small vocabularies lack some bytes. Those map to the invalid id `token_count`, which `encode` reports.
        self.byte_ids = np.array([vocab.get(character, self.token_count) for character in BYTE_CHARACTERS], np.int32)
        self._missing_bytes = set(np.flatnonzero(self.byte_ids == self.token_count).tolist())

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached encoder, which cannot be copied."""
        return {name: value for name, value in vars(self).items() if name != "_encoder"}

    @cached_property
    def _encoder(self) -> Callable[[str], Ids]:
        return self.ops.bpe_encoder(self.byte_ids, self.merges)

    def _encode_ordinary_text(self, text: str) -> Ids:
        ids = self._encoder(text)
        if self._missing_bytes and self.token_count in ids:
            unknown = (character for character in text if self._missing_bytes.intersection(character.encode("utf-8")))
            raise create_unknown_character_error(next(unknown))
        return ids

    def _list_vocab_byte_strings(self) -> list[str]:
        character_to_byte = np.full(0x200, ord("?"), np.uint8)
        character_to_byte[to_code_points("".join(BYTE_CHARACTERS))] = range(256)
        joined = character_to_byte.take(to_code_points("".join(self.vocab)), mode="clip").tobytes().decode("latin-1")
        return [joined[start:end] for start, end in pairwise(accumulate(map(len, self.vocab), initial=0))]

    def _get_added_byte_string(self, token: AddedToken) -> str:
        """Decode a `token` that consists of BYTE_CHARACTERS to those bytes, as `tokenizers` does: "Ġx" is " x".

        A token outside `vocab` keeps its text if those bytes are not valid UTF-8, so "café" decodes to itself.
        """
        if not set(token.text).issubset(BYTE_CHARACTERS):
            return to_byte_string(token.text)
        decoded_bytes = bytes(map(BYTE_CHARACTERS.index, token.text))
        if self.vocab.get(token.text) != token.id and decoded_bytes.decode("utf-8", "ignore").encode() != decoded_bytes:
            return to_byte_string(token.text)
        return decoded_bytes.decode("latin-1")

    def _is_token_boundary(self, pair: str) -> bool:
        # A word ends where the character class changes. After whitespace or an apostrophe it depends on the context.
        first = pair[0]
        if first == pair[1] or first == "'" or first.isspace():
            return False
        return len(get_word_pattern().findall(pair)) == 2 and super()._is_token_boundary(pair)

    def _serialise_files(self) -> dict[str, str]:
        id_to_token = {id: token for token, id in self.vocab.items()}
        merges = [f"{id_to_token[left]} {id_to_token[right]}" for left, right, _ in self.merges.tolist()]
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        return {
            **self._serialise_json_files("GPT2Tokenizer", merges, pre_tokenizer=byte_level, decoder=byte_level),
            "vocab.json": json.dumps(dict(self.vocab), ensure_ascii=False),
            "merges.txt": "\n".join(["#version: 0.2", *merges, ""]),
        }


def train_bpe(text: str | Iterable[str], vocab_size: int, ops: Backend) -> BPETokenizer:
    """Train a tokenizer on `text`, a string or chunks. `vocab_size` counts 256 bytes, the merges and end-of-text."""
    if not isinstance(vocab_size, int | np.integer) or not 257 <= vocab_size <= MAX_VOCAB_SIZE:
        limits = f"from 257 (the 256 bytes and end-of-text) to {MAX_VOCAB_SIZE:,}"
        raise MiniGPTError(f"a BPE vocab_size must be an integer {limits}, not {vocab_size!r}")
    bytes_only = BPETokenizer(_assign_ids(BYTE_CHARACTERS), np.empty((0, 3), np.int32), ops)
    chunks = bytes_only.recut([text] if isinstance(text, str) else text)
    merges = ops.bpe_train(map(replace_surrogates, chunks), vocab_size - 257)

    tokens = list(BYTE_CHARACTERS)
    for left, right, _ in merges.tolist():
        tokens.append(tokens[left] + tokens[right])
    tokens.append(END_OF_TEXT)
    if len(tokens) < vocab_size:
        message = "BPE training stopped early, at %d tokens of %d: the text has no pairs left to merge"
        logging.getLogger("minigpt").warning(message, len(tokens), vocab_size)
    return BPETokenizer(_assign_ids(tokens), merges, ops, [AddedToken(END_OF_TEXT, len(tokens) - 1)], GPT2_ROLES)


def _assign_ids(tokens: list[str]) -> dict[str, int]:
    return {token: id for id, token in enumerate(tokens)}

"""The tokenizer base class: added tokens, id validation, decoding, chunking and saving."""

import array
import copy
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from minigpt.errors import MiniGPTError
from minigpt.ops.bpe import Ids
from minigpt.tokenizer.added_tokens import ADDED_TOKEN_FLAGS, AddedToken, AddedTokenSplitter

END_OF_TEXT = "<|endoftext|>"
MAX_VOCAB_SIZE = 2_000_000
MIN_VECTORISED_IDS = 256  # above this many ids, one NumPy lookup is faster than a dictionary lookup for each


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate in `text`, which UTF-8 cannot encode, with U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def to_byte_string(text: str) -> str:
    """Return the UTF-8 bytes of `text` as a Latin-1 string, with one character for each byte."""
    return text.encode("utf-8", "replace").decode("latin-1")


def create_unknown_character_error(character: str) -> MiniGPTError:
    return MiniGPTError(f"the character {character!r} (U+{ord(character):04X}) is not in this model's vocabulary")


class Tokenizer(ABC):
    """A mapping between text and token ids. `roles` names special tokens, as in {"eos_token": "<|endoftext|>"}."""

    def __init__(
        self, vocab: Mapping[str, int], added: Iterable[AddedToken] = (), roles: Mapping[str, str] | None = None
    ) -> None:
        self.vocab = vocab
        self.added = {token.text: token for token in added}
        self.roles = dict(roles or {})
        self.chat_template: str | None = None  # the Jinja template that formats a fine-tuned model's conversations
        self.token_count = 1 + max([max(vocab.values(), default=-1), *(token.id for token in self.added.values())])
        self.vocab_size = self.token_count  # the ids that `encode` may return: see `limit_vocab_size`
        eot_token = self.added.get(self.roles.get("eos_token", END_OF_TEXT))
        self.eot_id = eot_token.id if eot_token else None
        self._splitters = [AddedTokenSplitter(list(self.added.values()), allow) for allow in (False, True)]

    def limit_vocab_size(self, row_count: int) -> Self:
        """Return the tokenizer for an embedding of `row_count` rows. Ids ≥ `row_count` are saved, but never encoded."""
        if self.vocab_size <= row_count:
            return self
        limited = copy.copy(self)
        limited.vocab_size = row_count
        if self.eot_id is not None and self.eot_id >= row_count:
            limited.eot_id = None
        return limited

    def validate_embedding_rows(self, ids: NDArray[np.integer]) -> None:
        """Raise if `ids` contains a token that `limit_vocab_size` excluded."""
        for id in ids[ids >= self.vocab_size].tolist():
            if id in self._byte_strings:
                raise MiniGPTError(
                    f"the token {self.decode([id])!r} has id {id}, but the model's embedding has only"
                    f" {self.vocab_size} rows (vocab_size): remove the token from the input"
                )

    def encode(self, text: str, *, allow_special: bool = False) -> Ids:
        """Encode `text` as token ids. A special token's text is ordinary text, unless `allow_special` is set."""
        if not isinstance(text, str):
            raise MiniGPTError(f"text to encode must be a str, not {type(text).__name__}")
        splitter = self._splitters[bool(allow_special)]
        try:
            if splitter.patterns:
                segments = splitter.split_text(text)
                parts = [
                    self._encode_ordinary_text(segment) if isinstance(segment, str) else [segment]
                    for segment in segments
                ]
                ids = np.concatenate(parts, dtype=np.int32)
            else:
                ids = self._encode_ordinary_text(text)
        except UnicodeEncodeError:
            return self.encode(replace_surrogates(text), allow_special=allow_special)
        if self.vocab_size < self.token_count:
            self.validate_embedding_rows(ids)
        return ids

    def decode(self, ids: Sequence[int] | NDArray[np.integer]) -> str:
        """Decode `ids` to text. Bytes that are not valid UTF-8, such as an incomplete character, become U+FFFD."""
        try:
            if len(ids) > MIN_VECTORISED_IDS:
                joined = "".join(self._byte_string_array.take(_to_unsigned_array(ids)).tolist())
            else:
                joined = "".join(itemgetter(*(ids.tolist() if type(ids) is ndarray else ids))(self._byte_strings))
        except (LookupError, TypeError, OverflowError):  # the slow path reports an invalid id, if any
            if not np.iterable(ids):
                raise MiniGPTError(f"ids must be a sequence of token ids, not {type(ids).__name__}") from None
            joined = b"".join(map(self.token_bytes, ids)).decode("latin-1")
        return joined if joined.isascii() else joined.encode("latin-1").decode("utf-8", "replace")

    def token_bytes(self, id: int) -> bytes:
        """Return the bytes of token `id`. They can begin or end inside a multi-byte character."""
        try:
            return self._byte_strings[id].encode("latin-1")
        except (KeyError, TypeError):
            if not isinstance(id, int | np.integer):
                raise MiniGPTError(f"a token id must be an integer, not {type(id).__name__}") from None
            raise MiniGPTError(f"token id {id} is not in the vocabulary (0 to {self.vocab_size - 1})") from None

    def recut(self, pieces: Iterable[str]) -> Iterator[str]:
        """Realign the chunk boundaries of the text stream `pieces` to token boundaries.

        Encoding the yielded chunks separately gives the same ids as encoding the concatenated text.
        """
        pending: list[str] = []
        for chunk in filter(None, pieces):
            for index in reversed(range(0 if pending else 1, len(chunk))):
                if self._is_token_boundary((chunk[index - 1] if index else pending[-1][-1]) + chunk[index]):
                    yield "".join([*pending, chunk[:index]])
                    pending, chunk = [], chunk[index:]
                    break
            pending.append(chunk)
        if pending:
            yield "".join(pending)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the Hugging Face tokenizer files to the directory `folder`, for `load_tokenizer` or AutoTokenizer."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name, text in self._serialise_files().items():
            Path(folder, name).write_text(text, encoding="utf-8", newline="\n")

    @cached_property
    def _byte_strings(self) -> dict[int, str]:
        """Each id's bytes as a Latin-1 string, which Python joins faster than `bytes` objects."""
        byte_strings = dict(zip(self.vocab.values(), self._list_vocab_byte_strings(), strict=True))
        byte_strings.update({token.id: self._get_added_byte_string(token) for token in self.added.values()})
        return byte_strings

    @cached_property
    def _byte_string_array(self) -> NDArray[np.object_]:
        return np.array(list(map(self._byte_strings.get, range(self.vocab_size))), object)

    def _get_added_byte_string(self, token: AddedToken) -> str:
        return to_byte_string(token.text)

    def _is_token_boundary(self, pair: str) -> bool:
        """Return whether a token ends between the two characters of `pair` in every context."""
        return replace_surrogates(pair) == pair and not any(token.may_span_pair(pair) for token in self.added.values())

    def _serialise_json_files(self, tokenizer_class: str, merges: list[str], **stages: Any) -> dict[str, str]:
        """Serialise tokenizer.json and tokenizer_config.json. `stages` specifies the pre-tokenizer and the decoder."""
        added = {
            token.id: {"content": token.text, **{flag: getattr(token, flag) for flag in ADDED_TOKEN_FLAGS}}
            for token in self.added.values()
        }
        tokenizer_json = {
            "version": "1.0",
            "added_tokens": [{"id": id, **added[id]} for id in sorted(added)],
            **stages,
            "model": {"type": "BPE", "vocab": dict(self.vocab), "merges": merges},
        }
        config = {
            "tokenizer_class": tokenizer_class,
            "clean_up_tokenization_spaces": False,
            "added_tokens_decoder": added,
            **dict.fromkeys(["bos_token", "eos_token", "unk_token"]),  # if omitted, each defaults to GPT-2's
            **self.roles,
            **({"chat_template": self.chat_template} if self.chat_template else {}),
        }
        return {
            "tokenizer.json": json.dumps(tokenizer_json, ensure_ascii=False),
            "tokenizer_config.json": json.dumps(config, ensure_ascii=False, indent=2),
        }

    @abstractmethod
    def _encode_ordinary_text(self, text: str) -> Ids:
        """Encode `text` without matching added tokens. A lone surrogate raises UnicodeEncodeError."""

    @abstractmethod
    def _list_vocab_byte_strings(self) -> list[str]:
        """Return the bytes of each entry of `vocab` as a Latin-1 string, in iteration order."""

    @abstractmethod
    def _serialise_files(self) -> dict[str, str]:
        """Return the contents of each file to save, by file name."""


def _to_unsigned_array(ids: Sequence[int] | NDArray[np.integer]) -> NDArray[np.integer]:
    """Convert `ids` to an array. A negative id raises OverflowError, since `take` would index from the end."""
    if not isinstance(ids, ndarray):
        return np.asarray(array.array("I", ids))
    if ids.min() < 0:
        raise OverflowError
    return ids

"""Converts text files and token files to one array of token ids, in chunks, so that memory stays bounded."""

import hashlib
import io
import mmap
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from minigpt.errors import MiniGPTError, reraise_as_minigpt_error
from minigpt.ops.arrays import Array
from minigpt.tokenizer import Tokenizer
from minigpt.training import token_cache
from minigpt.training.discovery import list_files
from minigpt.training.errors import wrap_errors
from minigpt.training.text_file import read_text_chunks
from minigpt.training.token_file import TokenFile, detect_token_file

__all__ = ["CORPUS_VERSION", "Corpus", "TokenDataset", "read_text_chunks"]

CORPUS_VERSION = 2  # how files are listed and split. A resumed run keeps the version that it started with
MIN_CACHED_LENGTH = 2**22  # a shorter corpus is tokenised quickly, and kept in memory


class TokenDataset:
    """A sequence of token ids, in memory or memory-mapped from a file."""

    def __init__(
        self,
        contents: bytes | mmap.mmap,
        dtype: np.dtype,
        file_ends: list[int],
        skipped_characters: dict[str, int] | None = None,
        offset: int = 0,
    ) -> None:
        self._contents, self._ids = contents, np.frombuffer(contents, dtype, file_ends[-1], offset)
        self.file_ends = file_ends  # the index after each file's last token
        self.skipped_characters = Counter(skipped_characters)

    def __len__(self) -> int:
        return len(self._ids)

    def read_ids(self, indices: Array) -> Array:
        ids = self._ids[indices].astype(np.int32)
        if isinstance(self._contents, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self._contents.madvise(mmap.MADV_DONTNEED)  # or every page that was ever read would stay resident
        return ids

    def read_windows(self, starts: Iterable[int] | Array, length: int) -> Array:
        """Return the window of `length` ids at each offset in `starts`.  -> (B, length)"""
        return self.read_ids(np.asarray(starts, np.int64)[:, None] + np.arange(length))


class Corpus:
    """A set of text files, directories and token files. The constructor reads them all, to fail fast on bad input."""

    def __init__(self, paths: Iterable[str | Path], version: int = CORPUS_VERSION) -> None:
        with reraise_as_minigpt_error(OSError):
            self.files = [file for path in paths for file in list_files(Path(path).expanduser(), version)]
        token_files = [token_file for token_file in map(detect_token_file, self.files) if token_file]
        self._character_files = {file.path: file for file in token_files if file.characters}  # these decode to text
        self.id_files = {file.path: file for file in token_files if not file.characters}
        digest, self.length = hashlib.sha256(), 0  # characters of text, plus tokens of `id_files`
        for path in self.files:
            for chunk in self.id_files[path].read_ids() if path in self.id_files else self._read_text(path):
                digest.update(chunk.encode() if isinstance(chunk, str) else b"\xff" + chunk.astype("<u4").tobytes())
                self.length += len(chunk)
            digest.update(b"\0")
        self.digest = digest.hexdigest()
        if not self.length:
            raise MiniGPTError(f"{self.files[0]} is empty" if len(self.files) == 1 else "there is no text in the files")

    @property
    def declared_characters(self) -> str:
        """The vocabularies of the character-level token files, which may include characters absent from their text."""
        return "".join(file.characters or "" for file in self._character_files.values())

    def iter_text_chunks(self, max_characters: int | None = None) -> Iterator[str]:
        """Yield the corpus text: all of it, or about `max_characters` characters in evenly spaced chunks."""
        for path in self.id_files:
            raise MiniGPTError(f"{path} holds token ids, but text is needed")
        stride = -(-self.length // (max_characters or self.length))
        return islice((chunk for path in self.files for chunk in self._read_text(path)), 0, None, stride)

    def load_tokens(
        self, tokenizer: Tokenizer | None, vocab_size: int, special: bool = False, skip_unknown: bool = False
    ) -> TokenDataset:
        """Tokenize the corpus with `tokenizer`. Its end-of-text token, if any, separates a text file from the next one.

        `vocab_size` is the model's. With `skip_unknown`, characters outside the vocabulary are counted, not rejected.
        """
        token_cache.restrict_permissions()
        if tokenizer is not None:
            vocab_size = min(vocab_size, tokenizer.vocab_size)
        if len(self.files) == 1 and self.id_files:
            return _map_token_file(self.id_files[self.files[0]], vocab_size)
        dtype = np.dtype("<u2" if (tokenizer.vocab_size if tokenizer else vocab_size) <= 2**16 else "<u4")

        def write_ids(output: BinaryIO) -> token_cache.Metadata:
            file_ends: list[int] = []
            skipped: Counter[str] = Counter()
            separator: list[int] = []
            for path in self.files:
                for ids in self._encode_file(path, tokenizer, vocab_size, special, skipped if skip_unknown else None):
                    output.writelines(np.asarray(part, dtype).tobytes() for part in (separator, ids))
                    separator = []
                file_ends.append(output.tell() // dtype.itemsize)
                if file_ends[-1] and path not in self.id_files and tokenizer and tokenizer.eot_id is not None:
                    separator = [tokenizer.eot_id]
            return {"file_ends": file_ends, "skipped_characters": skipped}

        if self.length < MIN_CACHED_LENGTH:
            buffer = io.BytesIO()
            metadata = write_ids(buffer)
            return TokenDataset(buffer.getvalue(), dtype, **metadata)
        key_fields = self.digest, vocab_size, special, skip_unknown, tokenizer and _describe_tokenizer(tokenizer)
        contents, metadata = token_cache.open_entry(hashlib.sha256(ascii(key_fields).encode()).hexdigest(), write_ids)
        return TokenDataset(contents, dtype, **metadata)

    def _read_text(self, path: Path) -> Iterator[str]:
        return self._character_files[path].read_text() if path in self._character_files else read_text_chunks(path)

    def _encode_file(
        self, path: Path, tokenizer: Tokenizer | None, vocab_size: int, special: bool, skipped: Counter[str] | None
    ) -> Iterator[Array]:
        if path in self.id_files:
            yield from self.id_files[path].read_ids(vocab_size)
            return
        if tokenizer is None:
            raise MiniGPTError(f"the model has no tokenizer, so it cannot read the text of {path}")
        for chunk in tokenizer.recut(self._read_text(path)):
            try:
                yield tokenizer.encode(chunk, allow_special=special)
            except MiniGPTError as error:
                if skipped is None:
                    raise MiniGPTError(f"{path}: {error}") from None
                unknown = {
                    key: count for key, count in Counter(chunk).items() if not _can_encode_character(tokenizer, key)
                }
                skipped.update(unknown)
                yield tokenizer.encode(chunk.translate(dict.fromkeys(map(ord, unknown))), allow_special=special)


def _map_token_file(token_file: TokenFile, vocab_size: int) -> TokenDataset:
    for _ in token_file.read_ids(vocab_size):  # validates the ids
        pass
    with wrap_errors(f"cannot read {token_file.path}"), token_file.path.open("rb") as file:
        contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return TokenDataset(contents, token_file.dtype, [token_file.token_count], offset=token_file.offset)


def _describe_tokenizer(tokenizer: Tokenizer) -> tuple[object, ...]:
    merges = np.asarray(getattr(tokenizer, "merges", ())).tobytes()
    return type(tokenizer), tokenizer.vocab, tokenizer.added, tokenizer.eot_id, merges


def _can_encode_character(tokenizer: Tokenizer, character: str) -> bool:
    try:
        tokenizer.encode(character)
    except MiniGPTError:
        return False
    return True

"""Reads .bin files of token ids: nanoGPT's, which are raw uint16, and llm.c's, which have a header."""

import codecs
import logging
import pickletools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.ops.arrays import Array
from minigpt.training.errors import wrap_errors
from minigpt.training.text_file import reject_binary_format

log = logging.getLogger("minigpt")

LLMC_HEADER_BYTES = 256 * 4  # int32 values: the magic number, the version, the token count, then zeros
LLMC_FORMATS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # each magic number's version and dtype
LLMC_MAGIC_RANGE = range(20240101, 20250101)  # llm.c's other files, such as checkpoints, also start with a date
PREFIX_BYTES = 2**16
CHUNK_TOKENS = 2**20
MAX_META_BYTES = 2**25
PICKLE_LITERALS = ("BININT", "BININT1", "BININT2", "BINUNICODE", "SHORT_BINUNICODE")


@dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype
    offset: int  # bytes before the first id
    token_count: int
    characters: str | None = None  # the character of each id, if the file is a character-level nanoGPT data set

    def read_ids(self, vocab_size: int | None = None) -> Iterator[Array]:
        """Yield the token ids in chunks. Raise if an id is ≥ `vocab_size`."""
        with wrap_errors(f"cannot read {self.path}"), self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.token_count, CHUNK_TOKENS):
                ids = np.frombuffer(file.read(CHUNK_TOKENS * self.dtype.itemsize), self.dtype)
                if vocab_size is not None and int(ids.max()) >= vocab_size:
                    raise MiniGPTError(
                        f"{self.path} has token id {ids.max()} at index {start + int(ids.argmax()):,}, but the "
                        f"vocabulary has {vocab_size:,} tokens: it was written for another tokenizer, or is not a "
                        f"file of {self.dtype.name} token ids"
                    )
                yield ids

    def read_text(self) -> Iterator[str]:
        """Decode a character-level token file, and yield its text in chunks."""
        assert self.characters is not None
        code_points = np.array([ord(character) for character in self.characters], "<u4")
        for ids in self.read_ids(len(code_points)):
            yield code_points[ids].tobytes().decode("utf-32-le", "replace")


def detect_token_file(path: Path) -> TokenFile | None:
    """Detect the token file layout of `path`. Return None if it is a text file."""
    if path.suffix.lower() != ".bin":
        return None
    with wrap_errors(f"cannot read {path}"), path.open("rb") as file:
        prefix, size = file.read(PREFIX_BYTES), path.stat().st_size
    if int.from_bytes(prefix[:4], "little") in LLMC_MAGIC_RANGE and not any(prefix[5:8]) and len(prefix) >= 12:
        return _parse_llmc_header(path, prefix, size)
    if _is_text(prefix):
        return None
    reject_binary_format(path, prefix)
    if size % 2:
        raise MiniGPTError(f"{path} is not a file of uint16 token ids: its size, {size:,} bytes, is odd")
    ids = np.frombuffer(prefix, "<u2")
    # Wider ids, read as uint16, alternate with their high halves: 0, or at most 3 in a vocabulary of up to 2^18.
    if size % 4 == 0 and size >= 32 and ids[1::2].max() <= (3 if ids.max() > 255 else 0):
        raise MiniGPTError(
            f"{path} holds zeros, or integers wider than 16 bits: a token file must hold uint16 ids, or have "
            "llm.c's header"
        )
    return TokenFile(path, ids.dtype, 0, size // 2, _read_characters(path.with_name("meta.pkl")))


def _parse_llmc_header(path: Path, prefix: bytes, size: int) -> TokenFile:
    magic, version, token_count = np.frombuffer(prefix, "<i4", 3).tolist()
    if magic not in LLMC_FORMATS:
        expected = " or ".join(map(str, LLMC_FORMATS))
        raise MiniGPTError(f"{path} is an llm.c file with magic number {magic}, but token files have {expected}")
    expected_version, dtype = LLMC_FORMATS[magic]
    if version != expected_version:
        raise MiniGPTError(f"{path} has llm.c version {version}, but magic number {magic} needs {expected_version}")
    expected_size = LLMC_HEADER_BYTES + token_count * np.dtype(dtype).itemsize
    if size != expected_size or token_count < 0:
        raise MiniGPTError(
            f"{path} is truncated or corrupt: it has {size:,} bytes, but its header's {token_count:,} tokens need "
            f"{expected_size:,}"
        )
    return TokenFile(path, np.dtype(dtype), LLMC_HEADER_BYTES, token_count)


def _is_text(prefix: bytes) -> bool:
    try:
        return "\0" not in codecs.getincrementaldecoder("utf-8")().decode(prefix)
    except UnicodeDecodeError:
        return False


def _read_characters(path: Path) -> str | None:
    """Parse `itos` or `stoi` from the literals in nanoGPT's meta.pkl at `path`, without executing any pickle opcode."""
    if not path.is_file():
        return None
    with wrap_errors(f"cannot read {path}"), path.open("rb") as file:
        contents = file.read(MAX_META_BYTES)
    try:
        literals = [value for opcode, value, _ in pickletools.genops(contents) if opcode.name in PICKLE_LITERALS]
    except ValueError:
        literals = []
    # The second table refers to the first one's strings, so only the first is complete.
    start = next((index for index, value in enumerate(literals) if value in ("itos", "stoi")), len(literals))
    table: dict[int, str] = {}
    for pair in zip(literals[start + 1 :: 2], literals[start + 2 :: 2], strict=False):
        match pair:
            case (int(token_id), str(character)) | (str(character), int(token_id)) if len(character) == 1:
                table[token_id] = character
            case _:
                break
    if not table or sorted(table) != list(range(len(table))):
        log.warning("%s has no table of characters: reading the .bin file's ids as those of the model", path)
        return None
    return "".join(table[token_id] for token_id in range(len(table)))

"""A disk cache of the token ids of large corpora. Entries have owner-only permissions, and are verified on every load.

Entry layout: the ids, JSON metadata, the metadata's size (8 bytes), and a checksum of the preceding fields (16 bytes).
"""

import json
import logging
import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import xxhash

from minigpt.cache import get_cache_directory
from minigpt.errors import MiniGPTError
from minigpt_weights.atomic import replace_file

log = logging.getLogger("minigpt")

CACHE_NAME = "tokens"
MAX_ENTRY_COUNT = 4
SIZE_BYTES, CHECKSUM_BYTES = 8, 16
READ_BYTES = 2**20

Metadata = dict[str, Any]


def restrict_permissions() -> None:
    """Set owner-only permissions on the existing cache files, since token ids can be decoded to the corpus."""
    with suppress(OSError):  # the cache is read-only, or another user's
        for path in get_cache_directory(CACHE_NAME).iterdir():
            with suppress(FileNotFoundError):  # evicted by another process
                path.chmod(0o700 if path.is_dir() else 0o600)


def open_entry(key: str, write_ids: Callable[[BinaryIO], Metadata]) -> tuple[mmap.mmap, Metadata]:
    """Memory-map the entry `key`. If it is missing or corrupt, `write_ids` writes its ids and returns its metadata."""
    try:
        directory = get_cache_directory(CACHE_NAME)
        path = directory / f"{key}.ids"
        with filelock.FileLock(directory / "lock", mode=0o600):  # of several ranks, only the first tokenises
            if not _verify_entry(path):
                if path.exists():
                    log.warning("the token cache %s fails its checksum: rebuilding it", path)
                    path.unlink()
                log.info("tokenising into %s", directory)
                _write_entry(path, write_ids)
            path.touch()
            for unused in sorted(directory.glob("*.ids"), key=os.path.getmtime)[:-MAX_ENTRY_COUNT]:
                with suppress(OSError):
                    unused.unlink()
            with path.open("rb") as file:
                contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise MiniGPTError(f"cannot cache tokens ({error}): set MINIGPT_CACHE to another directory") from None
    metadata_end = len(contents) - SIZE_BYTES - CHECKSUM_BYTES
    metadata_size = int.from_bytes(contents[metadata_end:-CHECKSUM_BYTES], "little")
    return contents, json.loads(contents[metadata_end - metadata_size : metadata_end])


def _write_entry(path: Path, write_ids: Callable[[BinaryIO], Metadata]) -> None:
    with replace_file(path, private=True) as temporary, temporary.open("r+b") as file:
        metadata = json.dumps(write_ids(file)).encode()
        file.write(metadata + len(metadata).to_bytes(SIZE_BYTES, "little"))
        file.write(_compute_checksum(path.name, file, file.tell()))


def _verify_entry(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _compute_checksum(path.name, file, path.stat().st_size - CHECKSUM_BYTES) == file.read(CHECKSUM_BYTES)
    except OSError:
        return False


def _compute_checksum(name: str, file: BinaryIO, byte_count: int) -> bytes:
    """Hash `name` and the first `byte_count` bytes of `file`, leaving the file offset at `byte_count`."""
    checksum = xxhash.xxh3_128(name.encode())
    file.seek(0)
    for offset in range(0, byte_count, READ_BYTES):
        checksum.update(file.read(min(READ_BYTES, byte_count - offset)))
    return checksum.digest()

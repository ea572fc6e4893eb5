"""The disk cache of compiled kernels.

Numba's cache tracks only the file that defines a function, so an edit to a shared helper would leave stale kernels,
and it loads a corrupt file unchecked. Here the directory name is a hash of all source files of this package and of the
constants that they import. Each file starts with a checksum: a corrupt or partially written file is a cache miss.
"""

import functools
import hashlib
import inspect
import logging
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

from minigpt.ops.precision import GROUP_SIZE
from minigpt.ops.sampling import MIN_TEMPERATURE, TOP_P_TOLERANCE

CHECKSUM_BYTES = hashlib.sha256().digest_size
PRIVATE_MODE = 0o700  # the files hold machine code that this process runs
# Numba compiles these into the machine code. Hashing only the values lets other edits of minigpt.ops keep the cache.
IMPORTED_CONSTANTS = {"GROUP_SIZE": GROUP_SIZE, "MIN_TEMPERATURE": MIN_TEMPERATURE, "TOP_P_TOLERANCE": TOP_P_TOLERANCE}

log = logging.getLogger("minigpt")
_logged_messages: set[str] = set()


def _log_warning_once(message: str, *arguments: Any) -> None:
    if message not in _logged_messages:
        _logged_messages.add(message)
        log.warning(message, *arguments)


@functools.cache
def prepare_directory() -> Path:
    """Create and return the private cache directory for the current source hash. Raises OSError."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    root = Path(
        os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("MINIGPT_CACHE") or platformdirs.user_cache_dir("minigpt")
    )
    root.mkdir(PRIVATE_MODE, parents=True, exist_ok=True)  # an existing root is the user's, and keeps its mode
    directory = root / "kernels" / hashlib.sha256(sources + repr(IMPORTED_CONSTANTS).encode()).hexdigest()[:16]
    for path in directory.parent, directory:
        path.mkdir(PRIVATE_MODE, exist_ok=True)
        if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            path.chmod(PRIVATE_MODE)
    return directory


def _compute_checksum(path: Path, payload: bytes) -> bytes:
    """Return the SHA-256 of `path.name` and `payload`, so that a renamed entry also fails verification."""
    return hashlib.sha256(path.name.encode() + payload).digest()


class FunctionStorage:
    """The cache entries of one function: a file for each key."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def get_path(self, key: str) -> Path:
        source_path = Path(inspect.getfile(self.function))  # it may be outside this package
        key_hash = hashlib.sha256(f"{self.function.__qualname__} {key}".encode() + source_path.read_bytes())
        return prepare_directory() / f"{source_path.stem}.{self.function.__name__}.{key_hash.hexdigest()[:16]}"

    def read_entry(self, key: str) -> bytes | None:
        """Return the payload stored for `key`, or None if it is missing, unreadable or corrupt."""
        try:
            path = self.get_path(key)
            contents = path.read_bytes()
            checksum, payload = contents[:CHECKSUM_BYTES], contents[CHECKSUM_BYTES:]
            if checksum == _compute_checksum(path, payload):
                return payload
        except OSError as error:
            log.debug("kernel cache miss: %s", error)
        _log_warning_once("compiling kernels for this processor; later runs reuse them")
        return None

    def write_entry(self, key: str, payload: bytes) -> None:
        try:
            path = self.get_path(key)
            path.write_bytes(_compute_checksum(path, payload) + payload)
        except OSError as error:
            variable = "NUMBA_CACHE_DIR" if os.environ.get("NUMBA_CACHE_DIR") else "MINIGPT_CACHE"
            _log_warning_once(
                "cannot write the kernel cache (%s), so the next run compiles again: set %s to a writable directory",
                error, variable,
            )

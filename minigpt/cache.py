"""The cache directory, which stores only regenerable files."""

import os
import stat
from pathlib import Path

import platformdirs


def get_cache_directory(name: str) -> Path:
    """Return the cache's subdirectory `name`, created with mode 0700: its files derive from users' private data."""
    directory = Path(os.environ.get("MINIGPT_CACHE") or platformdirs.user_cache_dir("minigpt"), name)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if stat.S_IMODE(directory.stat().st_mode) & 0o077:
        directory.chmod(0o700)
    return directory

"""A disk cache of quantised weights, so that a model is calibrated only once.

An entry's key is a hash of all its inputs, so a model that has changed has a different key.
"""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import numpy as np
import safetensors.numpy
import xxhash

from minigpt.cache import get_cache_directory
from minigpt.ops import precision
from minigpt.ops.arrays import Array
from minigpt.ops.precision import QuantisedWeight
from minigpt_weights.atomic import replace_file

log = logging.getLogger("minigpt")

MAX_BYTES = 8 * 2**30  # above either limit, the least recently used entries are evicted
MAX_FILES = 2000
FIELD_NAMES = [field.name for field in fields(QuantisedWeight)]


def compute_key(weights: Array, *settings: object) -> str:
    """Return the cache key: a hash of `weights`, the quantisation settings and the quantiser's source code."""
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(precision.__file__)]
    return _hash_buffers([weights, repr(settings).encode(), *(source.read_bytes() for source in sources)])


def read_entry(key: str) -> dict[int, QuantisedWeight] | None:
    """Return the cached weights for `key` by layer index, or None if the file is missing or corrupt."""
    try:
        path = _get_entry_path(key)
        with safetensors.safe_open(path, "numpy") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            if file.metadata() != {"checksum": _compute_checksum(key, tensors)}:
                return None
    except (OSError, safetensors.SafetensorError):
        return None
    with suppress(OSError):
        os.utime(path)  # for LRU eviction
    weights = {}
    for index in {int(name.partition(".")[0]) for name in tensors}:
        bits, *arrays = (tensors[f"{index}.{field}"] for field in FIELD_NAMES)
        weights[index] = QuantisedWeight(bits.item(), *arrays)
    return weights


def write_entry(key: str, weights: dict[int, QuantisedWeight]) -> None:
    """Atomically write `weights` to the cache file for `key`. On failure log a warning: the next load recalibrates."""
    tensors = {
        f"{index}.{field}": np.ascontiguousarray(getattr(weight, field))
        for index, weight in weights.items()
        for field in FIELD_NAMES
    }
    try:
        path = _get_entry_path(key)
        with replace_file(path, private=True) as temporary:
            safetensors.numpy.save_file(tensors, temporary, {"checksum": _compute_checksum(key, tensors)})
    except (OSError, safetensors.SafetensorError) as error:
        log.warning("cannot cache the quantised weights (%s): set MINIGPT_CACHE to a writable directory", error)
        return
    with suppress(OSError):  # another process may be evicting too
        _evict_entries(newest=path)


def _get_entry_path(key: str) -> Path:
    return get_cache_directory("quantised") / f"{key}.safetensors"


def _hash_buffers(buffers: Iterable[Array | bytes]) -> str:
    hasher = xxhash.xxh3_128()
    for buffer in buffers:
        hasher.update(buffer if isinstance(buffer, bytes) else buffer.view(np.uint8).data)
    return hasher.hexdigest()


def _compute_checksum(key: str, tensors: dict[str, Array]) -> str:
    """Compute the checksum of `key` and `tensors`. Including `key` makes a renamed file fail validation."""
    names = sorted(tensors)
    layout = [(name, tensors[name].dtype.name, tensors[name].shape) for name in names]
    return _hash_buffers([repr((key, layout)).encode(), *(tensors[name] for name in names)])


def _evict_entries(newest: Path) -> None:
    stats = {path: path.stat() for path in newest.parent.glob("*.safetensors") if path != newest}
    total_bytes = newest.stat().st_size
    for file_count, path in enumerate(sorted(stats, key=lambda path: -stats[path].st_mtime), start=2):
        total_bytes += stats[path].st_size
        if total_bytes > MAX_BYTES or file_count > MAX_FILES:
            path.unlink()

"""An in-memory cache of a model's quantised parameters, invalidated when its weights change."""

import os
import threading
import weakref
from collections.abc import Callable

import numpy as np

from minigpt.model.buffer import ParamBuffer
from minigpt.model.params import Params
from minigpt.ops.backend import Backend

CHECKSUM_SAMPLE_COUNT = 4096


class QuantisedParamsCache:
    def __init__(self, ops: Backend, weights: ParamBuffer) -> None:
        self._ops, self._weights = ops, weights
        self._entries: dict[str, tuple[tuple[int, bytes], Params]] = {}
        self._lock = threading.Lock()
        _instances.add(self)

    def get_params(self, precision: str, quantise: Callable[[], Params]) -> Params:
        """Return the cached parameters for `precision`. On a cache miss or a stale entry, call `quantise`."""
        with self._lock:
            version = self._get_weights_version()
            if precision not in self._entries or self._entries[precision][0] != version:
                self._entries.pop(precision, None)  # free the stale copy first
                self._entries[precision] = version, quantise()
                self._set_weights_read_only()
            return self._entries[precision][1]

    def clear_entries(self) -> None:
        with self._lock:
            self._entries.clear()

    def _get_weights_version(self) -> tuple[int, bytes]:
        """Return `weights.version` and a strided sample of the weights. A full hash would cost ten decode steps."""
        flat = self._weights.flat
        return self._weights.version, self._ops.to_numpy(flat[:: len(flat) // CHECKSUM_SAMPLE_COUNT | 1]).tobytes()

    def _set_weights_read_only(self) -> None:
        """Set the weights read-only outside training and `editing()`: the strided sample could miss a mutation."""
        for array in [*self._weights.named.values(), self._weights.params.lm_head.weight]:
            if isinstance(array, np.ndarray):
                array.flags.writeable = False


_instances: weakref.WeakSet[QuantisedParamsCache] = weakref.WeakSet()


def _reset_locks() -> None:
    """Replace each cache's lock after a fork: an inherited held lock would deadlock the child."""
    for cache in _instances:
        cache._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)

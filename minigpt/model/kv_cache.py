"""The KV cache: the keys and values of earlier tokens never change, so generation computes them only once."""

import mmap
from collections.abc import Container

import numpy as np
from numpy.typing import DTypeLike

from minigpt.model.config import Config
from minigpt.ops.arrays import Array
from minigpt.ops.attention import new_cache, update_cache
from minigpt.ops.backend import Backend


class KVCache:
    """One array per layer, with `slot_count` slots that each store a sequence of up to `capacity` tokens.

    The memory layout is backend-specific. `host_layers` use the reference layout, which `update_layer` requires.
    """

    def __init__(
        self,
        ops: Backend,
        config: Config,
        slot_count: int,
        capacity: int,
        dtype: DTypeLike,
        host_layers: Container[int] = (),
    ) -> None:
        self.slot_count = slot_count
        self.layers: list[Array] = []
        for layer in range(config.n_layer):
            allocate = new_cache if layer in host_layers else ops.new_cache
            self.layers.append(allocate(slot_count, config.n_head, capacity, config.head_size, dtype))

    def update_layer(self, layer: int, slot: int, start: int, k: Array, v: Array) -> tuple[Array, Array]:
        """Store `k` and `v` from position `start` in a host `layer`, and return all keys and values of `slot`."""
        return update_cache(self.layers[layer], slot, start, k, v)

    def disable_huge_pages(self) -> None:
        """Reallocate an empty cache, so that its resident memory grows with the tokens that are stored.

        NumPy requests 2 MB pages for large arrays. With those, a slot's first token makes the whole slot resident.
        """
        for index, layer in enumerate(self.layers):
            if isinstance(layer, np.ndarray):
                memory = mmap.mmap(-1, layer.nbytes, access=mmap.ACCESS_COPY)
                self.layers[index] = np.frombuffer(memory, layer.dtype).reshape(layer.shape)

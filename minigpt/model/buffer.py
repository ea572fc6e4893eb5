"""All parameters in one flat array, so that Adam, gradient clipping and the all-reduce are each a single pass."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from minigpt.model.config import Config
from minigpt.model.params import Params, build_params, map_linears
from minigpt.ops.arrays import Array, Linear
from minigpt.ops.backend import Backend

ALIGNMENT = 16  # each parameter starts on a cache line; the padding holds zeros


class ParameterSpec(NamedTuple):
    shape: tuple[int, ...]
    mean: float
    std: float


def list_parameters(config: Config) -> dict[str, ParameterSpec]:
    """Return the shape and initialisation of each parameter of `config` by name, without allocating arrays."""
    specs = {}

    def record_spec(name: str, shape: tuple[int, ...], mean: float = 0, std: float = 0) -> Array:
        specs[name] = ParameterSpec(shape, mean, std)
        return np.empty(0)

    build_params(config, record_spec)
    return specs


def generalise_name(name: str) -> str:
    """Replace the layer index in the parameter name `name` with `*`."""
    return re.sub(r"^h\.\d+", "h.*", name)


def assemble_params(config: Config, named: dict[str, Array]) -> Params:
    """Build the parameter tree of `config` from `named`, a mapping from parameter name to array."""
    return build_params(config, lambda name, shape, mean=0, std=0: named[name])


class ParamBuffer:
    """Zero-initialised parameters or gradients, as three views of one allocation: `flat`, `named` and `params`.

    A gradient buffer allocates no storage for the parameters whose names are in `frozen`.
    """

    def __init__(self, ops: Backend, config: Config, dtype: DTypeLike, frozen: Collection[str] = ()) -> None:
        all_specs = list_parameters(config)
        self._ops = ops
        self._specs = {name: spec for name, spec in all_specs.items() if name not in frozen}
        self.spans: dict[str, slice] = {}  # of each parameter in `flat`, with its padding
        self.decayed_count = 0  # matrices come first, so weight decay applies to flat[:decayed_count]
        size = 0
        for name, spec in sorted(self._specs.items(), key=lambda item: len(item[1].shape) < 2):
            self.spans[name] = slice(size, size + math.ceil(math.prod(spec.shape) / ALIGNMENT) * ALIGNMENT)
            size = self.spans[name].stop
            if len(spec.shape) >= 2:
                self.decayed_count = size
        self.flat = ops.zeros(size, dtype)
        self.named = self._create_views(self.flat)
        self.params = self._assemble_params(config, {name: all_specs[name].shape for name in frozen})
        self.version = 0  # incremented by every update, which invalidates the quantised copies

    @contextmanager
    def editing(self) -> Iterator[dict[str, Array]]:
        """Yield the parameters by name as NumPy arrays to edit in place, on any backend and in any precision."""
        host_flat = self._ops.to_numpy(self.flat)
        try:
            yield self._create_views(host_flat)
        finally:
            self.version += 1
            if host_flat is not self.flat:
                self.flat[...] = self._ops.from_numpy(host_flat)

    def initialise_params(self, seed: int | None, gain: float = 1, names: Collection[str] | None = None) -> None:
        """Sample the parameters in `names` (all if None) from their normal distributions, with `std` × `gain`."""
        rng = np.random.default_rng(seed)
        with self.editing() as named:
            for name, (shape, mean, std) in self._specs.items():
                if names is None or name in names:
                    named[name][...] = mean + gain * std * rng.standard_normal(shape, np.float32)

    def _create_views(self, flat: Array) -> dict[str, Array]:
        return {
            name: flat[self.spans[name]][: math.prod(spec.shape)].reshape(spec.shape)
            for name, spec in self._specs.items()
        }

    def _assemble_params(self, config: Config, frozen_shapes: dict[str, tuple[int, ...]]) -> Params:
        """Build the parameter tree. A linear weight in `frozen_shapes` is None, so the backward skips its matmul.

        All other frozen parameters share one scratch array that is never read, so no backward needs a special case.
        """
        if not frozen_shapes:
            return assemble_params(config, self.named)
        scratch = self._ops.zeros(max(map(math.prod, frozen_shapes.values())), self.flat.dtype)
        scratch_views = {name: scratch[: math.prod(shape)].reshape(shape) for name, shape in frozen_shapes.items()}
        scratch_owner = scratch[:1].base  # a view's base is the array that owns the memory

        def drop_frozen_weight(layer: Linear) -> Linear:
            return layer._replace(weight=None) if layer.weight.base is scratch_owner else layer

        return map_linears(drop_frozen_weight, assemble_params(config, self.named | scratch_views))

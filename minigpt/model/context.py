"""The context of a forward pass: the backend, the config, the hooks and the dropout state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from minigpt.model.config import Config
from minigpt.model.hooks import Hooks
from minigpt.ops.arrays import Array, Linear
from minigpt.ops.backend import Backend


class DropoutState(NamedTuple):
    """The RNG key and the token offset that determine one training step's dropout masks."""

    key: int
    first_token: int = 0  # this pass's offset in the step's tokens, so the masks do not depend on how it is split


@dataclass(frozen=True)
class ForwardContext:
    ops: Backend
    config: Config
    requires_grad: bool = False  # whether a backward pass follows
    dropout: DropoutState | None = None  # None disables dropout
    operand_dtype: DTypeLike = np.float32  # what attention's matrix products may round their operands to
    is_stock: bool = False  # whether the code is unedited GPT-2, whose last block may drop tokens that need no logits
    hooks: Hooks | None = None  # may read and replace named activations
    linear_hook: Callable[[Array, Linear], None] | None = None  # reads each linear layer's input, for calibration

    def hook(self, name: str, layer: int | None, x: Array) -> Array:
        """Return `x`, or its replacement from a hook on the activation `name` of `layer`: see hooks.py."""
        return x if self.hooks is None else self.hooks.apply_hooks(name, layer, x)

    def linear(self, x: Array, params: Linear) -> Array:
        """Return `ops.linear(x, params)`. Quantisation intercepts this call to calibrate each layer."""
        if self.linear_hook is not None:
            self.linear_hook(x, params)
        return self.ops.linear(x, params)

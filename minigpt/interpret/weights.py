"""Statistics of weight matrices: histograms and moving averages."""

import numpy as np

from minigpt.api import Model
from minigpt.errors import MiniGPTError
from minigpt.ops.arrays import Array
from minigpt.validation import validate_integer


def weight_matrix(model: Model, name: str) -> Array:
    """Return a 2-D copy of the parameter `name`, such as "h.0.attn.c_attn.weight". The suffix ".weight" is optional."""
    parameters = model.weights.named
    parameter = parameters.get(name, parameters.get(f"{name}.weight"))
    if parameter is None:
        raise MiniGPTError(
            f"no parameter is named {name!r}: expected wte, wpe, ln_f or h.LAYER.NAME, with LAYER from 0 to "
            f"{model.config.n_layer - 1} and NAME one of ln_1, attn.c_attn, attn.c_proj, ln_2, mlp.c_fc, mlp.c_proj"
        )
    return np.array(model.ops.to_numpy(parameter), ndmin=2)


def moving_average(matrix: Array, window: int = 64) -> Array:
    """Return the mean of every `window` × `window` patch.  (R, C) -> (R - window + 1, C - window + 1)

    Along an axis shorter than `window`, the patch spans the axis.
    """
    validate_integer("window", window, minimum=1)
    for _ in range(2):  # the filter is separable: apply it to axis 0, transpose, and repeat
        width = min(window, len(matrix))
        prefix_sums = np.pad(matrix, [(1, 0), (0, 0)]).cumsum(axis=0, dtype=np.float64)
        matrix = ((prefix_sums[width:] - prefix_sums[:-width]) / width).astype(matrix.dtype).T
    return matrix


def histogram(matrix: Array, bins: int = 21) -> tuple[Array, Array]:
    """Count the values of `matrix` in `bins` equal-width bins over its range.  -> counts (bins,), edges (bins + 1,)"""
    if not np.isfinite(matrix).all():
        raise MiniGPTError("matrix is not finite: the model's weights contain NaN or infinity")
    return np.histogram(matrix, validate_integer("bins", bins, minimum=1))

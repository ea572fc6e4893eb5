"""Run a model on calibration text, and quantise each linear layer from the inputs that a hook records.

Only one layer's inputs are retained at a time, so their peak memory is independent of the layer count.
"""

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.model.batch import create_batch
from minigpt.model.config import Config
from minigpt.model.context import ForwardContext
from minigpt.model.forward import compute_hidden_states
from minigpt.model.params import Params, list_linears
from minigpt.ops.arrays import Array, Linear
from minigpt.ops.backend import Backend
from minigpt.ops.precision import QuantisedWeight
from minigpt.precision import QuantisationConfig
from minigpt.progress import create_progress_bar
from minigpt.quantisation.matrix import quantise_matrix


def check_finite_values(x: Array, description: str) -> None:
    if not np.isfinite([x.min(), x.max()]).all():
        raise MiniGPTError(f"cannot calibrate this model: its {description} contain NaN or infinity")


def calibrate_model(
    ops: Backend, config: Config, params: Params, windows: Array, quantisation: QuantisationConfig
) -> dict[int, QuantisedWeight]:
    """Return the quantised weight of each layer that runs on the (B, T) `windows`, by its index in `list_linears`."""
    layer_indices = {id(layer.weight): index for index, layer in enumerate(list_linears(params))}
    weights: dict[int, QuantisedWeight] = {}
    bar = create_progress_bar("2 of 2: quantising matrix")
    task = bar.add_task("", total=len(layer_indices))

    def quantise_layer(x: Array, layer: Linear) -> None:
        index = layer_indices.get(id(layer.weight))
        if index is None or index in weights:
            return
        window_count = len(windows) if len(x) == windows.size else 1  # an edited model may run a layer on some tokens
        inputs = ops.to_numpy(x).reshape(window_count, -1, x.shape[-1])
        check_finite_values(inputs, "activations")
        bits, smoothing = quantisation.lm_head if layer is params.lm_head else quantisation.blocks
        weights[index] = quantise_matrix(ops.to_numpy(layer.weight), inputs, bits, smoothing)
        bar.advance(task)

    ctx = ForwardContext(ops, config, linear_hook=quantise_layer)
    with bar:
        hidden, _ = compute_hidden_states(ctx, params, create_batch(ops, windows))
        quantise_layer(hidden, params.lm_head)  # the logits themselves are not needed
    return weights

"""Record a forward pass's activations by name."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from minigpt.model.batch import create_batch, split_range
from minigpt.model.context import ForwardContext
from minigpt.model.forward import compute_hidden_states
from minigpt.model.hooks import Hooks, match_activation_names
from minigpt.model.params import Params
from minigpt.ops.arrays import Array


def record_activations(
    ctx: ForwardContext, params: Params, ids: Array, patterns: str | Iterable[str]
) -> dict[str, Array]:
    """Return the activations of the (B, T) `ids` whose names match the glob `patterns`."""
    matches = match_activation_names(ctx.config, patterns)
    passes: dict[str, dict[int, Array]] = {name: {} for names in matches.values() for name in names}
    if "ln_final" not in passes:  # stop after the last block that is needed
        depth = max((int(name.split(".")[1]) + 1 for name in passes if name.startswith("blocks.")), default=0)
        params = params._replace(blocks=params.blocks[:depth])
    for rows in split_range(len(ids), ctx.ops.tokens_per_pass // ids.shape[1]):

        def store_activation(name: str, x: Array, first_row: int = rows.start) -> None:
            passes[name][first_row] = x

        hooks = Hooks(dict.fromkeys(matches, store_activation), ctx.ops, ctx.config)
        compute_hidden_states(replace(ctx, hooks=hooks), params, create_batch(ctx.ops, ids[rows]))
    return {
        name: arrays[0] if len(ids) == 1 else np.concatenate(list(arrays.values()))
        for name, arrays in passes.items()
        if arrays  # an edited model may lack an activation that a wildcard matches
    }

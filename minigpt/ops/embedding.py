"""Embedding: map each token id, or each position, to a learned vector."""

import numpy as np

from minigpt.ops.arrays import Array


def embedding(ids: Array, table: Array) -> Array:
    """Look up the row of `table` for each id in `ids`.  (...), (V, C) -> (..., C)"""
    return table[ids]


def embedding_backward(d_out: Array, ids: Array, d_table: Array) -> None:
    """Scatter-add each row of `d_out` into `d_table`, at its index in `ids`."""
    np.add.at(d_table, ids, d_out)  # d_table[ids] += d_out would count a repeated id only once

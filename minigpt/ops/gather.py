"""Gather: select rows of an activation by index, such as those of the tokens that need logits."""

import numpy as np

from minigpt.ops.arrays import Array


def gather(x: Array, indices: Array) -> Array:
    """y_s = x[indices_s].  (N, C), (S,) -> (S, C)"""
    return x[indices]


def gather_backward(d_out: Array, x: Array, indices: Array) -> Array:
    """Scatter `d_out` to the rows at `indices`. All other rows are zero.  (S, C) -> (N, C)"""
    d_x = np.zeros_like(x)
    np.add.at(d_x, indices, d_out)
    return d_x

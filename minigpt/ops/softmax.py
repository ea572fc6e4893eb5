"""Softmax: map any scores to probabilities that sum to one. Attention and sampling both use it."""

import numpy as np

from minigpt.ops.arrays import Array


def softmax(scores: Array) -> Array:
    """p_i = exp(s_i) / Σ_j exp(s_j).  (..., S) -> (..., S)"""
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))  # the shift leaves p unchanged, and avoids overflow
    return weights / weights.sum(axis=-1, keepdims=True)


def softmax_backward(d_probs: Array, probs: Array) -> Array:
    """The Jacobian is diag(p) - p pᵀ, so ds_i = p_i (dp_i - Σ_j p_j dp_j)."""
    return probs * (d_probs - (d_probs * probs).sum(axis=-1, keepdims=True))

"""Layer normalisation: standardise each token's vector to mean 0 and variance 1, then apply a learned gain and bias."""

import numpy as np

from minigpt.ops.arrays import Array, Norm, flatten_tokens


def standardise(x: Array, epsilon: float) -> tuple[Array, Array]:
    """z = (x - mean) / σ over the channels, and σ.  (..., C) -> (..., C), (..., 1)"""
    C = x.shape[-1]
    centred = x - x.sum(axis=-1, keepdims=True) / C
    sigma = np.sqrt((centred * centred).sum(axis=-1, keepdims=True) / C + epsilon)
    return centred / sigma, sigma


def layer_norm(x: Array, norm: Norm, epsilon: float) -> Array:
    """y = z · gain + bias.  (..., C) -> (..., C)"""
    z, _ = standardise(x, epsilon)
    return z * norm.gain + norm.bias


def layer_norm_backward(d_out: Array, x: Array, norm: Norm, epsilon: float, grads: Norm) -> Array:
    """z is invariant to a shift or a scaling of x, so dx = (dz - mean(dz) - z · mean(dz · z)) / σ."""
    z, sigma = standardise(x, epsilon)
    grads.gain[:] += flatten_tokens(d_out * z).sum(axis=0)
    grads.bias[:] += flatten_tokens(d_out).sum(axis=0)
    d_z = d_out * norm.gain
    return (d_z - d_z.mean(axis=-1, keepdims=True) - z * (d_z * z).mean(axis=-1, keepdims=True)) / sigma

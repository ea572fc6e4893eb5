"""The linear layer: every output is a weighted sum of all inputs. It dominates parameter count and FLOPs."""

from minigpt.ops.arrays import Array, Linear, flatten_tokens
from minigpt.ops.precision import match_precision


def linear(x: Array, layer: Linear) -> Array:
    """y = x W + b.  (..., inputs) -> (..., outputs)"""
    out = flatten_tokens(x) @ layer.weight
    if layer.bias is not None:
        out += layer.bias
    return out.reshape(*x.shape[:-1], -1)


def linear_backward(d_out: Array, x: Array, layer: Linear, grads: Linear) -> Array:
    """dW = xᵀ dy, db = Σ dy and dx = dy Wᵀ. `grads.weight` is None for a frozen weight."""
    d_rows = flatten_tokens(d_out)
    if grads.weight is not None:
        grads.weight[:] += flatten_tokens(x).T @ match_precision(layer.weight, d_rows)
    if grads.bias is not None:
        grads.bias[:] += d_rows.sum(axis=0)
    return (d_rows @ layer.weight.T).reshape(x.shape)

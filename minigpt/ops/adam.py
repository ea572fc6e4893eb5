"""AdamW: scale each parameter's update by running estimates of its gradient's first and second moments."""

from typing import NamedTuple

import numpy as np

from minigpt.ops.arrays import Array


class AdamStep(NamedTuple):
    number: int  # counted from 1
    learning_rate: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    grad_scale: float  # below 1 when the gradient is clipped


def squared_norm(grads: Array) -> float:
    """Σ g², accumulated in float64, for gradient clipping.  (P,) -> scalar"""
    return float(np.einsum("i,i->", grads, grads, dtype=np.float64))


def adamw(params: Array, grads: Array, mean: Array, mean_square: Array, step: AdamStep) -> None:
    """p -= rate · (m / (√v + ε) + decay · p), where m and v are moving averages of g and g².  All (P,), in place.

    `grads` is reset to zero, in order to accumulate the next step's gradient.
    """
    g = grads * step.grad_scale
    mean += (1 - step.beta1) * (g - mean)
    mean_square += (1 - step.beta2) * (g * g - mean_square)
    m = mean / (1 - step.beta1**step.number)  # bias correction: both averages start at 0
    v = mean_square / (1 - step.beta2**step.number)
    params -= step.learning_rate * (m / (np.sqrt(v) + step.epsilon) + step.weight_decay * params)
    grads[:] = 0

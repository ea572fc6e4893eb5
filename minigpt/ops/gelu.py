"""GELU: the nonlinearity between two linear layers, without which they would compose to one linear map."""

import math

import numpy as np

from minigpt.ops.arrays import Array

SQRT_2_OVER_PI, CUBIC_COEFFICIENT = math.sqrt(2 / math.pi), 0.044715
SATURATION = 10  # beyond ±10 the gate is exactly 0 or 1, even in float64


def gate(x: Array) -> Array:
    """g = (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2, which approximates the standard normal CDF.  (...) -> (...)"""
    x = np.clip(x, -SATURATION, SATURATION)  # so that x³ cannot overflow
    return 0.5 * (1 + np.tanh(SQRT_2_OVER_PI * (x + CUBIC_COEFFICIENT * x * x * x)))


def gelu(x: Array) -> Array:
    """y = x · g(x), which tends to x as x → ∞ and to 0 as x → -∞.  (...) -> (...)"""
    return x * gate(x)


def gelu_backward(d_out: Array, x: Array) -> Array:
    """dy/dx = g + x · g' by the product rule, where g' = 2 g (1 - g) · √(2/π) (1 + 3 · 0.044715 x²)."""
    x = np.clip(x, -SATURATION, SATURATION)  # an overflow of x² would give 0 · ∞ = NaN
    g = gate(x)
    return d_out * (g + x * 2 * g * (1 - g) * SQRT_2_OVER_PI * (1 + 3 * CUBIC_COEFFICIENT * x * x))

"""Quantise one weight matrix, given samples of its inputs.

The objective is the error of the product x W, not of W. So the means, which can be restored exactly, are subtracted
first; then the channels are rescaled between inputs and weights, as in SmoothQuant; and only then is W rounded.
"""

import numpy as np

from minigpt.ops.arrays import Array, flatten_tokens
from minigpt.ops.precision import BFLOAT16, GROUP_SIZE, QuantisedWeight
from minigpt.quantisation.rounding import compute_median_variance, round_to_codes

VARIANCE_FLOOR = 0.02  # as a fraction of the median: a channel that is constant in the samples may vary on other text
FIRST_TOKEN_WEIGHT = 0.3  # in the Hessian, against 1 for all other tokens together, since they all attend to it


def compute_std(variance: Array) -> Array:
    """Return sqrt(`variance` + VARIANCE_FLOOR × median variance) per channel, to avoid division by zero."""
    return np.sqrt(variance + VARIANCE_FLOOR * compute_median_variance(variance))


def quantise_matrix(weight: Array, x: Array, bits: int, smoothing: float = 0.5) -> QuantisedWeight:
    """Quantise the (inputs, outputs) `weight` to `bits` bits, calibrated on its (B, T, inputs) activations `x`.

    The rounding error is proportional to the largest value in a group. `smoothing` is the exponent with which the
    inputs' outlier channels migrate into the weights: 0.5 if both have equal bits, and less if the weights have fewer.
    """
    later_tokens = x[:, 1:] if x.shape[1] > 1 else x  # a window's first token has outlier activations
    input_mean = later_tokens.mean(axis=(0, 1), dtype=np.float64).astype(np.float32)
    z = flatten_tokens(later_tokens - input_mean)
    weight_mean = weight.mean(axis=1)
    residual = np.subtract(weight, weight_mean[:, None], order="C")

    smoothing_scale = np.sqrt(compute_std(residual.var(axis=1))) / compute_std(z.var(axis=0)) ** smoothing
    z *= smoothing_scale
    residual /= smoothing_scale[:, None]

    if bits == 16:
        codes = residual.astype(BFLOAT16)
        scales = np.ones((-(-len(weight) // GROUP_SIZE), weight.shape[1]), np.float32)
    else:
        first_token = (x[:, 0].mean(axis=0) - input_mean) * smoothing_scale
        hessian = z.T @ z / len(z) + FIRST_TOKEN_WEIGHT * np.outer(first_token, first_token)
        codes, scales = round_to_codes(residual, hessian, bits)
    offset = input_mean @ weight
    return QuantisedWeight(bits, codes, scales, input_mean, smoothing_scale, weight_mean / smoothing_scale, offset)

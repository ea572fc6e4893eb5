"""Low-precision weights. Each type defines `x @ weight`, so `linear` accepts it like a plain array.

This module defines those matrix products. minigpt/quantisation/ computes their codes, scales and offsets.
"""

from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

from minigpt.ops.arrays import Array, Matrix

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)  # float32's sign and exponent, with 7 bits of mantissa
GROUP_SIZE = 128  # adjacent input channels that share one scale


def round_to_bfloat16(x: Array) -> Array:
    """Round `x` to the nearest bfloat16, ties to even, and return it in the dtype of `x`."""
    return x.astype(np.float32, copy=False).astype(BFLOAT16).astype(x.dtype)


def round_to_int8(x: Array) -> Array:
    """Round `x` to 255 evenly spaced levels, with one scale per GROUP_SIZE channels of each row.

    The range also covers the sum of each pair, since many processors sum pairs of products in a 16-bit accumulator.
    """
    rounded = np.empty_like(x)
    for start in range(0, x.shape[-1], GROUP_SIZE):
        group = x[:, start : start + GROUP_SIZE]
        pair_sums = np.add.reduceat(group, range(0, group.shape[1], 2), axis=1)
        scale = np.abs(np.hstack([group, pair_sums])).max(axis=1, keepdims=True, initial=1e-30) / 127
        rounded[:, start : start + GROUP_SIZE] = np.rint(group * (1 / scale)) * scale
    return rounded


@dataclass(frozen=True, eq=False)
class MixedPrecisionWeight:
    """For training in bfloat16: the master weight stays in float32, and each product rounds both of its operands."""

    master: Array
    __array_ufunc__ = None  # makes NumPy delegate `x @ self` to __rmatmul__

    def __rmatmul__(self, x: Array) -> Array:
        return round_to_bfloat16(x) @ round_to_bfloat16(self.master)

    @property
    def T(self) -> "MixedPrecisionWeight":
        return MixedPrecisionWeight(self.master.T)


def match_precision(weight: Matrix, operand: Array) -> Matrix:
    """Return `operand`, wrapped to multiply in mixed precision if `weight` does."""
    return MixedPrecisionWeight(operand) if isinstance(weight, MixedPrecisionWeight) else operand


@dataclass(frozen=True, eq=False)
class QuantisedWeight:
    """For inference: x W ≈ round(z) (codes · scales) + z · weight_mean + offset.

    Here z = (x - input_mean) · smoothing_scale. Both means are subtracted before rounding and restored exactly, so the
    codes need to represent only the residual.
    """

    bits: int  # 16, 8 or 4
    codes: Array  # (inputs, outputs): bfloat16, or int8 in ±127 or in -8..7
    scales: Array  # (groups, outputs): float32 that bfloat16 represents exactly; unused for 16 bits
    input_mean: Array  # (inputs,)
    smoothing_scale: Array  # (inputs,)
    weight_mean: Array  # (inputs,): the mean of the weight's columns
    offset: Array  # (outputs,): input_mean @ W
    __array_ufunc__ = None

    @cached_property
    def dequantised(self) -> Array:
        """The float32 matrix that the codes represent."""
        if self.bits == 16:
            return self.codes.astype(np.float32)
        return self.codes * self.scales.repeat(GROUP_SIZE, axis=0)[: len(self.codes)]

    def __rmatmul__(self, x: Array) -> Array:
        z = (x - self.input_mean) * self.smoothing_scale
        rounded = round_to_bfloat16(z) if self.bits == 16 else round_to_int8(z)
        return rounded @ self.dequantised + (z @ self.weight_mean)[:, None] + self.offset


@dataclass(frozen=True, eq=False)
class RescoredWeight:
    """For the LM head: a quantised weight computes all logits, and the `top_k` largest are recomputed exactly."""

    quantised: QuantisedWeight
    exact: Array  # (C, V): the transpose of the token embedding table
    top_k: int
    __array_ufunc__ = None

    def __rmatmul__(self, x: Array) -> Array:
        logits = x @ self.quantised
        k = min(self.top_k, logits.shape[-1])
        for vector, row in zip(x, logits, strict=True):
            top_ids = np.flatnonzero(row >= np.partition(row, -k)[-k])
            row[top_ids] = self.exact.T[top_ids] @ vector
        return logits

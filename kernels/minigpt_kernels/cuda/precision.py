"""The quantised weights of minigpt/ops/precision.py, in the GPU's layout."""

from typing import NamedTuple

import numpy as np

from minigpt.ops.arrays import Matrix
from minigpt.ops.precision import QuantisedWeight, RescoredWeight
from minigpt_kernels.cuda.device import BFLOAT16, Array, copy_to_device
from minigpt_kernels.cuda.launch import ceil_div


class PackedWeight(NamedTuple):
    """A 16-bit QuantisedWeight on the GPU."""

    codes: Array  # (outputs, inputs), both padded with zeros
    input_mean: Array
    smoothing_scale: Array
    weight_mean: Array
    offset: Array


def pad_size(size: int) -> int:
    """Return `size` if divisible by 8, as cuBLAS's fast bfloat16 kernels need. Otherwise pad to a multiple of 64."""
    return size if size % 8 == 0 else 64 * ceil_div(size, 64)


def pack_weight(matrix: Matrix) -> Matrix:
    if not isinstance(matrix, QuantisedWeight | RescoredWeight):
        return matrix
    if isinstance(matrix, RescoredWeight) or matrix.bits != 16:
        raise TypeError("the GPU kernels support float32 and bfloat16 weights, not int8 or int4")
    input_size, output_size = matrix.codes.shape
    codes = np.zeros((pad_size(output_size), pad_size(input_size)), BFLOAT16)
    codes[:output_size, :input_size] = matrix.codes.T.view(BFLOAT16)
    vectors = matrix.input_mean, matrix.smoothing_scale, matrix.weight_mean, matrix.offset
    return PackedWeight(copy_to_device(codes), *(copy_to_device(np.asarray(vector, np.float32)) for vector in vectors))

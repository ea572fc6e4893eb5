"""Weight packing: convert a quantised matrix to the micro-kernel's panel layout, once per model. Memory-bound."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numba import types

from minigpt.ops.arrays import Array, Matrix
from minigpt.ops.precision import BFLOAT16, GROUP_SIZE, QuantisedWeight, RescoredWeight
from minigpt_kernels.cpu.launch import Kernel, ceil_div
from minigpt_kernels.cpu.memory import as_float32, zeros
from minigpt_kernels.cpu.microkernel import FORMATS
from minigpt_kernels.cpu.pointers import Ints, Pointer, min_int
from minigpt_kernels.cpu.target import PANEL_WIDTH

Bytes = Annotated[Any, Pointer(types.int8)]
Halves = Annotated[Any, Pointer(types.uint16)]


@dataclass(frozen=True, eq=False)
class PackedWeight:
    bits: int
    shape: tuple[int, int]
    words: Array  # (panels, groups, words): a group is its packed codes, then for integers PANEL_WIDTH scales
    input_mean: Array
    smoothing_scale: Array
    weight_mean: Array
    offset: Array


@dataclass(frozen=True, eq=False)
class PackedRescoredWeight:
    quantised: PackedWeight
    table: Array  # (V, C)
    top_k: int


def pack_weight(matrix: Matrix) -> Matrix:
    """Convert a quantised `matrix` to the panel layout. Any other `matrix` is returned unchanged."""
    match matrix:
        case RescoredWeight():
            return PackedRescoredWeight(pack_weight(matrix.quantised), as_float32(matrix.exact.T), matrix.top_k)
        case QuantisedWeight():
            vectors = map(as_float32, (matrix.input_mean, matrix.smoothing_scale, matrix.weight_mean, matrix.offset))
            words = _pack_words(matrix.bits, matrix.codes, matrix.scales)
            return PackedWeight(matrix.bits, matrix.codes.shape, words, *vectors)
    return matrix


@Kernel
def _interleave_codes(
    panel: int, scratch: Ints, words: Ints, group_words: int, int8_codes: Bytes, bfloat16_codes: Halves,
    depth: int, column_count: int, bits: int, per_dot: int, zero_point: int,
) -> None:
    """Write each code of one panel at the bit offset where `microkernel._extract_subword` reads it."""
    values_per_word, group_count = 32 // bits, (depth + GROUP_SIZE - 1) // GROUP_SIZE
    for k in range(depth):
        group = words + (panel * group_count + k // GROUP_SIZE) * group_words
        destination = group + k % GROUP_SIZE // values_per_word * PANEL_WIDTH
        subword, element = k % values_per_word // per_dot, k % per_dot
        shift, first = element * (32 // per_dot) + subword * bits, k * column_count + panel * PANEL_WIDTH
        for j in range(min_int(PANEL_WIDTH, column_count - panel * PANEL_WIDTH)):
            if bits == 16:
                code = np.int32(bfloat16_codes[first + j])
            else:
                code = np.int32((int8_codes[first + j] + zero_point) & 0xFF)
            destination[j] |= code << shift


def _pack_words(bits: int, codes: Array, scales: Array) -> Array:
    fmt, (depth, column_count) = FORMATS[bits], codes.shape
    group_count = ceil_div(depth, GROUP_SIZE)
    panel_count = ceil_div(column_count, PANEL_WIDTH)
    code_words = GROUP_SIZE // fmt.values_per_word * PANEL_WIDTH
    words = zeros((panel_count, group_count, code_words + (0 if bits == 16 else PANEL_WIDTH // 2)), np.uint32)
    codes = np.ascontiguousarray(codes).view(np.uint16 if bits == 16 else np.int8)
    _interleave_codes(
        panel_count, words, words.shape[2], codes, codes, depth, column_count, bits, fmt.per_dot, fmt.zero_point
    )
    if bits < 16:
        padded_scales = np.pad(scales, [(0, 0), (0, -column_count % PANEL_WIDTH)])
        packed_scales = words[:, :, code_words:].view(BFLOAT16)
        packed_scales[...] = padded_scales.reshape(group_count, panel_count, PANEL_WIDTH).swapaxes(0, 1)
    return words

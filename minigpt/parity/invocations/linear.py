"""Invocations of the linear layer, with every matrix type in ops/precision.py."""

import math
from dataclasses import replace

import numpy as np

from minigpt.ops.arrays import Array, Linear, Matrix
from minigpt.ops.precision import (
    BFLOAT16,
    GROUP_SIZE,
    MixedPrecisionWeight,
    QuantisedWeight,
    RescoredWeight,
    round_to_bfloat16,
)
from minigpt.parity.inputs import Access, InputFactory, Invocation
from minigpt.parity.invocations import get_leading_shape

MATRIX_BITS = {"bfloat16": 16, "int8": 8, "int4": 4}


def prepare_linear(
    factory: InputFactory,
    rows: int,
    inputs: int,
    outputs: int,
    *,
    batch: int | None = None,
    tied: bool = False,
    matrix: str = "plain",
    shortlist: int | None = None,
    values: str = "normal",
) -> Invocation:
    x = factory.sample_normal("x", (*get_leading_shape(rows, batch), inputs))
    flops, traffic = 2 * x.size * outputs, None
    if matrix in MATRIX_BITS:
        weight: Matrix = create_quantised_matrix(
            factory, inputs, outputs, MATRIX_BITS[matrix], saturated=values == "saturated"
        )
        if values == "saturated":  # each pair of products has maximum magnitude, and all rounding is exact
            ones = np.ones(inputs, np.float32)
            weight = replace(
                weight, scales=np.full_like(weight.scales, 2**-10), input_mean=0 * ones, smoothing_scale=ones
            )
            x = np.sign(x[..., :1]) * ones * (127 / 256)
        if values == "mean":  # the centred input is 0, so a group's range is 0
            x[..., 0, :] = weight.input_mean
        if shortlist:
            weight = RescoredWeight(weight, factory.add_normal("exact", (outputs, inputs), inputs**-0.5).T, shortlist)
        layer = Linear(factory.ops.pack(weight), None if tied or shortlist else factory.add_normal("bias", outputs))
        traffic = inputs * outputs * MATRIX_BITS[matrix] // 8 + x.nbytes + x.nbytes // inputs * outputs
    else:
        layer = create_layer(factory, "", inputs, outputs, tied, rounded=matrix == "rounded")
    backend_x = factory.add_input("x", x)
    return Invocation(
        lambda: {"out": factory.ops.linear(backend_x, layer)}, {"out": math.sqrt(inputs) + 1}, flops, traffic
    )


def prepare_linear_backward(
    factory: InputFactory,
    rows: int,
    inputs: int,
    outputs: int,
    *,
    batch: int | None = None,
    tied: bool = False,
    matrix: str = "plain",
    frozen: bool = False,
) -> Invocation:
    """Prepare the backward. With `frozen`, `grads.weight` is None."""
    leading_shape = get_leading_shape(rows, batch)
    x = factory.add_normal("x", (*leading_shape, inputs))
    d_out = factory.add_normal("d_out", (*leading_shape, outputs))
    row_count = math.prod(leading_shape)
    layer = create_layer(factory, "", inputs, outputs, tied, rounded=matrix == "rounded")
    d_weight = None if frozen else _create_weight(factory, "d_", inputs, outputs, tied, "updated")
    d_bias = None if tied else factory.add_normal("d_bias", outputs, access="updated")
    grads = Linear(d_weight, d_bias)
    scales = {"d_x": outputs / math.sqrt(inputs) + 1, "d_weight": row_count + 1, "d_bias": row_count + 1}
    return Invocation(
        lambda: {"d_x": factory.ops.linear_backward(d_out, x, layer, grads)}, scales, 4 * row_count * inputs * outputs
    )


def create_layer(
    factory: InputFactory,
    prefix: str,
    inputs: int,
    outputs: int,
    tied: bool,
    rounded: bool = False,
    access: Access = "read",
) -> Linear:
    """Create a Linear. With `tied`, the weight is a transposed view of an embedding table, and there is no bias."""
    weight = _create_weight(factory, prefix, inputs, outputs, tied, access)
    bias = None if tied else factory.add_normal(f"{prefix}bias", outputs, access=access)
    return Linear(factory.ops.pack(MixedPrecisionWeight(weight)) if rounded else weight, bias)


def _create_weight(factory: InputFactory, prefix: str, inputs: int, outputs: int, tied: bool, access: Access) -> Array:
    shape = (outputs, inputs) if tied else (inputs, outputs)
    weight = factory.add_normal(f"{prefix}weight", shape, inputs**-0.5, access)
    return weight.T if tied else weight


def create_quantised_matrix(
    factory: InputFactory, inputs: int, outputs: int, bits: int, saturated: bool
) -> QuantisedWeight:
    rng, std = factory.create_rng("codes"), inputs**-0.5
    min_code, max_code = (-8, 7) if bits == 4 else (-127, 127)
    if bits == 16:
        codes = factory.sample_normal("codes", (inputs, outputs), std).astype(BFLOAT16)
    elif saturated:
        codes = np.tile(rng.choice(np.array([min_code, max_code], np.int8), outputs), (inputs, 1))
    else:
        codes = rng.integers(min_code, max_code, (inputs, outputs), np.int8, endpoint=True)
    scales = rng.uniform(0.5, 2, (math.ceil(inputs / GROUP_SIZE), outputs)) * std / max_code
    return QuantisedWeight(
        bits,
        codes,
        scales=round_to_bfloat16(scales.astype(np.float32)),
        input_mean=factory.sample_normal("input_mean", inputs, 0.5),
        smoothing_scale=rng.uniform(0.5, 1.5, inputs).astype(np.float32),
        weight_mean=factory.sample_normal("weight_mean", inputs, std),
        offset=factory.sample_normal("offset", outputs),
    )

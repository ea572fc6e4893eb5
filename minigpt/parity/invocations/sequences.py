"""Invocations of operation sequences, which cover kernels that no single operation dispatches to."""

import numpy as np

from minigpt.ops.arrays import Array, Linear, Norm
from minigpt.ops.precision import BFLOAT16
from minigpt.parity.inputs import InputFactory, Invocation
from minigpt.parity.invocations.linear import MATRIX_BITS, create_layer, create_quantised_matrix


def prepare_captured_step(
    factory: InputFactory, rows: int, width: int, *, tied: bool = False, matrix: str = "plain"
) -> Invocation:
    """Capture a residual layer, overwrite its input, and replay it. A backend may fuse the three operations."""
    ops = factory.ops
    norm = Norm(factory.add_normal("gain", width), factory.add_normal("norm_bias", width))
    if matrix in MATRIX_BITS:
        weight = ops.pack(create_quantised_matrix(factory, width, width, MATRIX_BITS[matrix], saturated=False))
    else:
        weight = create_layer(factory, "", width, width, tied).weight
    layer = Linear(weight, factory.add_normal("step_bias", width))
    x, next_x = factory.add_normal("x", (rows, width), access="scratch"), factory.add_normal("next_x", (rows, width))

    def run_step(layer: Linear, x: Array) -> Array:
        return ops.add(x, ops.linear(ops.layer_norm(x, norm, 1e-5), layer))

    def run_operation() -> dict[str, Array]:
        replay = ops.capture(run_step, layer, x)
        x[...] = next_x
        return {"out": replay()}

    return Invocation(run_operation)


def prepare_attention_layer(
    factory: InputFactory, tokens: int, heads: int, head_size: int, *, matrix: str = "plain"
) -> Invocation:
    """Run the QKV projection and ragged attention, forward and backward. In bfloat16, a GPU uses tensor cores."""
    ops, width = factory.ops, heads * head_size
    x, d_out = factory.add_normal("x", (tokens, width)), factory.add_normal("d_out", (tokens, width))
    layer = create_layer(factory, "", width, 3 * width, tied=False, rounded=matrix == "rounded")
    grads = create_layer(factory, "d_", width, 3 * width, tied=False, access="updated")
    offsets = factory.add_input("offsets", np.array([0, tokens // 10, tokens]))
    operand_dtype = BFLOAT16 if matrix == "rounded" else factory.dtype

    def run_operation() -> dict[str, Array]:
        qkv = ops.linear(x, layer)
        out, saved = ops.attention(qkv, heads, offsets, tokens, operand_dtype)
        d_qkv = ops.attention_backward(d_out, qkv, heads, saved)
        return {"qkv": qkv, "out": out, "d_qkv": d_qkv, "d_x": ops.linear_backward(d_qkv, x, layer, grads)}

    return Invocation(run_operation)

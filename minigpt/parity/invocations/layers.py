"""Invocations of the position-wise operations."""

import math

import numpy as np

from minigpt.ops.arrays import Array, Norm
from minigpt.ops.randomness import derive_key
from minigpt.parity.inputs import InputFactory, Invocation
from minigpt.parity.invocations import create_in_place_invocation, get_leading_shape

EXTREME_VALUES = np.array([0, 1e-20, 1e-4, 5, 9, 10, 11, 40, 1e4])
# By `values`: the mean and the standard deviation of a layer norm's input.
NORM_DISTRIBUTIONS = {"normal": (0, 1), "large_mean": (1000, 1), "tiny": (0, 1e-3), "huge": (0, 1e4), "zero": (0, 0)}


def prepare_embedding(
    factory: InputFactory, rows: int, vocabulary: int, width: int, *, batch: int | None = None
) -> Invocation:
    ids = factory.add_input("ids", _sample_ids(factory, rows, batch, vocabulary))
    table = factory.add_normal("table", (vocabulary, width))
    return Invocation(lambda: {"out": factory.ops.embedding(ids, table)}, bytes=8 * ids.size * width)


def prepare_embedding_backward(
    factory: InputFactory, rows: int, vocabulary: int, width: int, *, batch: int | None = None
) -> Invocation:
    ids = _sample_ids(factory, rows, batch, vocabulary)
    backend_ids, d_out = factory.add_input("ids", ids), factory.add_normal("d_out", (*ids.shape, width))
    d_table = factory.add_normal("d_table", (vocabulary, width), access="updated")
    id_counts = np.bincount(ids.ravel(), minlength=vocabulary)[:, None]
    return create_in_place_invocation(
        lambda: factory.ops.embedding_backward(d_out, backend_ids, d_table), {"d_table": 1 + id_counts}, 12 * d_out.size
    )


def prepare_gather(factory: InputFactory, rows: int, selected: int, width: int) -> Invocation:
    x = factory.add_normal("x", (rows, width))
    indices = factory.add_input("indices", _sample_ids(factory, selected, None, rows))
    return Invocation(lambda: {"out": factory.ops.gather(x, indices)}, bytes=8 * selected * width)


def prepare_gather_backward(factory: InputFactory, rows: int, selected: int, width: int) -> Invocation:
    x, d_out = factory.add_normal("x", (rows, width)), factory.add_normal("d_out", (selected, width))
    host_indices = _sample_ids(factory, selected, None, rows)
    indices, index_counts = factory.add_input("indices", host_indices), np.bincount(host_indices, minlength=rows)
    return Invocation(lambda: {"d_x": factory.ops.gather_backward(d_out, x, indices)}, {"d_x": index_counts[:, None]})


def prepare_softmax(
    factory: InputFactory, rows: int, width: int, *, batch: int | None = None, masked: bool = False
) -> Invocation:
    host_scores = factory.sample_normal("scores", (*get_leading_shape(rows, batch), width))
    if masked:  # causal, and shifted to where an unshifted exp overflows
        host_scores = np.where(np.tri(rows, width, dtype=bool), host_scores + 100, -np.inf)
    scores = factory.add_input("scores", host_scores)
    return Invocation(lambda: {"out": factory.ops.softmax(scores)}, {"out": 1e-9})


def _sample_ids(factory: InputFactory, rows: int, batch: int | None, vocabulary: int) -> Array:
    ids = factory.create_rng("ids").integers(vocabulary, size=get_leading_shape(rows, batch))
    ids.flat[0], ids.flat[-1] = vocabulary - 1, vocabulary - 1
    return ids


def prepare_layer_norm(
    factory: InputFactory,
    rows: int,
    width: int,
    *,
    batch: int | None = None,
    epsilon: float = 1e-5,
    values: str = "normal",
) -> Invocation:
    x, norm, _, condition = _create_norm_inputs(factory, (*get_leading_shape(rows, batch), width), epsilon, values)
    return Invocation(lambda: {"out": factory.ops.layer_norm(x, norm, epsilon)}, {"out": condition})


def prepare_layer_norm_backward(
    factory: InputFactory,
    rows: int,
    width: int,
    *,
    batch: int | None = None,
    epsilon: float = 1e-5,
    values: str = "normal",
) -> Invocation:
    x, norm, sigma, condition = _create_norm_inputs(factory, (*get_leading_shape(rows, batch), width), epsilon, values)
    d_out = factory.add_normal("d_out", x.shape)
    grads = Norm(
        factory.add_normal("d_gain", width, access="updated"), factory.add_normal("d_bias", width, access="updated")
    )
    scales = {"d_x": condition / sigma, "d_gain": condition.sum(), "d_bias": condition.size}
    return Invocation(lambda: {"d_x": factory.ops.layer_norm_backward(d_out, x, norm, epsilon, grads)}, scales)


def _create_norm_inputs(
    factory: InputFactory, shape: tuple[int, ...], epsilon: float, values: str
) -> tuple[Array, Norm, Array, Array]:
    """Return x, the parameters, each row's σ, and the condition number of subtracting the row's mean."""
    mean, std = NORM_DISTRIBUTIONS[values]
    x = mean + factory.sample_normal("x", shape, std)
    sigma = np.sqrt(x.var(axis=-1, keepdims=True, dtype=np.float64) + epsilon)
    norm = Norm(
        factory.add_input("gain", 1 + factory.sample_normal("gain", shape[-1], 0.3)),
        factory.add_normal("bias", shape[-1]),
    )
    return factory.add_input("x", x), norm, sigma, 1 + np.abs(x.mean(axis=-1, keepdims=True)) / sigma


def prepare_gelu(
    factory: InputFactory, rows: int, width: int, *, batch: int | None = None, values: str = "normal"
) -> Invocation:
    x = _create_gelu_input(factory, (*get_leading_shape(rows, batch), width), values)
    return Invocation(lambda: {"out": factory.ops.gelu(x)})


def prepare_gelu_backward(
    factory: InputFactory, rows: int, width: int, *, batch: int | None = None, values: str = "normal"
) -> Invocation:
    x = _create_gelu_input(factory, (*get_leading_shape(rows, batch), width), values)
    d_out = factory.sample_normal("d_out", x.shape)
    backend_d_out = factory.add_input("d_out", d_out)
    return Invocation(lambda: {"d_x": factory.ops.gelu_backward(backend_d_out, x)}, {"d_x": np.abs(d_out)})


def _create_gelu_input(factory: InputFactory, shape: tuple[int, ...], values: str) -> Array:
    if values == "extreme":
        return factory.add_input("x", np.resize([EXTREME_VALUES, -EXTREME_VALUES], shape))
    if values == "sweep":
        return factory.add_input("x", np.linspace(-12, 12, math.prod(shape)).reshape(shape))
    return factory.add_normal("x", shape, std=2)


def prepare_add(factory: InputFactory, rows: int, width: int, *, batch: int | None = None) -> Invocation:
    x, update = (factory.add_normal(name, (*get_leading_shape(rows, batch), width)) for name in ("x", "update"))
    return Invocation(lambda: {"out": factory.ops.add(x, update)}, {"out": 0})


def prepare_dropout(
    factory: InputFactory, rows: int, width: int, *, batch: int | None = None, rate: float = 0.1, start: int = 0
) -> Invocation:
    x, key = factory.add_normal("x", (*get_leading_shape(rows, batch), width)), derive_key(factory.seed, rows, width)
    return Invocation(lambda: {"out": factory.ops.dropout(x, rate, key, start)}, {"out": 0})

"""Invocations of attention. The state saved for the backward and the cache layout are private to each backend."""

from collections.abc import Iterator

import numpy as np

from minigpt.ops.arrays import Array
from minigpt.parity.inputs import InputFactory, Invocation

# By `values`: the factor on queries and keys. Sharp scores reach hundreds, where an unshifted exp overflows.
QK_SCALES = {"normal": 1, "sharp": 7}
Chunks = list[tuple[int, int, int]]  # the slot, first position and token count of each sequence in one call


def prepare_attention(
    factory: InputFactory,
    batch: int,
    tokens: int,
    heads: int,
    head_size: int,
    *,
    values: str = "normal",
    ragged: bool = False,
) -> Invocation:
    lengths = _choose_lengths(factory, batch, tokens, ragged)
    qkv = _create_qkv(factory, "qkv", (sum(lengths),), heads * head_size, values)
    arguments = qkv, heads, factory.add_input("offsets", np.cumsum([0, *lengths])), tokens, factory.dtype
    flops = 2 * heads * head_size * sum(length * (length + 1) for length in lengths)  # two products, causal half only
    return Invocation(lambda: {"out": factory.ops.attention(*arguments)[0]}, {"out": QK_SCALES[values] ** 2}, flops)


def prepare_attention_backward(
    factory: InputFactory,
    batch: int,
    tokens: int,
    heads: int,
    head_size: int,
    *,
    values: str = "normal",
    ragged: bool = False,
) -> Invocation:
    lengths = _choose_lengths(factory, batch, tokens, ragged)
    qkv = _create_qkv(factory, "qkv", (sum(lengths),), heads * head_size, values)
    d_out = factory.add_normal("d_out", (sum(lengths), heads * head_size))
    offsets = factory.add_input("offsets", np.cumsum([0, *lengths]))
    _, saved = factory.ops.attention(qkv, heads, offsets, tokens, factory.dtype)
    flops = 4 * heads * head_size * sum(length * (length + 1) for length in lengths)
    scales = {"d_qkv": QK_SCALES[values] ** 3}
    return Invocation(lambda: {"d_qkv": factory.ops.attention_backward(d_out, qkv, heads, saved)}, scales, flops)


def _choose_lengths(factory: InputFactory, batch: int, max_length: int, ragged: bool) -> list[int]:
    """Return `batch` sequence lengths: all `max_length`, or with `ragged` uniform from 1 to `max_length`."""
    if not ragged:
        return [max_length] * batch
    return list(factory.create_rng("lengths").integers(1, max_length, batch, endpoint=True).tolist())


def prepare_new_cache(factory: InputFactory, slots: int, tokens: int, heads: int, head_size: int) -> Invocation:
    """Prepare a call that fills all `slots` of two KV caches, then reads both back to detect aliased storage."""
    first, last = [(slot, 0, tokens) for slot in range(slots)], [(slot, tokens - 1, 1) for slot in range(slots)]
    steps = [
        _create_step_inputs(factory, step_index, chunks, heads * head_size)
        for step_index, chunks in enumerate([first, first, last, last])
    ]

    def run_operation() -> dict[str, Array]:
        caches = [factory.ops.new_cache(slots, heads, tokens, head_size, factory.dtype) for _ in range(2)]
        return {
            f"out{step_index}": factory.ops.cached_attention(qkv, caches[step_index % 2], *indices)
            for step_index, (qkv, *indices) in enumerate(steps)
        }

    return Invocation(run_operation)


def prepare_cached_attention(
    factory: InputFactory,
    slots: int,
    tokens: int,
    heads: int,
    head_size: int,
    *,
    decode: bool = False,
    values: str = "normal",
) -> Invocation:
    """Prepare a series of ragged calls, or with `decode` one new token for each slot at the last position."""
    ops, width = factory.ops, heads * head_size
    cache = ops.new_cache(slots, heads, tokens, head_size, factory.dtype)
    if decode:
        for start in range(0, tokens - 1, 128):
            chunks = [(slot, start, min(128, tokens - 1 - start)) for slot in range(slots)]
            qkv, *indices = _create_step_inputs(factory, -1 - start, chunks, width, values)
            ops.cached_attention(qkv, cache, *indices)
        calls = [[(slot, tokens - 1, 1) for slot in range(slots)]]
    else:
        calls = list(_generate_ragged_calls(factory.create_rng("calls"), slots, tokens))
    steps = [_create_step_inputs(factory, step_index, chunks, width, values) for step_index, chunks in enumerate(calls)]
    pair_count = sum(count * start + count * (count + 1) // 2 for chunks in calls for _, start, count in chunks)
    return Invocation(
        lambda: {
            f"out{step_index}": ops.cached_attention(qkv, cache, *indices)
            for step_index, (qkv, *indices) in enumerate(steps)
        },
        {f"out{step_index}": QK_SCALES[values] ** 2 for step_index in range(len(steps))},
        flops=4 * pair_count * width,
        bytes=sum(2 * start + 6 * count for chunks in calls for _, start, count in chunks) * width * 4,
    )


def _generate_ragged_calls(rng: np.random.Generator, slots: int, capacity: int) -> Iterator[Chunks]:
    """Simulate generation: prefill, single tokens, rejected draft tokens and reused slots."""
    lengths = [0] * slots
    for remaining in reversed(range(8)):
        chunks = []
        for slot in rng.permutation(slots)[: rng.integers(1, slots + 1)].tolist():
            start = int(rng.choice([lengths[slot], max(lengths[slot] - 2, 0), 0], p=[0.7, 0.2, 0.1])) % capacity
            free_count = capacity - start
            count = (
                min(int(rng.choice([1, 1, 3, int(rng.integers(free_count)) + 1])), free_count)
                if remaining
                else free_count
            )
            chunks.append((slot, start, count))
            lengths[slot] = start + count
        yield chunks


def _create_step_inputs(
    factory: InputFactory, step_index: int, chunks: Chunks, width: int, values: str = "normal"
) -> tuple[Array, Array, Array]:
    slots, positions = np.array([(slot, start + i) for slot, start, count in chunks for i in range(count)]).T
    qkv = _create_qkv(factory, f"qkv{step_index}", slots.shape, width, values)
    return qkv, factory.add_input(f"slots{step_index}", slots), factory.add_input(f"positions{step_index}", positions)


def _create_qkv(factory: InputFactory, name: str, leading_shape: tuple[int, ...], width: int, values: str) -> Array:
    qkv = factory.sample_normal(name, (*leading_shape, 3 * width))
    qkv[..., : 2 * width] *= QK_SCALES[values]
    return factory.add_input(name, qkv)

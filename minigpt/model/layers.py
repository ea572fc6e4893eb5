"""Layers that do not depend on the architecture. Each returns its output and its backward, as in gpt2.py."""

from collections.abc import Callable

from minigpt.model.batch import Batch
from minigpt.model.context import ForwardContext
from minigpt.ops.arrays import Array
from minigpt.ops.randomness import derive_key

type Backward[Grads] = Callable[[Array, Grads], Array]  # (d_output, grads) -> d_input
type InputBackward = Callable[[Array], Array]  # d_output -> d_input, for a layer without parameters


def causal_attention(ctx: ForwardContext, batch: Batch, qkv: Array, layer: int) -> tuple[Array, InputBackward]:
    """softmax(q kᵀ / √D) v within each sequence, including its cached tokens.  (N, 3C) -> (N, C)"""
    ops, n_head = ctx.ops, ctx.config.n_head
    if ctx.hooks is not None and layer in ctx.hooks.pattern_layers:
        head_outputs = ctx.hooks.compute_attention(layer, qkv)  # fused kernels never materialise the weights
    elif batch.cache is not None:
        head_outputs = ops.cached_attention(qkv, batch.cache.layers[layer], batch.slots, batch.positions)
    else:
        head_outputs, saved = ops.attention(qkv, n_head, batch.sequence_offsets, batch.max_length, ctx.operand_dtype)

    def backward(d_head_outputs: Array) -> Array:
        return ops.attention_backward(d_head_outputs, qkv, n_head, saved)

    return head_outputs, backward


def select_tokens(ctx: ForwardContext, x: Array, indices: Array | None) -> tuple[Array, InputBackward]:
    """Select the rows of `x` at `indices`, or all rows if `indices` is None.  (N, C) -> (S, C)"""
    if indices is None:
        return x, lambda d_x: d_x
    return ctx.ops.gather(x, indices), lambda d_selected: ctx.ops.gather_backward(d_selected, x, indices)


def dropout(ctx: ForwardContext, x: Array, index: int) -> Array:
    """Apply dropout to `x` in training. The same `index` gives the same mask, so this is also its own backward."""
    if ctx.dropout is None:
        return x
    key, first_token = ctx.dropout
    return ctx.ops.dropout(x, ctx.config.dropout, derive_key(key, index), first_token * ctx.config.n_embd)

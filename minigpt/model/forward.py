"""The forward pass over a batch: the common entry point of training, scoring and generation."""

from dataclasses import replace

from minigpt.model.batch import Batch
from minigpt.model.context import ForwardContext
from minigpt.model.gpt2 import ModelBackward, lm_head, transformer
from minigpt.model.layers import select_tokens
from minigpt.model.params import Params
from minigpt.ops.arrays import Array


def compute_hidden_states(ctx: ForwardContext, params: Params, batch: Batch) -> tuple[Array, ModelBackward]:
    """Run `transformer` with any hooks bound to `batch`, and return the final hidden states.  -> (S, C)"""
    if ctx.hooks is None and ctx.is_stock:
        return transformer(ctx, params, batch)
    # A hook needs every token in every layer, and edited code may too, so the tokens are selected afterwards.
    assert ctx.hooks is None or not ctx.requires_grad, "a hook's edits have no backward"
    hooks = ctx.hooks and ctx.hooks.bind_batch(batch)
    hidden, transformer_backward = transformer(replace(ctx, hooks=hooks), params, batch._replace(logit_indices=None))
    if hooks:
        hooks.check_all_hooks_called()
    selected, select_backward = select_tokens(ctx, hidden, batch.logit_indices)

    def backward(d_selected: Array, grads: Params) -> None:
        transformer_backward(select_backward(d_selected), grads)

    return selected, backward


def compute_logits(ctx: ForwardContext, params: Params, batch: Batch) -> Array:
    """Return the logits of the tokens in `batch.logit_indices`, in the backend's memory.  -> (S, V)"""
    hidden, _ = compute_hidden_states(ctx, params, batch)
    logits, _ = lm_head(ctx, params, hidden)
    return logits

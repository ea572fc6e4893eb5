"""GPT-2: the whole network, forward and backward.

Token ids become embeddings. Each block moves information between tokens (attention), then transforms each token
independently (the MLP). The LM head projects the final hidden states to logits for the next token.

Each layer returns its output and its backward: a function from the output's gradient to the input's, which also adds
the parameters' gradients to `grads`. It runs the forward's steps in reverse. `ops` is the backend: the NumPy reference
of `ops.gelu` is in ops/gelu.py. `ctx.linear` is `ops.linear`, and `ctx.hook(name, layer, x)` exposes x to hooks.
"""

from collections.abc import Callable

from minigpt.model.batch import Batch
from minigpt.model.context import ForwardContext
from minigpt.model.layers import Backward, causal_attention, dropout, select_tokens
from minigpt.model.params import AttentionParams, BlockParams, MLPParams, Params
from minigpt.ops.arrays import Array, Norm

type ModelBackward = Callable[[Array, Params], None]  # (d_hidden, grads): token ids have no gradient


def transformer(ctx: ForwardContext, params: Params, batch: Batch) -> tuple[Array, ModelBackward]:
    """The final hidden state of each token in `batch.logit_indices`.  (N,) -> (S, C)"""
    ops = ctx.ops
    token_embeddings = ctx.hook("embed", None, ops.embedding(batch.ids, params.tokens))
    position_embeddings = ctx.hook("pos_embed", None, ops.embedding(batch.positions, params.positions))
    x = dropout(ctx, ops.add(token_embeddings, position_embeddings), index=0)
    block_backwards = []
    for layer, block_params in enumerate(params.blocks):
        x, block_backward = block(ctx, block_params, batch, x, layer)
        if ctx.requires_grad:  # a backward keeps its block's activations in memory
            block_backwards.append(block_backward)
    hidden, norm_backward = normalise(ctx, params.norm, x)

    def backward(d_hidden: Array, grads: Params) -> None:
        d_x = norm_backward(d_hidden, grads.norm)
        for block_grads in reversed(grads.blocks):
            d_x = block_backwards.pop()(d_x, block_grads)
        d_x = dropout(ctx, d_x, index=0)
        ops.embedding_backward(d_x, batch.positions, grads.positions)
        ops.embedding_backward(d_x, batch.ids, grads.tokens)

    return ctx.hook("ln_final", None, hidden), backward


def block(
    ctx: ForwardContext, params: BlockParams, batch: Batch, x: Array, layer: int
) -> tuple[Array, Backward[BlockParams]]:
    """x += attention(x), then x += mlp(x).  (N, C) -> (N, C), or (S, C) in the last block"""
    ops, is_last = ctx.ops, layer == ctx.config.n_layer - 1
    x = ctx.hook("resid_pre", layer, x)
    attention_output, attention_backward = attention(ctx, params.attention, batch, x, layer)
    x = ops.add(x, dropout(ctx, attention_output, index=2 * layer + 1))
    x = ctx.hook("resid_mid", layer, x)
    # After the last attention no token depends on another, so only the tokens that need logits continue.
    x, select_backward = select_tokens(ctx, x, batch.logit_indices if is_last else None)
    mlp_output, mlp_backward = mlp(ctx, params.mlp, x, layer)
    x = ops.add(x, dropout(ctx, mlp_output, index=2 * layer + 2))

    def backward(d_x: Array, grads: BlockParams) -> Array:
        d_mlp_output = dropout(ctx, d_x, index=2 * layer + 2)
        d_x = select_backward(ops.add(d_x, mlp_backward(d_mlp_output, grads.mlp)))
        d_attention_output = dropout(ctx, d_x, index=2 * layer + 1)
        return ops.add(d_x, attention_backward(d_attention_output, grads.attention))

    return ctx.hook("resid_post", layer, x), backward


def attention(
    ctx: ForwardContext, params: AttentionParams, batch: Batch, x: Array, layer: int
) -> tuple[Array, Backward[AttentionParams]]:
    """Causal multi-head self-attention: each token attends to itself and all preceding tokens.  (N, C) -> (N, C)"""
    ops = ctx.ops
    normed, norm_backward = normalise(ctx, params.norm, x)
    qkv = ctx.linear(normed, params.qkv)
    qkv = ctx.hook("attn.qkv", layer, qkv)
    head_outputs, heads_backward = causal_attention(ctx, batch, qkv, layer)
    output = ctx.linear(ctx.hook("attn.z", layer, head_outputs), params.out)

    def backward(d_output: Array, grads: AttentionParams) -> Array:
        d_head_outputs = ops.linear_backward(d_output, head_outputs, params.out, grads.out)
        d_qkv = heads_backward(d_head_outputs)
        d_normed = ops.linear_backward(d_qkv, normed, params.qkv, grads.qkv)
        return norm_backward(d_normed, grads.norm)

    return ctx.hook("attn_out", layer, output), backward


def mlp(ctx: ForwardContext, params: MLPParams, x: Array, layer: int) -> tuple[Array, Backward[MLPParams]]:
    """Position-wise feed-forward network: GELU(x W_up) W_down.  (N, C) -> (N, C)"""
    ops = ctx.ops
    normed, norm_backward = normalise(ctx, params.norm, x)
    pre_activation = ctx.hook("mlp.pre", layer, ctx.linear(normed, params.up))
    activation = ctx.hook("mlp.post", layer, ops.gelu(pre_activation))
    output = ctx.linear(activation, params.down)

    def backward(d_output: Array, grads: MLPParams) -> Array:
        d_activation = ops.linear_backward(d_output, activation, params.down, grads.down)
        d_pre_activation = ops.gelu_backward(d_activation, pre_activation)
        d_normed = ops.linear_backward(d_pre_activation, normed, params.up, grads.up)
        return norm_backward(d_normed, grads.norm)

    return ctx.hook("mlp_out", layer, output), backward


def normalise(ctx: ForwardContext, params: Norm, x: Array) -> tuple[Array, Backward[Norm]]:
    """Layer normalisation, applied before every layer that reads the residual stream.  (N, C) -> (N, C)"""
    ops, epsilon = ctx.ops, ctx.config.layer_norm_epsilon
    output = ops.layer_norm(x, params, epsilon)

    def backward(d_output: Array, grads: Norm) -> Array:
        return ops.layer_norm_backward(d_output, x, params, epsilon, grads)

    return output, backward


def lm_head(ctx: ForwardContext, params: Params, hidden: Array) -> tuple[Array, Backward[Params]]:
    """The logits: the dot product of the hidden state with every token's embedding.  (S, C) -> (S, V)"""
    logits = ctx.linear(hidden, params.lm_head)

    def backward(d_logits: Array, grads: Params) -> Array:
        return ctx.ops.linear_backward(d_logits, hidden, params.lm_head, grads.lm_head)

    return logits, backward

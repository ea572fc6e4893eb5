"""Compute target log-probabilities, and backpropagate a loss on them, for all training objectives and evaluations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from minigpt.model.batch import compute_spans, create_batch, partition_passes
from minigpt.model.context import ForwardContext
from minigpt.model.forward import compute_hidden_states
from minigpt.model.heads import Head, LanguageHead
from minigpt.model.params import Params
from minigpt.ops.arrays import Array

type HeadsBackward = Callable[[Sequence[Array], Params], None]  # (the gradient of each head's output, grads)


class Example(NamedTuple):
    ids: Array  # (T,): the model's input
    target_positions: Array  # (S,): the positions at which the heads are evaluated, ascending
    targets: Array  # (S,): the token that follows each of those positions


def create_example(ids: Sequence[int] | Array, loss_mask: Sequence[bool]) -> Example:
    """Create an example from `ids` with targets where `loss_mask` is true. Position t predicts token t + 1."""
    tokens, positions = np.asarray(ids, np.int32), np.flatnonzero(loss_mask[1:])
    return Example(tokens[: positions.max(initial=-1) + 1], positions, tokens[positions + 1])


def create_completion_example(prompt: list[int], completion: list[int]) -> Example:
    """Create an example from `prompt` + `completion` whose targets are the tokens of `completion`."""
    return create_example(prompt + completion, [False] * len(prompt) + [True] * len(completion))


def create_next_token_examples(ids: Array) -> list[Example]:
    """Create one example per row of the (B, T + 1) `ids`, whose targets are all tokens after the first."""
    positions = np.arange(ids.shape[1] - 1)
    return [Example(row[:-1], positions, row[1:]) for row in ids]


def count_tokens(examples: Sequence[Example]) -> int:
    return sum(len(example.ids) for example in examples)


def compute_log_probs(ctx: ForwardContext, params: Params, examples: Sequence[Example]) -> Array:
    """Return the log-probability of each target, concatenated in the order of `examples`.  -> (Σ S,)"""
    (log_probs,), _ = run_heads(ctx, params, examples, LanguageHead())
    return log_probs


def backpropagate_cross_entropy(
    ctx: ForwardContext, params: Params, examples: Sequence[Example], target_weights: float | Array, grads: Params
) -> float:
    """Return -Σ `target_weights` · log p(target), and add its gradient to `grads`.  target_weights: scalar or (Σ S,)"""
    remaining_weights = np.broadcast_to(target_weights, sum(len(example.targets) for example in examples))
    loss = 0.0
    for pass_ctx, pass_examples in _iterate_passes(replace(ctx, requires_grad=True), examples):
        target_count = sum(len(example.targets) for example in pass_examples)
        weights, remaining_weights = remaining_weights[:target_count], remaining_weights[target_count:]
        d_log_probs = (-weights).astype(params.tokens.dtype)
        head = LanguageHead(known_gradient=(ctx.ops.from_numpy(d_log_probs), grads))
        (log_probs,), backward = _run_pass(pass_ctx, params, pass_examples, [head])
        backward([d_log_probs], grads)
        loss -= float((weights * log_probs).sum())
        del backward  # frees this pass's activations before the next pass
    return loss


def run_heads(
    ctx: ForwardContext, params: Params, examples: Sequence[Example], *heads: Head
) -> tuple[Array, HeadsBackward]:
    """Return each head's output at each target position, in float64, and the backward.  -> (heads, Σ S)

    If `examples` spans several passes, the backward recomputes each forward pass to bound the memory. Where the loss
    allows, avoid that cost by calling this on one slice of `partition_passes` at a time.
    """
    passes = list(_iterate_passes(ctx, examples))
    if len(passes) == 1:
        return _run_pass(ctx, params, examples, heads)
    outputs = [
        _run_pass(replace(pass_ctx, requires_grad=False), params, pass_examples, heads)[0]
        for pass_ctx, pass_examples in passes
    ]

    def backward(d_outputs: Sequence[Array], grads: Params) -> None:
        spans = compute_spans([output.shape[1] for output in outputs])
        for (pass_ctx, pass_examples), span in zip(passes, spans, strict=True):
            _, pass_backward = _run_pass(pass_ctx, params, pass_examples, heads)
            pass_backward([d_output[span] for d_output in d_outputs], grads)
            del pass_backward

    return np.concatenate(outputs, axis=1), backward


def _iterate_passes(
    ctx: ForwardContext, examples: Sequence[Example]
) -> Iterator[tuple[ForwardContext, Sequence[Example]]]:
    """Yield the context and the examples of each pass, with the dropout offset advanced past the earlier passes."""
    for indices in partition_passes([len(example.ids) for example in examples], ctx.ops.tokens_per_pass):
        yield ctx, examples[indices]
        if ctx.dropout is not None:
            first_token = ctx.dropout.first_token + count_tokens(examples[indices])
            ctx = replace(ctx, dropout=ctx.dropout._replace(first_token=first_token))


def _run_pass(
    ctx: ForwardContext, params: Params, examples: Sequence[Example], heads: Sequence[Head]
) -> tuple[Array, HeadsBackward]:
    ops = ctx.ops
    targets = ops.from_numpy(np.concatenate([example.targets for example in examples], dtype=np.int32))
    logit_indices = None
    if len(targets) < count_tokens(examples):
        spans = compute_spans([len(example.ids) for example in examples])
        logit_indices = np.concatenate(
            [example.target_positions + span.start for example, span in zip(examples, spans, strict=True)]
        )
    batch = create_batch(ops, [example.ids for example in examples], logit_indices)
    hidden, transformer_backward = compute_hidden_states(ctx, params, batch)
    outputs, head_backwards = zip(*(head(ctx, params, hidden, targets) for head in heads), strict=True)

    def backward(d_outputs: Sequence[Array], grads: Params) -> None:
        d_hiddens = [
            head_backward(ops.from_numpy(d_output.astype(hidden.dtype)), grads)
            for head_backward, d_output in zip(head_backwards, d_outputs, strict=True)
        ]
        transformer_backward(reduce(ops.add, d_hiddens), grads)

    return np.array([ops.to_numpy(output) for output in outputs], np.float64), backward

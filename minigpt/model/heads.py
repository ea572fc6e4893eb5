"""Output heads: each maps the hidden state of a target's position to a scalar, and returns its backward."""

from collections.abc import Callable
from dataclasses import dataclass

from minigpt.model.batch import split_range
from minigpt.model.context import ForwardContext
from minigpt.model.gpt2 import lm_head
from minigpt.model.layers import Backward
from minigpt.model.params import Params
from minigpt.ops.arrays import Array, Linear

# (ctx, params, hidden, targets) -> (output, backward).  (S, C), (S,) -> (S,)
type Head = Callable[[ForwardContext, Params, Array, Array], tuple[Array, Backward[Params]]]

LOGITS_PER_TOKEN = 2**15  # a chunk holds this many logits for each of the backend's `tokens_per_pass`


@dataclass(frozen=True)
class LanguageHead:
    """The log-probability of each target token at `temperature`.

    The logits are a model's largest array, so they are computed in chunks. If the output's gradient is known in
    advance, as for cross-entropy, set `known_gradient` to it and `grads`: each chunk is then backpropagated and freed
    before the next.
    """

    temperature: float = 1.0
    known_gradient: tuple[Array, Params] | None = None

    def __call__(
        self, ctx: ForwardContext, params: Params, hidden: Array, targets: Array
    ) -> tuple[Array, Backward[Params]]:
        ops = ctx.ops
        log_probs = ops.zeros(len(targets), hidden.dtype)
        d_hidden = ops.zeros(hidden.shape if ctx.requires_grad else 0, hidden.dtype)
        pending: list[tuple[slice, Backward[Params]]] = []

        def backward(d_log_probs: Array, grads: Params) -> Array:
            while pending:
                rows, chunk_backward = pending.pop()
                d_hidden[rows] = chunk_backward(d_log_probs[rows], grads)
            return self._apply_temperature(d_hidden)

        scaled_hidden = self._apply_temperature(hidden)  # cheaper than dividing the logits, and equivalent
        for rows in split_range(len(targets), ops.tokens_per_pass * LOGITS_PER_TOKEN // ctx.config.vocab_size):
            log_probs[rows], chunk_backward = _score_targets(ctx, params, scaled_hidden[rows], targets[rows])
            if ctx.requires_grad:
                pending.append((rows, chunk_backward))
            del chunk_backward  # it references this chunk's logits
            if self.known_gradient is not None:
                backward(*self.known_gradient)
        return log_probs, backward

    def _apply_temperature(self, x: Array) -> Array:
        return x if self.temperature == 1 else x / self.temperature


def _score_targets(
    ctx: ForwardContext, params: Params, hidden: Array, targets: Array
) -> tuple[Array, Backward[Params]]:
    logits, lm_head_backward = lm_head(ctx, params, hidden)
    log_probs, logsumexp = ctx.ops.log_probs(logits, targets)

    def backward(d_log_probs: Array, grads: Params) -> Array:
        d_logits = ctx.ops.log_probs_backward(d_log_probs, logits, targets, logsumexp)
        return lm_head_backward(d_logits, grads)

    return log_probs, backward


@dataclass
class ScalarHead:
    """A reward or a value: the dot product of the hidden state with one learned vector."""

    weight: Array  # (C, 1)
    d_weight: Array | None = None  # where its gradient accumulates

    def __call__(
        self, ctx: ForwardContext, params: Params, hidden: Array, targets: Array
    ) -> tuple[Array, Backward[Params]]:
        layer = Linear(self.weight, None)

        def backward(d_output: Array, grads: Params) -> Array:
            return ctx.ops.linear_backward(d_output.reshape(-1, 1), hidden, layer, Linear(self.d_weight, None))

        return ctx.ops.linear(hidden, layer).reshape(-1), backward

"""The log-probability of each target token. The negative mean of these is the cross-entropy loss."""

import numpy as np

from minigpt.ops.arrays import Array


def log_probs(logits: Array, targets: Array) -> tuple[Array, Array]:
    """log p_target = logit_target - log Σ_j exp(logit_j), and that logsumexp.  (N, V), (N,) -> (N,), (N,)"""
    row_max = logits.max(axis=-1)
    logsumexp = row_max + np.log(np.exp(logits - row_max[:, None]).sum(axis=-1))
    return logits[np.arange(len(targets)), targets] - logsumexp, logsumexp


def log_probs_backward(d_out: Array, logits: Array, targets: Array, logsumexp: Array) -> Array:
    """The one-hot target minus the prediction: d log p_target / d logit_j = [j is the target] - p_j.

    The logits are a model's largest array, so a backend may overwrite them with the result.
    """
    d_logits = -np.exp(logits - logsumexp[:, None])
    d_logits[np.arange(len(targets)), targets] += 1
    return d_logits * d_out[:, None]

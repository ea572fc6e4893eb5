"""Next-token predictions: surprisal, the top-k tokens and the logit lens."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from minigpt.api import Model, Prompt
from minigpt.errors import MiniGPTError
from minigpt.model.batch import split_range
from minigpt.model.gpt2 import lm_head, normalise
from minigpt.model.hooks import Hook
from minigpt.ops.arrays import Array, flatten_tokens
from minigpt.validation import validate_integer

MAX_LOGITS_PER_CHUNK = 2**24


class Predictions(NamedTuple):
    ids: Array  # (..., T, top): the most probable next tokens at each position, in descending order
    probs: Array  # (..., T, top)
    actual: Array  # (..., T - 1): the probability of the actual next token


def surprise(model: Model, text: Prompt, hook: Hook | None = None) -> Array:
    """Return the surprisal, -log₂ p, of each token of `text` after the first, in bits.  (T - 1,)"""
    return -model.score(model.encode_sequence(text), hook) / math.log(2)


def logit_lens(model: Model, text: Prompt, top: int = 5, activations: Mapping[str, Array] | None = None) -> Predictions:
    """Apply the final layer norm and the unembedding to the residual stream after every block.  (n_layer, T, top)

    To skip the forward pass, pass the cached `activations` of `text`, including "blocks.*.resid_post".
    """
    ids = model.encode_sequence(text)
    activations = activations or model.activations(ids, "blocks.*.resid_post")
    residuals = np.stack([activations[f"blocks.{layer}.resid_post"] for layer in range(model.config.n_layer)])
    return unembed_top_k(model, ids, residuals, top)


def guesses(model: Model, text: Prompt, top: int = 5, activations: Mapping[str, Array] | None = None) -> Predictions:
    """Return the `top` most probable next tokens at every position of `text`.  (T, top)"""
    ids, hook_name = model.encode_sequence(text), f"blocks.{model.config.n_layer - 1}.resid_post"
    activations = activations or model.activations(ids, hook_name)
    return unembed_top_k(model, ids, activations[hook_name], top)


def compute_next_logits(model: Model, text: Prompt, activations: Mapping[str, Array] | None = None) -> Array:
    """Return the logits of the token after `text`. Cached `activations` must include "ln_final".  (V,)"""
    activations = activations or model.activations(model.encode_sequence(text), "ln_final")
    last_hidden = model.ops.from_numpy(activations["ln_final"][-1:])
    logits, _ = lm_head(model.create_context(), model.inference_params(), last_hidden)
    return model.ops.to_numpy(logits)[0, : get_vocab_size(model)]


def get_vocab_size(model: Model) -> int:
    """Return the vocabulary size of `model.tokenizer`, which excludes the padding rows of the embedding table."""
    return model.tokenizer.vocab_size if model.tokenizer else model.config.vocab_size


def unembed_top_k(model: Model, ids: Array, residuals: Array, top: int) -> Predictions:
    """Normalise and unembed `residuals`, and return the `top` predictions of each.  (..., T, C) -> (..., T, top)

    The logits stay on the backend, in chunks: for 50 tokens and 12 layers they take 120 MB.
    """
    ops, params, ctx = model.ops, model.inference_params(), model.create_context()
    vocab_size, shape = get_vocab_size(model), residuals.shape[:-1]
    top = min(validate_integer("top", top, minimum=1), vocab_size)
    targets = np.broadcast_to(np.roll(ids, -1), shape).flatten()
    top_ids = np.empty((len(targets), top), np.int32)
    log_probs = np.empty((len(targets), top + 1), residuals.dtype)  # the last column is the target's
    for rows in split_range(len(targets), MAX_LOGITS_PER_CHUNK // model.config.vocab_size):
        hidden, _ = normalise(ctx, params.norm, ops.from_numpy(flatten_tokens(residuals)[rows]))
        logits = lm_head(ctx, params, hidden)[0]
        target_log_probs, logsumexp = ops.log_probs(logits, ops.from_numpy(targets[rows]))
        log_probs[rows, top] = ops.to_numpy(target_log_probs)
        logits[:, vocab_size:] = -np.inf
        row_indices = ops.from_numpy(np.arange(len(logits)))
        for rank in range(top):  # for a small `top`, repeated argmax is faster than sorting or partitioning
            argmax = logits.argmax(axis=-1)
            top_ids[rows, rank] = ops.to_numpy(argmax)
            log_probs[rows, rank] = ops.to_numpy(logits[row_indices, argmax] - logsumexp)
            logits[row_indices, argmax] = -np.inf
        del logits  # free this chunk before the next is allocated
    if np.isnan(log_probs).any():
        raise MiniGPTError("the model's logits are not finite: its weights may contain NaN or infinity")
    probs = np.exp(log_probs).reshape(*shape, top + 1)
    return Predictions(top_ids.reshape(*shape, top), probs[..., :top], probs[..., :-1, top])

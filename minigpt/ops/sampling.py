"""Sampling: choose the next token from a row of logits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minigpt.ops.arrays import Array
from minigpt.ops.randomness import uniform
from minigpt.ops.softmax import softmax

MIN_TEMPERATURE = 1e-6  # a lower temperature means greedy decoding
TOP_P_TOLERANCE = 1e-6  # a cumulative probability this close to top_p has reached it


class SamplingParams(NamedTuple):
    """The parameters for sampling one token."""

    temperature: float
    top_k: int  # from 1 to V, which keeps all tokens
    top_p: float  # 1 keeps all tokens
    key: int  # for the random number generator


def penalise(logits: Array, seen: Array, penalty: float) -> None:
    """Apply the repetition `penalty` to the `logits` of the distinct token ids in `seen`, in place.  (V,)"""
    logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)


def compute_probabilities(logits: Array, temperature: float, top_k: int, top_p: float) -> Array:
    """softmax(logits / temperature), truncated to the `top_k` tokens and then to the nucleus of mass `top_p`.  (V,)"""
    if temperature < MIN_TEMPERATURE:
        temperature, top_k = 1, 1
    probs = softmax(logits.astype(np.float64) / temperature)
    if top_k < len(probs) or top_p < 1:
        ranking = np.argsort(-logits, kind="stable")  # ties go to the lower id
        cumulative = np.cumsum(probs[ranking[:top_k]])
        kept_count = top_k if top_p == 1 else 1 + np.searchsorted(cumulative / cumulative[-1], top_p - TOP_P_TOLERANCE)
        probs[ranking[kept_count:]] = 0
    return probs / probs.sum()


def sample(logits: Array, params: Sequence[SamplingParams]) -> list[int]:
    """Sample a token per row of `logits` with the Gumbel-max trick, in its exponential form.  (B, V) -> B ids

    For independent e_i ~ Exponential(1), the argmax of p_i / e_i is i with probability exactly p_i. With the same
    noise, two similar distributions yield the same token with high probability.
    """
    tokens = []
    for row, (temperature, top_k, top_p, key) in zip(logits, params, strict=True):
        if temperature < MIN_TEMPERATURE:
            tokens.append(int(row.argmax()))
        else:
            noise = -np.log1p(-uniform(key, len(row)))
            tokens.append(int((compute_probabilities(row, temperature, top_k, top_p) / noise).argmax()))
    return tokens

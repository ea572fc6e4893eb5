"""The log-probabilities of prompt and output tokens, and of the top-k alternative tokens at each position."""

from typing import NamedTuple

import numpy as np

from minigpt.generation.runner import Chunk, ModelRunner
from minigpt.model.batch import split_range
from minigpt.model.params import Params
from minigpt.ops.arrays import Array
from minigpt.ops.backend import Backend

MAX_LOGIT_ROWS = 256  # in one pass over a prompt: each row has V numbers


class TokenLogprobs(NamedTuple):
    """The model's raw log-probabilities, before temperature, truncation and penalties."""

    token: int
    log_prob: float
    top: list[tuple[int, float]]  # the most probable tokens, with their log-probabilities


def compute_logprobs(
    ops: Backend, logits: Array, tokens: list[int], top_count: int, vocab_size: int
) -> list[TokenLogprobs]:
    """Return the log-probabilities of each id in `tokens` and of the `top_count` top tokens in its row of `logits`."""
    _, logsumexps = ops.log_probs(logits, ops.from_numpy(np.array(tokens, np.int32)))
    entries = []
    for row, token, logsumexp in zip(ops.to_numpy(logits), tokens, ops.to_numpy(logsumexps), strict=True):
        candidates, top = row[:vocab_size].copy(), []
        for _ in range(min(top_count, vocab_size)):  # for a small top_count this is faster than sorting
            top_id = int(candidates.argmax())
            top.append((top_id, float(row[top_id] - logsumexp)))
            candidates[top_id] = -np.inf
        entries.append(TokenLogprobs(token, float(row[token] - logsumexp), top))
    return entries


def compute_prompt_logprobs(
    runner: ModelRunner, params: Params, slot: int, prompt: list[int], top_count: int, vocab_size: int
) -> list[TokenLogprobs]:
    """Return the TokenLogprobs of `prompt[1:]`, and prefill `prompt[:-1]` into the KV cache's `slot`."""
    entries = []
    for rows in split_range(len(prompt) - 1, MAX_LOGIT_ROWS):
        chunk = Chunk(slot, rows.start, prompt[rows], logit_count=rows.stop - rows.start)
        logits = runner.run_forward(params, [chunk], capture=False)
        entries += compute_logprobs(runner.ops, logits, prompt[1:][rows], top_count, vocab_size)
    return entries

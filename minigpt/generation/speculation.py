"""Speculative decoding: a quantised copy of the model proposes draft tokens, and the model verifies them in one pass.

Decoding is memory-bandwidth bound, so verifying several tokens costs about as much as decoding one.
"""

from dataclasses import dataclass

from minigpt.generation.request import Request
from minigpt.generation.runner import Chunk, ModelRunner
from minigpt.generation.sampler import LogitRow, sample_tokens
from minigpt.model.params import Params

MAX_DRAFT_LENGTH = 7
MAX_VERIFIED_TOKENS = 16  # in one pass: beyond this it is bound by arithmetic, and verification is no longer free
EMA_DECAY = 0.95


@dataclass
class Drafter:
    params: Params
    cost: float  # of one draft token, as a fraction of a pass of the model
    accepted_count: float = 4.0
    verified_count: float = 5.0

    def choose_draft_length(self, sequence_count: int) -> int:
        """Return the draft length k that maximises (1 + a + ... + aᵏ) / (1 + k · `cost`), at acceptance rate a."""
        a = self.accepted_count / self.verified_count
        max_length = max(min(MAX_DRAFT_LENGTH, MAX_VERIFIED_TOKENS // sequence_count - 1), 0)
        return max(range(max_length + 1), key=lambda k: sum(a**i for i in range(k + 1)) / (1 + k * self.cost))

    def propose_drafts(self, runner: ModelRunner, requests: list[Request], vocab_size: int) -> list[list[int]]:
        """Return draft tokens for `requests`. Drafting writes to the KV cache, which verification overwrites."""
        token_budget = min(min(r.remaining_token_count - 1, r.context_length - len(r.window)) for r in requests)
        rows = [LogitRow(request, []) for request in requests]
        for offset in range(min(self.choose_draft_length(len(requests)), token_budget)):
            chunks = [Chunk(r.slot, r.cached_count + offset, (draft or r.window)[-1:], 1) for r, draft in rows]
            logits = runner.run_forward(self.params, chunks)
            for row, token in zip(rows, sample_tokens(runner.ops, logits, rows, vocab_size), strict=True):
                row.draft.append(token)
        return [row.draft for row in rows]

    def record_acceptance(self, accepted_count: int, draft_length: int) -> None:
        """Add `accepted_count` of `draft_length` to the moving averages, excluding tokens after the first rejection.

        The pseudocounts bias the acceptance rate towards 0.8, so drafting resumes after the length has fallen to 0.
        """
        self.accepted_count = EMA_DECAY * self.accepted_count + accepted_count + 0.04
        self.verified_count = EMA_DECAY * self.verified_count + min(accepted_count + 1, draft_length) + 0.05


def count_accepted_tokens(draft: list[int], sampled: list[int]) -> int:
    """Return the length of the common prefix of `draft` and `sampled`."""
    return next((index for index, token in enumerate(draft) if token != sampled[index]), len(draft))

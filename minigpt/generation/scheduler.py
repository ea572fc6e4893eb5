"""The generation loop: run the new tokens through the model, sample a token, append it, and repeat.

Requests are added to and removed from the batch between steps (continuous batching), and one prompt is a batch of one.
Each request has its own settings and RNG key, so its output is independent of the other requests.
"""

from collections import deque

from minigpt.generation.logprobs import compute_logprobs, compute_prompt_logprobs
from minigpt.generation.request import Request
from minigpt.generation.runner import Chunk, ModelRunner
from minigpt.generation.sampler import LogitRow, sample_tokens
from minigpt.generation.speculation import Drafter, count_accepted_tokens
from minigpt.model.batch import compute_spans
from minigpt.model.config import Config
from minigpt.model.params import Params
from minigpt.ops.arrays import Array

MAX_BATCH_SIZE = 64  # further requests wait for a free slot
MAX_CACHE_BYTES = 2**31  # they also wait if the KV cache would exceed this size


class Scheduler:
    def __init__(self, runner: ModelRunner, params: Params, vocab_size: int, drafter: Drafter | None = None) -> None:
        self.runner, self.params, self.drafter = runner, params, drafter
        self.vocab_size = vocab_size  # of the tokenizer: the embedding table may have padding rows after it
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def add_request(self, request: Request) -> None:
        if not request.is_finished:
            self.waiting.append(request)

    def abort_request(self, request: Request) -> None:
        """Remove `request` from the scheduler, and free its KV cache slot."""
        for queue in self.waiting, self.running:
            if request in queue:
                queue.remove(request)

    @property
    def has_requests(self) -> bool:
        return bool(self.waiting or self.running)

    def step(self) -> None:
        """Generate one token for each scheduled request, plus any draft tokens that the model accepts."""
        requests = self._schedule_requests()
        drafts = self._propose_drafts(requests)
        self._score_prompts(requests)
        chunks, rows = [], []
        for request, draft in zip(requests, drafts, strict=True):
            new_tokens = request.window[request.cached_count :] + draft
            chunks.append(Chunk(request.slot, request.cached_count, new_tokens, logit_count=1 + len(draft)))
            rows += [LogitRow(request, draft[:length]) for length in range(1 + len(draft))]
        logits = self.runner.run_forward(self.params, chunks)

        needs_logprobs = any(request.top_logprob_count is not None for request in requests)
        sampled = sample_tokens(self.runner.ops, logits.copy() if needs_logprobs else logits, rows, self.vocab_size)
        spans = compute_spans([chunk.logit_count for chunk in chunks])
        for request, draft, span in zip(requests, drafts, spans, strict=True):
            accepted_count = count_accepted_tokens(draft, sampled[span])
            for row in range(span.start, span.start + accepted_count + 1):
                if request.finish_reason is None:
                    self._append_token(request, sampled[row], logits, row)
            if self.drafter:
                self.drafter.record_acceptance(accepted_count, len(draft))
        self.running = [request for request in self.running if not request.is_finished]

    def _schedule_requests(self) -> list[Request]:
        """Assign free slots to `waiting` requests. Return prefills within `tokens_per_pass`, or else all decodes."""
        if self.waiting:
            for slot in set(range(self.runner.cache.slot_count)) - {request.slot for request in self.running}:
                if self.waiting:
                    self.waiting[0].slot = slot
                    self.running.append(self.waiting.popleft())
        prefills: list[Request] = []
        token_budget = self.runner.ops.tokens_per_pass
        for request in self.running:
            if request.cached_count == 0 and (len(request.window) <= token_budget or not prefills):
                prefills.append(request)
                token_budget -= len(request.window)
        return prefills or self.running

    def _propose_drafts(self, requests: list[Request]) -> list[list[int]]:
        if self.drafter is None or requests[0].cached_count == 0:
            return [[] for _ in requests]
        return self.drafter.propose_drafts(self.runner, requests, self.vocab_size)

    def _score_prompts(self, requests: list[Request]) -> None:
        for request in requests:
            if request.needs_prompt_logprobs:
                top_count = request.top_logprob_count or 0
                request.logprobs = compute_prompt_logprobs(
                    self.runner, self.params, request.slot, request.window, top_count, self.vocab_size
                )
                request.cached_count, request.needs_prompt_logprobs = len(request.window) - 1, False

    def _append_token(self, request: Request, token: int, logits: Array, row: int) -> None:
        request.append_token(token)
        if request.top_logprob_count is not None:
            ops, top_count = self.runner.ops, request.top_logprob_count
            request.logprobs += compute_logprobs(ops, logits[row : row + 1], [token], top_count, self.vocab_size)


def compute_max_slot_count(capacity: int, config: Config, kv_itemsize: int) -> int:
    """Return the maximum number of slots of `capacity` tokens within MAX_CACHE_BYTES, and at least 1."""
    slot_bytes = 2 * config.n_layer * capacity * config.n_embd * kv_itemsize
    return max(MAX_CACHE_BYTES // slot_bytes, 1)

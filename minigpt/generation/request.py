"""The state of one prompt during generation."""

import secrets
from collections.abc import Iterable

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.generation.logprobs import TokenLogprobs
from minigpt.generation.settings import Completion, FinishReason, GenerationSettings
from minigpt.generation.text import TextStream
from minigpt.model.config import Config
from minigpt.ops.randomness import derive_key
from minigpt.ops.sampling import SamplingParams
from minigpt.tokenizer import Tokenizer


class Request:
    def __init__(
        self,
        prompt: list[int],
        settings: GenerationSettings,
        config: Config,
        tokenizer: Tokenizer | None,
        eos_token_ids: Iterable[int] = (),
    ) -> None:
        if len(prompt) > config.n_positions and not settings.truncate:
            raise MiniGPTError(
                f"the prompt has {len(prompt):,} tokens, but the model's context holds {config.n_positions:,}:"
                " shorten it, or keep its end with truncate=True (--truncate)"
            )
        if settings.stop and tokenizer is None:
            raise MiniGPTError("stop strings need a tokenizer, and this model has none")
        self.settings, self.tokenizer, self.context_length = settings, tokenizer, config.n_positions
        self.eos_token_ids = set(eos_token_ids)  # each of them ends the completion
        if tokenizer and tokenizer.eot_id is not None:
            self.eos_token_ids.add(tokenizer.eot_id)
        self.seed = secrets.randbits(64) if settings.seed is None else settings.seed
        self.window = prompt[-self.context_length :]  # the tokens in the model's context
        self.cached_count = 0  # how many of them are in the KV cache
        self.slot = -1  # in the KV cache
        self.seen = set(self.window)  # for the repetition penalty
        self.output_ids: list[int] = []
        self.text_deltas: list[str] = []
        self.finish_reason: FinishReason | None = None if settings.max_tokens else "length"
        self.eos_token_id: int | None = None  # the sampled one, if `finish_reason` is "eos"
        self._text = TextStream(settings.stop)
        self.top_logprob_count: int | None = None  # set it to get `logprobs`, with this many alternatives a token
        self.needs_prompt_logprobs = False  # set it too for `logprobs` to start at the prompt's second token
        self.logprobs: list[TokenLogprobs] = []

    @property
    def is_finished(self) -> bool:
        return self.finish_reason is not None and not self.needs_prompt_logprobs

    @property
    def remaining_token_count(self) -> int:
        return self.settings.max_tokens - len(self.output_ids)

    def get_sampling_params(self, vocab_size: int, offset: int) -> SamplingParams:
        """Return SamplingParams for output position `len(output_ids) + offset`, keyed by `seed` and that position."""
        settings = self.settings
        key = derive_key(self.seed, len(self.output_ids) + offset)
        top_k = min(settings.top_k or vocab_size, vocab_size)
        return SamplingParams(settings.temperature, top_k, settings.top_p or 1.0, key)

    def append_token(self, token: int) -> None:
        """Append the sampled `token` to `window` and `output_ids`, and check the stop conditions."""
        if token in self.eos_token_ids and not self.settings.ignore_eos:
            self.eos_token_id = token
            self._emit_text(b"", "eos")
            return
        self.cached_count = len(self.window)
        self.window.append(token)
        self.output_ids.append(token)
        self.seen.add(token)
        if len(self.window) > self.context_length:  # positions are absolute, so the kept half needs a new prefill
            self.window, self.cached_count = self.window[-max(self.context_length // 2, 1) :], 0
        token_bytes = self.tokenizer.token_bytes(token) if self.tokenizer else b""
        self._emit_text(token_bytes, None if self.remaining_token_count else "length")

    def get_completion(self) -> Completion:
        assert self.finish_reason is not None
        ids = np.array(self.output_ids, np.int32)
        return Completion("".join(self.text_deltas), ids, self.finish_reason, self.eos_token_id)

    def _emit_text(self, token_bytes: bytes, finish_reason: FinishReason | None) -> None:
        self.text_deltas.append(self._text.push_token(token_bytes, is_last=finish_reason is not None))
        self.finish_reason = "stop" if self._text.stopped else finish_reason

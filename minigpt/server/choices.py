"""Serialisation of one sequence as an element of `choices`, in OpenAI's completion and chat formats."""

import codecs
from abc import ABC, abstractmethod

from minigpt.generation.logprobs import TokenLogprobs
from minigpt.generation.request import Request
from minigpt.server.request_group import SequenceUpdate
from minigpt.server.responses import Json
from minigpt.tokenizer import Tokenizer

FINISH_REASONS = {None: None, "length": "length", "stop": "stop", "eos": "stop"}
MIN_LOGPROB = -9999.0  # JSON cannot represent -inf


def get_token_bytes(tokenizer: Tokenizer, id: int) -> bytes:
    """Return the bytes of token `id`, or b"" for a padding row of the embedding table."""
    return tokenizer.token_bytes(id) if id < tokenizer.vocab_size else b""


def format_token(tokenizer: Tokenizer, id: int) -> str:
    r"""Return the text of token `id`, or a string such as "bytes:\xe2\x80" if it is not valid UTF-8."""
    token_bytes = get_token_bytes(tokenizer, id)
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


class Choice(ABC):
    ID_PREFIX: str  # of the response's `id`
    OBJECT_TYPE: str  # the response's `object`
    CHUNK_OBJECT_TYPE: str  # its `object` when streaming

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self.tokenizer, self.request, self.prompt_ids = tokenizer, request, list(request.window)
        self.is_first_update = True

    def render_update(self, update: SequenceUpdate, stream: bool) -> Json:
        content = self._render_content(update, stream)
        self.is_first_update = False
        return {"index": update.choice_index, **content, "finish_reason": FINISH_REASONS[update.finish_reason]}

    @abstractmethod
    def _render_content(self, update: SequenceUpdate, stream: bool) -> Json:
        """Return the fields that contain the text and the log-probabilities of `update`."""


class CompletionChoice(Choice):
    ID_PREFIX = "cmpl"
    OBJECT_TYPE = CHUNK_OBJECT_TYPE = "text_completion"

    def __init__(self, tokenizer: Tokenizer, request: Request, echo: bool, is_prompt_empty: bool) -> None:
        super().__init__(tokenizer, request)
        self.echo = echo
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._prompt_text = b"".join(get_token_bytes(tokenizer, id) for id in self.prompt_ids).decode(errors="replace")
        # Text offsets are relative to the start of the prompt, with or without echo.
        self._text_offset = 0 if echo or is_prompt_empty else len(self._prompt_text)

    def _render_content(self, update: SequenceUpdate, stream: bool) -> Json:
        include_prompt = self.echo and self.is_first_update
        text = self._prompt_text + update.text if include_prompt else update.text
        logprobs = None if self.request.top_logprob_count is None else self._render_logprobs(update, include_prompt)
        return {"text": text, "logprobs": logprobs}

    def _render_logprobs(self, update: SequenceUpdate, include_prompt: bool) -> Json:
        """Return the `logprobs` object, including the EOS token: lm-evaluation-harness always drops the last entry."""
        unscored_ids = self.prompt_ids[:1] if include_prompt else []
        ids = unscored_ids + [entry.token for entry in update.logprobs]
        nulls = [None] * len(unscored_ids)
        return {
            "tokens": [format_token(self.tokenizer, id) for id in ids],
            "token_logprobs": [*nulls, *(max(entry.log_prob, MIN_LOGPROB) for entry in update.logprobs)],
            "top_logprobs": [*nulls, *map(self._render_top_logprobs, update.logprobs)],
            "text_offset": list(map(self._advance_text_offset, ids)),
        }

    def _render_top_logprobs(self, entry: TokenLogprobs) -> dict[str, float]:
        candidates = [*entry.top, (entry.token, entry.log_prob)]
        return {format_token(self.tokenizer, id): max(logprob, MIN_LOGPROB) for id, logprob in candidates}

    def _advance_text_offset(self, id: int) -> int:
        """Return the character offset of token `id`, and advance the offset by that token's length."""
        start = self._text_offset
        self._text_offset += len(self._decoder.decode(get_token_bytes(self.tokenizer, id)))
        return start


class ChatCompletionChoice(Choice):
    ID_PREFIX = "chatcmpl"
    OBJECT_TYPE = "chat.completion"
    CHUNK_OBJECT_TYPE = "chat.completion.chunk"

    def _render_content(self, update: SequenceUpdate, stream: bool) -> Json:
        message = {"role": "assistant", "content": update.text} if self.is_first_update else {"content": update.text}
        logprobs = None if self.request.top_logprob_count is None else self._render_logprobs(update)
        return {"delta" if stream else "message": message, "logprobs": logprobs}

    def _render_logprobs(self, update: SequenceUpdate) -> Json:
        """Return the `logprobs` object, excluding the EOS token."""
        entries = update.logprobs[:-1] if update.finish_reason == "eos" else update.logprobs
        content = []
        for entry in entries:
            top_logprobs = [self._render_token(id, logprob) for id, logprob in entry.top]
            content.append(self._render_token(entry.token, entry.log_prob) | {"top_logprobs": top_logprobs})
        return {"content": content, "refusal": None}

    def _render_token(self, id: int, logprob: float) -> Json:
        return {
            "token": format_token(self.tokenizer, id),
            "logprob": max(logprob, MIN_LOGPROB),
            "bytes": list(get_token_bytes(self.tokenizer, id)),
        }

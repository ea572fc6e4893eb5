"""Multi-turn chat. The model is stateless, so the prompt of each turn contains the conversation history."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, Unpack

from minigpt.alignment.format import HEADERS, Message, encode_conversation, get_tokenizer
from minigpt.alignment.messages import parse_messages
from minigpt.alignment.records import wrap_record_errors
from minigpt.alignment.template import BLANK_LINE
from minigpt.alignment.tools import run_tool_call, validate_tools
from minigpt.api import Model
from minigpt.generation.settings import Completion, GenerationOptions, GenerationSettings

log = logging.getLogger("minigpt")

MAX_TOOL_CALLS = 8  # per user message


def prepare_chat_request(
    model: Model, messages: Any, settings: GenerationSettings
) -> tuple[list[int], GenerationSettings, int]:
    """Return the prompt ids for `messages`, `settings` with a stop string added, and the dropped message count."""
    tokenizer, context_length = get_tokenizer(model), model.config.n_positions
    if not tokenizer.chat_template:
        with wrap_record_errors("the tokenizer cannot encode the role headers (`minigpt sft` extends its vocabulary)"):
            tokenizer.encode(HEADERS["user"] + HEADERS["assistant"])
        stop = BLANK_LINE if tokenizer.eot_id is None else "\n" + HEADERS["user"].strip()
        settings = replace(settings, stop=(*settings.stop, stop))  # stop before the next user turn
    token_budget = context_length - min(settings.max_tokens, context_length // 4)
    ids, dropped_count = encode_conversation(tokenizer, parse_messages(messages), token_budget)
    return ids, settings, dropped_count


def reply(
    model: Model,
    messages: Sequence[Message],
    max_tokens: int = 256,
    *,
    seed: int | None = None,
    **options: Unpack[GenerationOptions],
) -> Completion:
    """Generate the assistant's reply to `messages`. The keyword arguments are those of `Model.generate`."""
    ids, settings, _ = prepare_chat_request(model, messages, GenerationSettings(max_tokens, seed=seed, **options))
    return model.generate(ids, **asdict(settings))


def get_missing_template_warning(model: Model) -> str | None:
    """Return a warning if `model` has no chat template, and otherwise None."""
    if get_tokenizer(model).chat_template:
        return None
    return "this model has no chat template, so it may not follow instructions: fine-tune it with `minigpt sft`"


class Chat:
    """A conversation whose history is `messages`. `tools` is a list or a dict of functions with one string argument."""

    def __init__(
        self,
        model: Model,
        max_tokens: int = 256,
        *,
        system: str | None = None,
        tools: Any = (),
        seed: int | None = None,
        **options: Unpack[GenerationOptions],
    ) -> None:
        self.model, self.tools = model, validate_tools(tools)
        self.settings = GenerationSettings(max_tokens, seed=seed, **options)
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self.dropped_count = 0  # messages omitted from the latest prompt to fit the context
        if warning := get_missing_template_warning(model):
            log.warning(warning)

    def say(self, text: str) -> str:
        """Send the user message `text`, run any tool calls, and return the final assistant message."""
        for _ in self.stream(text):
            pass
        return self.messages[-1]["content"]

    def stream(self, text: str) -> Iterator[str]:
        """Send `text`, and yield the reply's deltas, tool calls and results included. Update `messages` at the end."""
        messages: list[Message] = [*self.messages, {"role": "user", "content": text}]
        for remaining_calls in range(MAX_TOOL_CALLS, -1, -1):
            ids, settings, self.dropped_count = prepare_chat_request(self.model, messages, self.settings)
            content = ""
            for text_delta in self.model.stream(ids, **asdict(settings)):
                content += text_delta
                yield text_delta
            messages.append({"role": "assistant", "content": content})
            result = run_tool_call(content, self.tools) if remaining_calls else None
            if result is None:
                break
            messages.append({"role": "tool", "content": result})
            yield f" -> {result}\n"
        self.messages = messages

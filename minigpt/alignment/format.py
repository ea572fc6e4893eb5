"""The chat format: a conversation, serialised as one token sequence.

    User:
    Name a colour.<|endoftext|>Assistant:
    Blue.<|endoftext|>

Only the end-of-text token ends a turn, and no text encodes to that token. So a message cannot inject another turn.
"""

import json
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from typing import NotRequired, TypedDict

from minigpt.alignment.template import ChatTemplate
from minigpt.api import Model
from minigpt.errors import MiniGPTError
from minigpt.tokenizer import Tokenizer


class Message(TypedDict):
    role: str
    content: str
    weight: NotRequired[int]  # present, as 0, only on an assistant message that is excluded from the loss


# A tool's result follows a space, so that it has the same tokens as when the model repeats it in a sentence.
HEADERS = {"system": "System:\n", "user": "User:\n", "assistant": "Assistant:\n", "tool": "Result: "}

# The built-in chat template. `sft` saves it with the model. Saved models are compared with this exact string.
TEMPLATE = (
    f"{{% set headers = {json.dumps(HEADERS)} %}}"
    "{% for message in messages %}{{ headers[message['role']] + message['content'] + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ headers['assistant'] }}{% endif %}"
)


def get_chat_template(tokenizer: Tokenizer) -> ChatTemplate:
    """Return the chat template of `tokenizer`, or the built-in template if it has none."""
    source = tokenizer.chat_template or TEMPLATE
    if not isinstance(source, str):
        raise MiniGPTError(f"the model's chat_template must be one Jinja template, not {source!r:.40}")
    return ChatTemplate(source, tokenizer)


def encode_conversation(
    tokenizer: Tokenizer, messages: Sequence[Message], token_budget: float = float("inf")
) -> tuple[list[int], int]:
    """Encode `messages` and the generation prompt. Return the ids, and the number of messages that were dropped.

    The oldest exchanges are dropped until the ids fit `token_budget`. A leading system message and the latest exchange
    are always kept.
    """
    template = get_chat_template(tokenizer)
    system_count = 1 if messages and messages[0]["role"] == "system" else 0

    @cache
    def encode_suffix(start: int) -> list[int]:
        return template.encode_messages([*messages[:system_count], *messages[start:]], add_generation_prompt=True).ids

    def fits_token_budget(start: int) -> bool:
        return len(encode_suffix(start)) <= token_budget

    start = system_count
    user_indices = [index for index in range(start + 1, len(messages)) if messages[index]["role"] == "user"]
    if user_indices and not fits_token_budget(start):
        start = user_indices[bisect_left(user_indices[:-1], True, key=fits_token_budget)]
    return encode_suffix(start), start - system_count


def encode_text(tokenizer: Tokenizer, text: str) -> list[int]:
    ids: list[int] = tokenizer.encode(text).tolist()
    return ids


def get_tokenizer(model: Model) -> Tokenizer:
    if model.tokenizer is None:
        raise MiniGPTError("this model has no tokenizer, so it cannot encode text")
    return model.tokenizer


def has_builtin_template(model: Model) -> bool:
    """Return whether `model` uses the built-in chat template, as it does after `sft`."""
    return get_tokenizer(model).chat_template == TEMPLATE

"""Parsing conversations: lists of messages in OpenAI's or ShareGPT's layout, and plain-text transcripts."""

import json
import math
import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

from minigpt.alignment.format import HEADERS, Message
from minigpt.errors import MiniGPTError

Fields = dict[str, Any]

ROLE_ALIASES = {
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function": "tool",
    "observation": "tool",
}
MESSAGE_WEIGHT_FIELDS = ("weight", "train", "training", "loss", "loss_mask")
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
TRANSCRIPT_START = re.compile(r"\s*(### ?)?(?:System|Human|User):")


def normalise_fields(value: Mapping[Any, Any]) -> Fields:
    """Return the fields of `value` keyed by snake_case name, omitting missing values: null, and pandas' NaN."""
    fields: Fields = {}
    for key, field in value.items():
        if field is None or (isinstance(field, float) and math.isnan(field)):
            continue
        name = re.sub(r"[\s-]+", "_", str(key).strip().lower())
        if fields.setdefault(name, field) != field:
            raise MiniGPTError(f"the field {name} appears twice, with different values")
    return fields


def parse_text(value: Any, name: str) -> str:
    """Return `value` as a string. A number or a Boolean becomes its JSON literal."""
    if isinstance(value, bool):
        return json.dumps(value)
    if not isinstance(value, str | Real):
        raise MiniGPTError(f"{name} must be text, not {value!r:.40}")
    return str(value)


def parse_flag(value: Any, name: str) -> bool:
    normalised = str(value).strip().lower()
    if normalised not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise MiniGPTError(f"{name} must be 0 or false (excluded from the loss), or 1 or true, not {value!r:.40}")
    return normalised in ("1", "1.0", "true")


def parse_messages(messages: Any, name: str = "messages", for_training: bool = False) -> list[Message]:
    """Validate and normalise `messages`. With `for_training`, also parse the fields that affect the loss."""
    if not isinstance(messages, list | tuple) or not messages:
        raise MiniGPTError(f"{name} must be a list of one or more messages, not {messages!r:.40}")
    return [_parse_message(message, f"{name}[{index}]", for_training) for index, message in enumerate(messages)]


def parse_transcript(text: str, user_labels: tuple[str, ...] = ("Human", "User")) -> list[Message] | None:
    r"""Parse a transcript such as "\n\nHuman: Hi.\n\nAssistant: Hello.". Return None if `text` is not one.

    Turns may also be separated by one newline, or start with ###. An empty last assistant message is kept.
    """
    first_label = TRANSCRIPT_START.match(text)
    if first_label is None:
        return None
    text = text.replace("\r\n", "\n")
    if first_label[1]:
        separator = "### ?"
    elif "\nAssistant:" in text and "\n\nAssistant:" not in text:
        separator = "\n"
    else:
        separator = "\n\n"
    labels = "|".join(["System", "Assistant", *user_labels])
    preamble, *parts = re.split(rf"(?:\A|{separator})({labels}):", text.lstrip())
    roles = [ROLE_ALIASES.get(label.lower(), label.lower()) for label in parts[::2]]
    if preamble or "user" not in roles or not ("assistant" in roles or text.startswith("\n\nHuman:")):
        return None
    return [{"role": role, "content": content.strip()} for role, content in zip(roles, parts[1::2], strict=True)]


def _parse_message(value: Any, name: str, for_training: bool) -> Message:
    if not isinstance(value, Mapping):
        raise MiniGPTError(f"{name} must have a role and a content, not be {value!r:.40}")
    fields = normalise_fields(value)
    raw_role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    role = str(raw_role).strip().lower()
    role = ROLE_ALIASES.get(role, role)
    call = ""
    if role == "function_call":  # LLaMA-Factory's role for a call
        role, content, call = "assistant", None, _format_tool_call([{"function": content}], f"{name}.value")
    elif fields.get("tool_calls"):
        call = _format_tool_call(fields["tool_calls"], f"{name}.tool_calls")
    elif fields.get("function_call"):
        call = _format_tool_call([{"function": fields["function_call"]}], f"{name}.function_call")
    if role not in HEADERS:
        raise MiniGPTError(f"{name}.role must be one of {', '.join(HEADERS)}, not {raw_role!r:.40}")

    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if call and content is None:
        content = ""
    if not (for_training or isinstance(content, str)):
        raise MiniGPTError(f"{name}.content must be text, not {content!r:.40}")
    message: Message = {"role": role, "content": parse_text(content, f"{name}.content") + call}
    if for_training and role == "assistant":
        if field := next(filter(fields.get, REASONING_FIELDS), None):
            raise MiniGPTError(f"{name}.{field} is not supported: move its text into content, or remove it")
        flags = [parse_flag(fields[field], f"{name}.{field}") for field in MESSAGE_WEIGHT_FIELDS if field in fields]
        if not all(flags):
            message["weight"] = 0
    return message


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _format_tool_call(calls: Any, name: str) -> str:
    """Convert the OpenAI tool call in `calls` to the syntax of tools.py. A single argument's name is omitted."""
    try:
        (function,) = (_decode_json(call["function"]) for call in calls)
        arguments = _decode_json(function["arguments"])
        argument = next(iter(arguments.values())) if len(arguments) == 1 else json.dumps(arguments, ensure_ascii=False)
        return f"[{function['name']}: {argument}]"
    except (TypeError, KeyError, ValueError, AttributeError, RecursionError):
        raise MiniGPTError(f"{name} must list one function, with a name and JSON arguments") from None


def _decode_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value

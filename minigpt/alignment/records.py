"""Parsing data sets. Every supported record layout is reduced to a prompt and its completions, best first.

A checkpoint stores a digest of the parsed records, so a run resumes only while its data parses to the same values.
"""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from minigpt.alignment import record_fields as schema
from minigpt.alignment.format import Message
from minigpt.alignment.messages import Fields, normalise_fields, parse_messages, parse_text, parse_transcript
from minigpt.alignment.record_files import read_values
from minigpt.errors import MiniGPTError

log = logging.getLogger("minigpt")

TRANSCRIPT_FIELDS = ("prompt", "question", "query")  # the prompt fields whose text may be a transcript

Prompt = str | list[Message]
Data = str | Path | Iterable[Any]  # a file, or the records that it would hold
ParsedRecord = tuple[Prompt, list[str]]
Parser = Callable[[Any], ParsedRecord | None]  # None for a record that is excluded from the loss


class Record(NamedTuple):
    location: str  # for error messages: "data.jsonl, record 2 (line 2)"
    prompt: Prompt
    completions: list[str]


def read_records(data: Data, parse: Parser) -> list[Record]:
    """Parse each record of `data` with `parse`. An error names the location of the first invalid record."""
    if isinstance(data, str | Path):
        name, values = (
            str(data),
            read_values(Path(data).expanduser(), parse is parse_prompt_record, schema.RECORD_FIELDS),
        )
    elif isinstance(data, Iterable) and not isinstance(data, Mapping):
        name, values = "the data", (("", value) for value in data)
    else:
        raise MiniGPTError(f"data must be a file path or a list of records, not {data!r:.40}")
    records, excluded_count, field_names = [], 0, set[str]()
    for record_number, (line_suffix, value) in enumerate(values, start=1):
        location = f"{name}, record {record_number}{line_suffix}"
        with wrap_record_errors(location):
            parsed = parse(value)
        if parsed is None:
            excluded_count += 1
        else:
            records.append(Record(location, *parsed))
        if isinstance(value, Mapping):
            field_names.update(normalise_fields(value))
    if not records:
        exception = " except those with label false or weight 0" if excluded_count else ""
        raise MiniGPTError(f"{name} contains no records{exception}")
    if excluded_count:
        log.warning(f"{name}: excluded {excluded_count:,} of the records, which have label false or weight 0")
    if metadata := sorted(filter(schema.is_metadata, field_names.difference(schema.RECORD_WEIGHT_FIELDS))):
        log.info(f"{name}: ignored as metadata: {', '.join(metadata):.200}")
    return records


def parse_demonstration(value: Any) -> ParsedRecord | None:
    """Parse `value` as an SFT record: a prompt and one target completion."""
    fields = _parse_fields(value)
    prompt, name = _parse_prompt(fields), _find_field(fields, schema.COMPLETION_FIELDS)
    if name is not None:
        raw_completion = _get_first_answer(fields) if name == "answers" else fields[name]
        prompt, completion = _parse_completion(prompt, raw_completion, name)
        if prompt is None or not (_find_field(fields, schema.INSTRUCTION_FIELDS) or _has_user_text(prompt, fields)):
            raise _create_missing_field_error("instruction, prompt or messages", fields)
        prompt = _remove_final_completion(prompt, [completion])
    elif isinstance(prompt, list) and (name := _find_field(fields, schema.CONVERSATION_FIELDS)):
        indices = [index for index, message in enumerate(prompt) if message["role"] == "assistant"]
        if not indices:
            raise MiniGPTError(f"{name} has no assistant message to train on")
        last_index = max((index for index in indices if "weight" not in prompt[index]), default=indices[-1])
        prompt, completion = prompt[:last_index], prompt[last_index]  # later messages add nothing to the loss
    else:
        expected = "output" if "instruction" in fields else "completion, output or messages"
        raise _create_missing_field_error(expected, fields)

    schema.reject_unused_text(fields, _collect_texts(prompt, [completion]))
    if not schema.is_field_included(fields):
        return None
    if completion.get("weight") == 0:  # earlier assistant messages may still count
        has_target = any(message["role"] == "assistant" and "weight" not in message for message in to_messages(prompt))
        return parse_demonstration(to_messages(prompt)) if has_target else None
    if not completion["content"].strip():
        raise MiniGPTError(f"the completion in {name} is empty")
    return prompt, [completion["content"]]


def parse_ranking(value: Any) -> ParsedRecord | None:
    """Parse `value` as a preference record: an optional prompt and two or more completions, best first."""
    fields = _parse_fields(value)
    prompt, completions = _parse_ranked_completions(fields)
    schema.reject_unused_text(fields, _collect_texts(prompt, completions))
    if not schema.is_field_included(fields) or any(completion.get("weight") == 0 for completion in completions):
        return None
    return prompt, [completion["content"] for completion in completions]


def parse_prompt_record(value: Any) -> ParsedRecord:
    """Parse `value` as a prompt: a line of text, or a record in any supported layout."""
    fields = _parse_fields({"prompt": value} if isinstance(value, str) else value)
    prompt = _parse_prompt(fields)
    for name in filter(fields.__contains__, ("chosen", *schema.RANKING_FIELDS, *schema.COMPLETION_FIELDS)):
        completion = fields[name]
        if name in schema.RANKING_FIELDS and isinstance(completion, list):
            completion = next(iter(completion), None)
        is_message_list = isinstance(completion, list) and completion and isinstance(completion[0], Mapping)
        if isinstance(completion, str) or is_message_list:
            prompt, _ = _parse_completion(prompt, completion, name)  # it may be a full conversation
            break
    if prompt is None:
        raise _create_missing_field_error("prompt, instruction or messages", fields)
    schema.reject_unused_text(fields, _collect_texts(prompt))
    while isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
        prompt.pop()
    return _remove_weight_fields(prompt), []


@contextmanager
def wrap_record_errors(location: str) -> Iterator[None]:
    """Prefix `location` to the message of any MiniGPTError that the block raises."""
    try:
        yield
    except MiniGPTError as error:
        raise MiniGPTError(f"{location}: {error}") from None


def to_messages(prompt: Prompt) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}] if prompt else []
    return prompt


def to_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "".join(message["content"] + "\n" for message in prompt)


def _parse_fields(value: Any) -> Fields:
    """Parse `value` to fields. A bare message list or transcript, or a transcript in `text`, maps to `messages`."""
    if isinstance(value, list):
        return {"messages": value}
    if isinstance(value, str) and (transcript := parse_transcript(value)):
        return {"messages": transcript}
    if not isinstance(value, Mapping):
        raise MiniGPTError(f"a record must be an object with named fields, not {value!r:.40}")
    fields = normalise_fields(value)
    if any(_is_open_transcript(fields.get(name)) for name in TRANSCRIPT_FIELDS):
        for name in (*schema.COMPLETION_FIELDS, *schema.PAIR_FIELDS):  # remove the space after "Assistant:"
            if isinstance(fields.get(name), str):
                fields[name] = fields[name].strip()
    if not _find_field(fields, (*schema.CONVERSATION_FIELDS, *schema.USER_FIELDS)):
        for name in ("text", "transcript"):
            if isinstance(fields.get(name), str) and (transcript := parse_transcript(fields[name])):
                del fields[name]
                return fields | {"messages": transcript}
    return fields


def _is_open_transcript(value: Any) -> bool:
    return isinstance(value, str) and value.endswith("Assistant:") and bool(parse_transcript(value, ("Human",)))


def _parse_prompt(fields: Fields) -> Prompt | None:
    """Merge CONVERSATION_FIELDS and USER_FIELDS into one Prompt. A string `prompt` stays text, for base models."""
    conversation: list[Message] = []
    texts: dict[str, str] = {}
    for name in filter(fields.__contains__, (*schema.CONVERSATION_FIELDS, *schema.USER_FIELDS)):
        if (messages := _parse_conversation(fields[name], name)) is not None:
            conversation = _merge_conversations(conversation, messages, name)
        elif not (name == "prompt" and "instruction" in fields and schema.is_rendered_record(fields[name], fields)):
            texts[name] = parse_text(fields[name], name)

    parts: list[str] = []
    for name, text in texts.items():
        if conversation:
            if text not in _collect_texts(conversation):
                raise MiniGPTError(
                    f"{name} ({text!r:.40}) is not among the record's messages: add it, or remove {name}"
                )
        elif not parts or text not in schema.TextSet(parts if name in schema.INSTRUCTION_FIELDS else []):
            parts.append(text)
    preamble = _parse_preamble(fields)
    if parts:
        text = "\n\n".join(parts)
        if next(iter(texts)) == "prompt" and not preamble:
            return text
        conversation = [{"role": "user", "content": text}]
    if preamble[:1] == conversation[:1] and len(preamble) == 1:  # `system` repeats the first message
        preamble = []
    return preamble + conversation or None


def _parse_preamble(fields: Fields) -> list[Message]:
    """Return the system message in `fields`, including any tool definitions, followed by the history."""
    texts = [parse_text(fields[name], name) for name in schema.SYSTEM_FIELDS if fields.get(name)]
    for name in filter(fields.get, schema.TOOL_FIELDS):
        tools = fields[name]
        if tools != "[]":
            texts.append("Tools: " + (tools if isinstance(tools, str) else json.dumps(tools, ensure_ascii=False)))
    messages: list[Message] = [{"role": "system", "content": "\n\n".join(dict.fromkeys(texts))}] if texts else []
    for name in filter(fields.get, schema.HISTORY_FIELDS):
        history = fields[name]
        if isinstance(history, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
            roles = "user", "assistant"
            history = [{"role": roles[index], "content": pair[index]} for pair in history for index in (0, 1)]
        messages += parse_messages(history, name, for_training=True)
    return messages


def _parse_conversation(value: Any, name: str) -> list[Message] | None:
    """Parse `value`, the prompt field `name`, into messages. Return None if it is plain text."""
    is_conversation_field = name in schema.CONVERSATION_FIELDS
    may_be_transcript = isinstance(value, str) and (is_conversation_field or name in TRANSCRIPT_FIELDS)
    # "User: ..." is not a transcript here: it is a common way to write a prompt for a base model.
    if may_be_transcript and (transcript := parse_transcript(value, user_labels=("Human",))):
        return transcript[:-1] if transcript[-1] == {"role": "assistant", "content": ""} else transcript
    is_message_list = isinstance(value, list) and any(isinstance(item, Mapping) for item in value)
    return parse_messages(value, name, for_training=True) if is_conversation_field or is_message_list else None


def _merge_conversations(first: list[Message], second: list[Message], name: str) -> list[Message]:
    """Return the longer of the conversations `first` and `second`. The shorter must be a prefix of it."""
    shorter, longer = sorted([first, second], key=len)
    if longer[: len(shorter)] != shorter:
        raise MiniGPTError(f"{name} differs from the record's other messages: keep one conversation")
    return longer


def _parse_ranked_completions(fields: Fields) -> tuple[Prompt, list[Message]]:
    if name := _find_field(fields, schema.RANKING_FIELDS):
        if not isinstance(fields[name], list) or len(fields[name]) < 2:
            raise MiniGPTError(f"{name} must list two or more completions, best first, not {fields[name]!r:.40}")
        values = {f"{name}[{index}]": completion for index, completion in enumerate(fields[name])}
    else:
        values = {name: fields.get(name) for name in schema.PAIR_FIELDS}
        if missing_names := [name for name in values if name not in fields]:
            expected = missing_names[0] if len(missing_names) == 1 else "chosen and rejected, or ranked"
            raise _create_missing_field_error(expected, fields)
    candidates_name = _find_field(fields, ("answers", *schema.CANDIDATE_FIELDS))
    if candidates_name and all(isinstance(value, int) for value in values.values()):
        raise MiniGPTError(
            f"{' and '.join(values)} must contain the completions' text, not indices into {candidates_name}"
        )
    record_prompt = _parse_prompt(fields)
    pairs = [_parse_completion(record_prompt, value, name) for name, value in values.items()]
    prompts, completions = zip(*pairs, strict=True)
    prompt, *other_prompts = (
        _remove_weight_fields(_remove_final_completion(prompt or "", completions)) for prompt in prompts
    )
    if any(other != prompt for other in other_prompts):
        raise MiniGPTError(f"{' and '.join(values)} must differ in their last message only")
    return prompt, list(completions)


def _parse_completion(prompt: Prompt | None, value: Any, name: str) -> tuple[Prompt | None, Message]:
    """Return the prompt and the completion. `value` is text, or a conversation that may repeat the prompt."""
    prompt_messages = to_messages(prompt or "")
    if isinstance(value, list | Mapping):
        messages = parse_messages(value if isinstance(value, list) else [value], name, for_training=True)
    else:
        text = parse_text(value, name)
        messages = parse_transcript(text) or []
        known_texts = _collect_texts(messages)
        user_texts = (message["content"] for message in prompt_messages if message["role"] == "user")
        if not messages or not all(user_text in known_texts for user_text in user_texts):
            messages = [{"role": "assistant", "content": text}]  # a dialogue that answers another prompt is text
    *context, completion = messages
    if completion["role"] != "assistant":
        raise MiniGPTError(f"{name} must end with an assistant message")
    if not context:
        return prompt, completion
    if context[0]["role"] == "assistant":  # for example, a tool call that precedes the completion
        return prompt_messages + context, completion

    # `context` replaces the prompt. Only a system message or a history that precedes it may be missing from it.
    known_texts = _collect_texts(messages)
    prefix = list(takewhile(lambda message: message["content"] not in known_texts, prompt_messages))
    missing_messages = [message for message in prompt_messages[len(prefix) :] if message["content"] not in known_texts]
    if any(message["role"] != "assistant" for message in missing_messages) or (prefix and prefix[-1]["role"] == "user"):
        raise MiniGPTError(f"{name} is a full conversation, but lacks text of the record's prompt: make them agree")
    return prefix + context, completion


def _remove_final_completion(prompt: Prompt, completions: Sequence[Message]) -> Prompt:
    """Remove the last message of `prompt` if it duplicates one of `completions`, to prevent target leakage."""
    return prompt[:-1] if isinstance(prompt, list) and prompt and prompt[-1] in completions else prompt


def _get_first_answer(fields: Fields) -> Any:
    """Return the first of SQuAD's alternative `answers`: {"text": [...]}, or a list of strings or {"text": ...}."""
    answers = fields["answers"].get("text") if isinstance(fields["answers"], Mapping) else fields["answers"]
    answer = next(iter(answers), "") if isinstance(answers, list) else answers
    return answer.get("text") if isinstance(answer, Mapping) else answer


def _has_user_text(prompt: Prompt, fields: Fields) -> bool:
    is_conversation = _find_field(fields, schema.CONVERSATION_FIELDS) is not None
    return is_conversation or any(
        message["role"] == "user" and message["content"].strip() for message in to_messages(prompt)
    )


def _remove_weight_fields(prompt: Prompt) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    return [{"role": message["role"], "content": message["content"]} for message in prompt]


def _collect_texts(prompt: Prompt, completions: Sequence[Message] = ()) -> schema.TextSet:
    return schema.TextSet(message["content"] for message in (*to_messages(prompt), *completions))


def _find_field(fields: Fields, names: Iterable[str]) -> str | None:
    return next((name for name in names if name in fields), None)


def _create_missing_field_error(expected: str, fields: Fields) -> MiniGPTError:
    return MiniGPTError(f"missing field {expected} (the record has {list(fields)!r:.100})")

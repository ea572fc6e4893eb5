"""Classification of record fields. Text in an unrecognised field may be part of the prompt, so it is rejected."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from minigpt.alignment.messages import Fields, parse_flag
from minigpt.errors import MiniGPTError

# The parts of a prompt, in the order in which they are joined.
SYSTEM_FIELDS = ("system", "system_prompt", "system_message", "system_instruction")
TOOL_FIELDS = ("tools", "functions")
HISTORY_FIELDS = ("history", "chat_history")
CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
INSTRUCTION_FIELDS = ("instruction", "prompt", "question", "query", "problem")
CONTEXT_FIELDS = ("input", "inputs", "context", "passage")
USER_FIELDS = (*INSTRUCTION_FIELDS, *CONTEXT_FIELDS)
PROMPT_FIELDS = (*SYSTEM_FIELDS, *TOOL_FIELDS, *HISTORY_FIELDS, *CONVERSATION_FIELDS, *USER_FIELDS)

COMPLETION_FIELDS = ("output", "completion", "response", "answer", "answers", "solution", "targets")
# Candidate or reference completions beside the prompt, as in UltraFeedback. No stage reads them.
CANDIDATE_FIELDS = ("completions", "responses", "generations", "correct_answers", "incorrect_answers", "ground_truth")
RANKING_FIELDS = ("ranked", "ranking")
PAIR_FIELDS = ("chosen", "rejected")
RECORD_FIELDS = frozenset([*PROMPT_FIELDS, *COMPLETION_FIELDS, *CANDIDATE_FIELDS, *RANKING_FIELDS, *PAIR_FIELDS])
RECORD_WEIGHT_FIELDS = ("label", "kto_tag", "weight")

# A field is metadata if the last word of its name is one of these, in the singular or the plural.
METADATA_WORDS = frozenset(
    """
    id idx index uid uuid guid key hash source src origin url uri link file filename path dataset subset split version
    meta metadata info note comment tag label category categories class type kind domain subject topic title genre
    level difficulty quality status score rating lang language locale license licence author annotator reviewer creator
    remark annotation model generator name date time timestamp created updated at by format
    """.split()  # noqa: SIM905
)
IDENTIFIER = re.compile(r"https?://\S+|(?=[^\d]*\d)[\w.:/-]{8,}", re.ASCII)  # a URL, hash, UUID or timestamp
TEMPLATE_MARKUP = re.compile(r"###|\[INST]|<\||Human:")


def is_field_included(fields: Fields) -> bool:
    """Return False if `fields` excludes the record from the loss, as for an undesirable KTO completion."""
    flags = [parse_flag(fields[name], name) for name in RECORD_WEIGHT_FIELDS[1:] if name in fields]
    label = str(fields.get("label")).strip().lower()
    if label in ("0", "0.0", "-1"):
        raise MiniGPTError(
            f"label is {label}, which may be a class or an undesirable completion: "
            "write false to exclude the record from the loss, or rename the field to _label to ignore it"
        )
    return all(flags) and label != "false"


def is_metadata(name: str) -> bool:
    last_word = name.rpartition("_")[2]
    return name.startswith(("_", "meta")) or not METADATA_WORDS.isdisjoint([last_word, last_word.removesuffix("s")])


class TextSet:
    """A set of strings with case- and whitespace-insensitive comparison. Blank text is always a member."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._keys = {"", *map(self._normalise_text, texts)}

    def __contains__(self, text: str) -> bool:
        return self._normalise_text(text) in self._keys

    @staticmethod
    def _normalise_text(text: str) -> str:
        return " ".join(text.casefold().split())


def is_rendered_record(value: Any, fields: Fields) -> bool:
    """Return whether `value` is a templated copy of the prompt and completion in `fields`, like Alpaca's `text`."""

    def contains_field_text(names: Iterable[str]) -> bool:
        texts = (text for name in names if fields.get(name) is not value for text in _iterate_texts(fields.get(name)))
        return any(text.strip() and text.strip() in value for text in texts)

    if not isinstance(value, str) or not TEMPLATE_MARKUP.search(value):
        return False
    return contains_field_text(USER_FIELDS) and contains_field_text(COMPLETION_FIELDS)


def reject_unused_text(fields: Fields, used_texts: TextSet) -> None:
    """Raise if an unrecognised field in `fields` has text that is neither an identifier nor a copy of `used_texts`."""
    for name, value in fields.items():
        if name in RECORD_FIELDS or name in RECORD_WEIGHT_FIELDS or is_metadata(name):
            continue
        if name == "task" and re.fullmatch(r"[\w.-]+", str(value), re.ASCII):  # a task's name, not an instruction
            continue
        texts = (text for text in _iterate_texts(value) if not IDENTIFIER.fullmatch(text))
        text = next((text for text in texts if text not in used_texts), None)
        if text is not None and not is_rendered_record(value, fields):
            raise MiniGPTError(
                f"the field {name!r:.40} is unknown, so its text {text!r:.40} would be lost: "
                f"move it into instruction, input or messages, or rename the field to _{name:.40} to ignore it"
            )


def _iterate_texts(value: Any) -> Iterator[str]:
    """Recursively yield every string in the JSON `value`, except those under metadata keys."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, Mapping):
            pending += [item for key, item in value.items() if not is_metadata(str(key).lower())]
        elif isinstance(value, list | tuple):
            pending += reversed(value)

"""Splitting a JSON, JSON Lines or text file into records."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from minigpt.errors import MiniGPTError

NOT_SPACE = re.compile(r"\S")
JSON_START = re.compile(r'\s*(\[\s*[{"]|\{\s*")')
JSON_STRUCTURE = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[ *\n|\s*\[\s*"[^"\n]*"\s*,\s*"')
VALUE_END = re.compile(r"[ \t,]*(\n|\Z|\{)")


class FloatLiteral(float):
    """A JSON number whose `str` is its literal in the file: the answer 2.50 stays "2.50"."""

    literal: str

    def __new__(cls, literal: str) -> Self:
        number = super().__new__(cls, literal)
        number.literal = literal
        return number

    def __str__(self) -> str:
        return self.literal


DECODER = json.JSONDecoder(parse_float=FloatLiteral)


def read_values(path: Path, allow_lines: bool, record_fields: frozenset[str]) -> Iterator[tuple[str, Any]]:
    """Return an iterator of (location suffix, record). The suffix is " (line N)", or empty if the line is unknown.

    A top-level object with one list, such as {"data": [...]}, is unwrapped, unless the key is in `record_fields`.
    """
    text = _read_text(path, allow_lines)
    if allow_lines and path.suffix.lower() not in (".json", ".jsonl") and not _is_json(text):
        if re.match(r"\s*Human:", text) and "\nAssistant:" in text:
            raise MiniGPTError(f"{path} is a transcript, not one prompt per line: save each conversation as JSON Lines")
        lines = enumerate(map(str.strip, text.split("\n")), start=1)
        return ((f" (line {line_number})", line) for line_number, line in lines if line)
    values = list(_decode_values(text, path))
    root = values[0][1] if len(values) == 1 else None
    if isinstance(root, dict) and len(root) == 1 and next(iter(root)).strip().lower() not in record_fields:
        (root,) = root.values()
    if not isinstance(root, list) or (root and _is_message(root[0])):  # a bare list of messages is one record
        return iter(values)
    return (("", value) for value in root)


def _read_text(path: Path, allow_lines: bool) -> str:
    if path.suffix.lower() in (
        ".csv",
        ".tsv",
        ".xlsx",
        ".parquet",
    ):  # its header and columns would be parsed as prompts
        raise MiniGPTError(f"{path} is a table: save it as JSON Lines" + ", or as lines of text" * allow_lines)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise MiniGPTError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise MiniGPTError(f"{path} is not UTF-8 text (byte {error.start:,}): save it as UTF-8") from None
    if "\0" in text:
        raise MiniGPTError(f"{path} is not UTF-8 text (it contains NUL bytes): save it as UTF-8")
    return text


def _is_json(text: str) -> bool:
    """Return whether `text` is intended as JSON, even if invalid. The line `["Hamlet"] who wrote it?` is prose."""
    if not JSON_START.match(text):
        return False
    try:
        _, end = DECODER.raw_decode(text, len(text) - len(text.lstrip()))
    except (ValueError, RecursionError):
        return bool(JSON_STRUCTURE.match(text))
    return bool(VALUE_END.match(text, end)) or "\n" in text[:end].strip()


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and (value.keys() >= {"role", "content"} or value.keys() >= {"from", "value"})


def _decode_values(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    line, start, end = 1, 0, 0
    while match := NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, match.start()), match.start()
        try:
            value, end = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise MiniGPTError(f"{path} is not valid JSON or JSON Lines, from line {line} on: {error}") from None
        yield f" (line {line})", value

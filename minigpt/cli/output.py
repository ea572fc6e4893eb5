"""Output formatting. Results go to stdout; progress and log messages go to stderr."""

import json
import math
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from minigpt.plotting import escape_unprintable_text

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table


def create_console(stderr: bool = False) -> "Console":
    """Return a console with markup disabled. For colour, pass it a `rich.text.Text`."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def create_table(*headings: str, right: Iterable[str] = ()) -> "Table":
    """Return an empty table, with the columns named in `right` aligned to the right."""
    from rich.table import Column, Table

    columns = [Column(name, justify="right" if name in right else "left", overflow="fold") for name in headings]
    return Table(*columns, box=None, pad_edge=False, header_style="bold")


def print_json(result: Any) -> None:
    print(json.dumps(_replace_non_finite_floats(result), allow_nan=False))


def _replace_non_finite_floats(value: Any) -> Any:
    """Recursively replace NaN and infinity in `value`, which JSON cannot represent, with None."""
    if isinstance(value, dict):
        return {key: _replace_non_finite_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite_floats(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def escape_text(text: str | bytes) -> str:
    r"""Escape `text`, a string or bytes, for a terminal: a newline as \n, and an incomplete UTF-8 sequence as \xe2."""
    return escape_unprintable_text(text.decode("utf-8", "backslashreplace") if isinstance(text, bytes) else text)


def escape_control_characters(text: str) -> str:
    r"""Escape every control character in `text` except newline and tab: for example, ESC as \x1b."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: escape_text(match[0]), text)


def format_bar(fraction: float, width: int = 30) -> str:
    """Return a bar of `fraction` × `width` characters, with a resolution of an eighth of a character."""
    full_blocks, eighths = divmod(round(fraction * width * 8), 8)
    return "█" * full_blocks + " ▏▎▍▌▋▊▉"[eighths].strip()

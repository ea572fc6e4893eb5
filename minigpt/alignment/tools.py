"""Tool calling. A model calls a tool by ending its turn with `[name: argument]`:

    Assistant:
    [calculator: 1234 * 5678]<|endoftext|>Result: 7006652<|endoftext|>Assistant:
    That is 7006652.<|endoftext|>

The caller parses the call, runs the tool, appends the result as a tool message, and resumes generation.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from minigpt.errors import MiniGPTError

Tools = Mapping[str, Callable[[str], Any]]  # keyed by tool name

NAME_PATTERN = r"[\w.-]+"
MAX_RESULT_LENGTH = 1000


def run_tool_call(text: str, tools: Tools) -> str | None:
    """Run the tool call at the end of `text` and return its result. Return None if `text` calls none of `tools`."""
    text = text.rstrip()
    calls = [call for call in re.finditer(rf"\[({NAME_PATTERN}):", text) if call[1] in tools]
    if not calls or not text.endswith("]"):
        return None
    name, argument = calls[-1][1], text[calls[-1].end() : -1].strip()
    try:
        return str(tools[name](argument))[:MAX_RESULT_LENGTH]
    except Exception as error:  # the argument is untrusted, and the error message is the model's feedback
        return f"error: {error}"[:MAX_RESULT_LENGTH]


def validate_tools(tools: Any) -> Tools:
    """Return `tools`, a mapping or a list of named functions, as a dict keyed by name."""
    if isinstance(tools, list | tuple):
        tools = {getattr(function, "__name__", None): function for function in tools}
    if not isinstance(tools, Mapping):
        raise MiniGPTError(f"tools must be a list of functions, or a dict of them by name, not {tools!r:.40}")
    for name, function in tools.items():
        if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name) or not callable(function):
            raise MiniGPTError(
                f"a tool must be a function whose name matches {NAME_PATTERN}, not {name!r}: {function!r:.40}"
            )
    return dict(tools)

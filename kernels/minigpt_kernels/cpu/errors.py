"""Convert a compilation failure to a one-line error. This module does not import Numba."""

import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from minigpt.errors import MiniGPTError

MAX_CAUSE_LENGTH = 200


def summarise_error(error: Exception) -> str:
    """Return the root cause of `error` in one line. Numba nests one report per function in the call chain."""
    message = re.sub(r"\x1b\[[0-9;]*m", "", str(error))  # terminal colours
    message = re.split(r"Failed in \w+ mode pipeline.*", message)[-1]
    message = re.split(r"^\s*(?:There are \d+ candidate|During:|File \")", message, flags=re.MULTILINE)[0]
    return textwrap.shorten(f"{type(error).__name__}: {message}", MAX_CAUSE_LENGTH, placeholder=" ...")


@contextmanager
def wrap_compile_errors(function: Callable[..., Any]) -> Iterator[None]:
    """Raise `MiniGPTError` for a failure to compile `function`, with the original error as its cause."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Numba, llvmlite and the IR emitters share no exception class
        name = f"{function.__module__}.{function.__qualname__}"
        raise MiniGPTError(
            f"Numba cannot compile the kernel {name} ({summarise_error(error)}): "
            'use --backend numpy, or backend="numpy" in Python'
        ) from error

"""Converts file system errors into one-line messages."""

from collections.abc import Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

from minigpt.errors import MiniGPTError
from minigpt_weights.files import format_error_message


@contextmanager
def wrap_errors(prefix: str) -> Iterator[None]:
    """Re-raise an OSError or SafetensorError as a MiniGPTError whose message starts with `prefix`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise MiniGPTError(f"{prefix}: {format_error_message(error)}") from error

"""The exception type for invalid input."""

from collections.abc import Iterator
from contextlib import contextmanager


class MiniGPTError(ValueError):
    """Invalid input. The message is one line that names the cause."""


@contextmanager
def reraise_as_minigpt_error(*error_types: type[Exception]) -> Iterator[None]:
    """Re-raise an exception of any of `error_types` as a MiniGPTError with the same message."""
    try:
        yield
    except error_types as error:
        raise MiniGPTError(str(error)) from error

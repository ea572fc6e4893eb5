"""The types of training settings, and their validation with pydantic."""

import json
import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, TypeAdapter, ValidationError

from minigpt.errors import MiniGPTError


def _wrap_string(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveFloat = Annotated[FiniteFloat, Field(gt=0)]
NonNegativeFloat = Annotated[FiniteFloat, Field(ge=0)]
Fraction = Annotated[FiniteFloat, Field(ge=0, lt=1)]
Probability = Annotated[FiniteFloat, Field(ge=0, le=1)]
Strings = Annotated[tuple[str, ...], BeforeValidator(_wrap_string)]  # a single string is a tuple of one
StringSet = Annotated[Strings, AfterValidator(lambda strings: tuple(sorted(set(strings))))]

_get_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter[Any])


def validate_fields(config: Any) -> None:
    """Validate each field of the dataclass `config` against its annotation, and store it as a built-in type."""
    for field in fields(config):
        value = _convert_to_builtin_type(getattr(config, field.name))
        with _wrap_validation_errors(field.name):
            vars(config)[field.name] = _get_adapter(field.type).validate_python(value, strict=True)


def validate_json_value(name: str, annotation: Any, value: Any) -> Any:
    """Validate `value` as JSON, in which an array satisfies either a list or a tuple `annotation`."""
    with _wrap_validation_errors(name):
        return _get_adapter(annotation).validate_json(
            json.dumps(_convert_to_builtin_type(value), default=repr), strict=True
        )


@contextmanager
def _wrap_validation_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise MiniGPTError(_format_error(name, error)) from None


def _convert_to_builtin_type(value: Any) -> Any:
    """Convert NumPy scalars, paths and lists in `value` to the built-in types that strict validation accepts."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, list | tuple):
        return tuple(map(_convert_to_builtin_type, value))
    return value


def _format_error(name: str, error: ValidationError) -> str:
    details = error.errors()[0]
    if details["type"] == "value_error":  # raised by one of this project's validators, which names the setting
        return str(details["ctx"]["error"])
    indices = "".join(f"[{index}]" for index in details["loc"] if isinstance(index, int))
    requirement = details["msg"].replace("Input should", "must").replace("valid tuple", "list")
    return f"{name}{indices} {requirement}, not {reprlib.repr(details['input'])}"

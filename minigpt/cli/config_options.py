"""Command-line flags for user-defined fields of the model's Config."""

import inspect
import json
from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import typer

from minigpt.model.config import GPT2_FIELDS, Config

PANEL = "Fields added to Config"


def add_config_options[F: Callable[..., None]](command: F) -> F:
    """Replace the `**kwargs` in the signature of `command`, which Typer reads, by a flag per user-defined field."""
    signature = inspect.signature(command)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    for field in fields(Config):
        if field.name not in GPT2_FIELDS and field.name not in signature.parameters:
            annotation = _create_annotation(field)
            parameters.append(
                inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
    vars(command)["__signature__"] = signature.replace(parameters=parameters)
    return command


def _create_annotation(field: Field[Any]) -> Any:
    """Return the Typer annotation of the flag for `field`. A non-scalar value is parsed as JSON."""
    flag = field.name.replace("_", "-")
    default = "" if field.default is MISSING else f": {field.default!r} by default"
    settings: dict[str, Any] = {"help": f"Config.{field.name}{default}.", "rich_help_panel": PANEL}
    value_type = _get_value_type(get_type_hints(Config)[field.name])
    if value_type is bool:
        return Annotated[bool | None, typer.Option(f"--{flag}/--no-{flag}", **settings)]
    if value_type in (int, float, str):
        return Annotated[value_type | None, typer.Option(f"--{flag}", **settings)]
    return Annotated[object, typer.Option(f"--{flag}", metavar="JSON", parser=json.loads, **settings)]


def _get_value_type(annotation: Any) -> Any:
    """Return T for the annotation `T | None`, or for a Literal whose values have type T."""
    arguments = [argument for argument in get_args(annotation) if argument not in (None, type(None))]
    if get_origin(annotation) is Literal:
        return type(arguments[0])
    if get_origin(annotation) in (Union, type(int | None)) and len(arguments) == 1:  # two classes before Python 3.14
        return _get_value_type(arguments[0])
    return annotation

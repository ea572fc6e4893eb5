"""Shared options and output helpers of the `inspect` subcommands."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minigpt.cli.options import (
    BackendOption,
    JsonOption,
    ModelOption,
    PrecisionOption,
    ThreadsOption,
    load_model,
    read_text_argument,
)
from minigpt.cli.output import create_console, create_table, escape_text, print_json
from minigpt.defaults import DEFAULT_MODEL

if TYPE_CHECKING:
    from minigpt.api import Model
    from minigpt.ops.arrays import Array

NUMBER_PATTERN = re.compile(r"[+-]?[\d.,]+%?")
TextArgument = Annotated[str, typer.Argument(help="The text, or - to read standard input.")]
OutOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Also save a plot as .png, .svg or .pdf.")]
TopOption = Annotated[int, typer.Option("--top", "-n", metavar="N", help="The number of results to list.")]


@dataclass
class InspectContext:
    """The options of every subcommand, and the model that they select."""

    as_json: JsonOption = False
    model: ModelOption = DEFAULT_MODEL
    backend: BackendOption = "auto"
    precision: PrecisionOption = "float32"
    threads: ThreadsOption = None

    @functools.cached_property
    def gpt(self) -> "Model":
        return load_model(self.model, self.backend, self.precision, self.threads)

    def tokenize_text(self, text: str, allow_special: bool) -> tuple["Array", list[str]]:
        """Return the token ids of the argument `text`, and the decoded text of each token."""
        ids = self.gpt.encode_sequence(read_text_argument(text), allow_special=allow_special)
        return ids, self.decode_ids(ids)

    def decode_ids(self, ids: "Array") -> list[str]:
        from minigpt.interpret.plots import decode_tokens

        return decode_tokens(self.gpt, ids)

    def print_result(self, result: dict[str, Any], headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Print `result` as JSON if `as_json`, or else `rows` as a table with right-aligned numeric columns."""
        if self.as_json:
            print_json({key: value.tolist() if hasattr(value, "tolist") else value for key, value in result.items()})
            return
        cells = [list(map(str, row)) for row in rows]
        columns = zip(headings, *cells, strict=True)
        numeric_headings = [name for name, *column in columns if all(map(NUMBER_PATTERN.fullmatch, column))]
        output_table = create_table(*headings, right=numeric_headings)
        for row in cells:
            output_table.add_row(*row)
        create_console().print(output_table)


def add_common_options(function: Callable[..., None]) -> Callable[..., None]:
    """Wrap `function` for Typer, replacing its first parameter with one option per field of `InspectContext`."""

    @functools.wraps(function)
    def run_subcommand(**options: Any) -> None:
        if options.get("out"):
            from minigpt.plotting import validate_figure_path

            validate_figure_path(options["out"])  # fail before the model loads
        context = InspectContext(**{field.name: options.pop(field.name) for field in fields(InspectContext)})
        function(context, **options)

    _, *own_parameters = inspect.signature(function).parameters.values()
    common_parameters = inspect.signature(InspectContext).parameters.values()
    vars(run_subcommand)["__signature__"] = inspect.Signature([*own_parameters, *common_parameters])
    return run_subcommand


def quote_token(token: str) -> str:
    return f'"{escape_text(token)}"'


def format_predictions(tokens: Iterable[str], probs: Iterable[float]) -> str:
    return "  ".join(f"{quote_token(token)} {p:.0%}" for token, p in zip(tokens, probs, strict=True))


def track_progress(tasks: list[Any]) -> Iterable[Any]:
    from rich.progress import track

    terminal = create_console(stderr=True)
    return track(tasks, "running the model", console=terminal, transient=True, disable=not terminal.is_terminal)


def compute_figure_size(count: int, item_size: float, minimum: float = 7, maximum: float = 40) -> float:
    """Return a figure dimension in inches: 2 + `count` × `item_size`, clamped to [`minimum`, `maximum`]."""
    return min(max(2 + count * item_size, minimum), maximum)

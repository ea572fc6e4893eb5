"""`minigpt lesson`: run one of the book's experiments, and save its figures."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from minigpt.cli.options import BackendOption, JsonOption, ModelOption, PrecisionOption, ThreadsOption
from minigpt.cli.output import print_json
from minigpt.defaults import DEFAULT_MODEL
from minigpt.lessons import TITLES, run_lesson


def run_command(
    name: Annotated[str | None, typer.Argument(help="The lesson to run. Omit it to list the lessons.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory for figures.")] = Path(
        "lesson-figures"
    ),
    quick: Annotated[bool, typer.Option("--quick", help="Run a reduced version that takes a few seconds.")] = False,
    data: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Your own text, table or idx file, if the lesson takes one. May be repeated."
        ),
    ] = None,
    as_json: JsonOption = False,
    model: ModelOption = DEFAULT_MODEL,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "float32",
    threads: ThreadsOption = None,
) -> None:
    """Run one of the book's experiments, print its results and save its figures."""
    if name is None:
        if as_json:
            print_json(TITLES)
        else:
            print("\n".join(f"{lesson_name:<12} {title}" for lesson_name, title in TITLES.items()))
        return
    findings = run_lesson(
        name,
        out=out,
        quick=quick,
        data=data or (),
        model=model,
        backend=backend,
        precision=precision,
        threads=threads,
        stream=sys.stderr if as_json else None,
    )
    if as_json:
        print_json(findings)

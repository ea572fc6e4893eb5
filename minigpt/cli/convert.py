"""`minigpt convert`: convert a GPT-2 checkpoint to a float32 model directory."""

from pathlib import Path
from typing import Annotated

import typer

from minigpt.cli.options import JsonOption
from minigpt.cli.output import escape_text, print_json
from minigpt.errors import MiniGPTError, reraise_as_minigpt_error


def run_command(
    source: Annotated[str, typer.Argument(help="A model's name, hub id or directory.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")],
    force: Annotated[bool, typer.Option("--force", help="Write into a directory that is not empty.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Convert any GPT-2 checkpoint to a float32 model directory."""
    from minigpt.loading import load
    from minigpt.storage import validate_output_directory
    from minigpt_weights.atomic import LOCK, STAGING

    out = validate_output_directory("--out", out)
    with reraise_as_minigpt_error(OSError):
        if not force and out.is_dir() and any(path.name not in (LOCK, STAGING) for path in out.iterdir()):
            raise MiniGPTError(
                f"--out {out} is not empty: choose another directory, or pass --force to replace its model"
            )
    model = load(source, backend="numpy")
    model.save(out)
    if as_json:
        print_json({"folder": str(out), "parameters": model.n_parameters, "tokenizer": model.tokenizer is not None})
    else:
        tokenizer = "and the tokenizer" if model.tokenizer else "(the source has no tokenizer)"
        print(f"Wrote {model.n_parameters:,} parameters {tokenizer} to {escape_text(str(out))}")

"""`minigpt sft`: run supervised fine-tuning on demonstrations."""

from pathlib import Path
from typing import Annotated, Any

import typer

from minigpt.cli import training_options as shared
from minigpt.cli.stage_options import add_stage_options


@add_stage_options(default_epochs=2, default_learning_rate="1e-4")
def run_command(
    invocation: typer.Context,
    data: Annotated[Path | None, typer.Argument(help="JSON or JSON Lines of prompts and target completions.")] = None,
    **flags: Any,
) -> None:
    """Fine-tune a model for chat on demonstrations."""
    from minigpt.alignment import train_sft

    options = shared.collect_options(invocation)
    shared.print_metrics(train_sft(options.pop("data", None), **options), options["out"], flags["as_json"])

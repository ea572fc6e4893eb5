"""`minigpt reward`: train a reward model on rankings."""

from typing import Any

import typer

from minigpt.cli import training_options as shared
from minigpt.cli.stage_options import RankingsFile, add_stage_options


@add_stage_options(default_epochs=1, default_learning_rate="1e-4")
def run_command(invocation: typer.Context, data: RankingsFile = None, **flags: Any) -> None:
    """Train a reward model on rankings of completions."""
    from minigpt.alignment import train_reward

    options = shared.collect_options(invocation)
    shared.print_metrics(train_reward(options.pop("data", None), **options), options["out"], flags["as_json"])

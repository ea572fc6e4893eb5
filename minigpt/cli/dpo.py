"""`minigpt dpo`: train a policy on rankings with direct preference optimisation."""

from typing import Annotated, Any

import typer

from minigpt.cli import training_options as shared
from minigpt.cli.stage_options import RankingsFile, add_stage_options


@add_stage_options(default_epochs=1, default_learning_rate="1e-5")
def run_command(
    invocation: typer.Context,
    data: RankingsFile = None,
    beta: Annotated[float | None, shared.create_option("B", "The KL coefficient: 0.3.", shared.OPTIMISER)] = None,
    **flags: Any,
) -> None:
    """Train a policy directly on rankings, instead of with reward and ppo."""
    from minigpt.alignment import train_dpo

    options = shared.collect_options(invocation)
    shared.print_metrics(train_dpo(options.pop("data", None), **options), options["out"], flags["as_json"])

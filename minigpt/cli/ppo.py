"""`minigpt ppo`: train a policy against a reward model with proximal policy optimisation."""

from pathlib import Path
from typing import Annotated, Any

import typer

from minigpt.cli import training_options as shared
from minigpt.cli.output import create_console, create_table, escape_text
from minigpt.cli.stage_options import add_stage_options
from minigpt.cli.training_options import create_option

ROLLOUTS, UPDATES = "Rollouts and rewards", shared.OPTIMISER


@add_stage_options(default_epochs=None, default_learning_rate="7e-5")
def run_command(
    invocation: typer.Context,
    data: Annotated[
        Path | None, typer.Argument(metavar="[PROMPTS]", help="Prompts: lines of text, JSON or JSON Lines.")
    ] = None,
    reward: Annotated[Path | None, create_option("DIR", "The output directory of `minigpt reward`.")] = None,
    steps: Annotated[int | None, create_option("N", "Batches of rollouts to train on: 40.")] = None,
    eval_every: Annotated[int | None, create_option("N", "Steps between evaluations and checkpoints: 20.")] = None,
    batch: Annotated[int | None, create_option("N", "Rollouts per step: 32.", ROLLOUTS)] = None,
    max_tokens: Annotated[
        int | None, create_option("N", "Tokens per completion: 20, or 64 for chat.", ROLLOUTS)
    ] = None,
    temperature: Annotated[float | None, create_option("T", "The sampling temperature: 1.", ROLLOUTS)] = None,
    beta: Annotated[float | None, create_option("B", "The KL coefficient, in reward per nat: 0.05.", ROLLOUTS)] = None,
    kl_limit: Annotated[
        float | None, create_option("NATS", "The KL per completion above which beta rises: 7.", ROLLOUTS)
    ] = None,
    gamma: Annotated[float | None, create_option("G", "The discount factor: 1.", ROLLOUTS)] = None,
    gae_lambda: Annotated[
        float | None, create_option("L", "The lambda of advantage estimation: 0.98.", ROLLOUTS)
    ] = None,
    minibatch: Annotated[int | None, create_option("N", "Rollouts per update: 16.", UPDATES)] = None,
    ppo_epochs: Annotated[int | None, create_option("N", "Passes over each step's rollouts: 1.", UPDATES)] = None,
    clip_range: Annotated[
        float | None, create_option("E", "The clip range of ratios and values: 0.2.", UPDATES)
    ] = None,
    value_weight: Annotated[
        float | None, create_option("W", "The coefficient of the value loss: 0.1.", UPDATES)
    ] = None,
    warmup: Annotated[int | None, create_option("N", "Learning-rate warm-up steps: 3.", UPDATES)] = None,
    **flags: Any,
) -> None:
    """Train a policy to maximise a reward model's score."""
    from minigpt.alignment import train_ppo

    options = shared.collect_options(invocation)
    configured_prompts = options.pop("prompts", None)
    metrics = train_ppo(options.pop("data", configured_prompts), **options)
    samples = [sample for sample in metrics.get("samples", ()) if "after" in sample]
    if samples and not flags["as_json"]:
        sample_table = create_table("prompt", "before", "after")
        sample_table.leading = 1
        for sample in samples:
            sample_table.add_row(*(escape_text(sample[column].strip()) for column in ("prompt", "before", "after")))
        create_console().print(sample_table)
    shared.print_metrics(metrics, options["out"], flags["as_json"])

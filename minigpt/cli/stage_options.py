"""The options shared by sft, reward, dpo and ppo, in addition to those in training_options.py."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from minigpt.cli import training_options as shared
from minigpt.cli.options import MODEL_PANEL, JsonOption, ThreadsOption
from minigpt.cli.training_options import OPTIMISER, create_option

DATA = "Data"

Command = Callable[..., None]

InitialModel = Annotated[
    str | None,
    create_option(
        "NAME", "Start from gpt2 (the default), distilgpt2, a hub id or a directory.", MODEL_PANEL, "--model", "-m"
    ),
]
Steps = Annotated[int | None, create_option("N", "Total training steps, instead of --epochs.")]
EvalEvery = Annotated[int | None, create_option("N", "Steps between evaluations and checkpoints: 100.")]
Validation = Annotated[Path | None, create_option("FILE", "Evaluate on this file, and train on all of the data.", DATA)]
Holdout = Annotated[float | None, create_option("FRACTION", "The validation fraction, up to 256 records: 0.1.", DATA)]
Batch = Annotated[int | None, create_option("N", "Records per step: 16.", OPTIMISER)]
Warmup = Annotated[
    int | None, create_option("N", "Learning-rate warm-up steps: 10, or a fifth of a short run.", OPTIMISER)
]
WeightDecay = Annotated[float | None, create_option("W", "AdamW's weight decay of matrices: 0.", OPTIMISER)]
RankingsFile = Annotated[
    Path | None, typer.Argument(help="JSON or JSON Lines of chosen and rejected completions, or of ranked lists.")
]


def add_stage_options(default_epochs: int | None, default_learning_rate: str) -> Callable[[Command], Command]:
    """Add the shared options to the signature that Typer reads. The command receives them as `**flags`.

    A parameter that the command declares replaces the shared option of that name. `default_epochs` and
    `default_learning_rate` affect only the help text, and `default_epochs=None` omits --epochs.
    """
    epochs_option = create_option("N", f"Passes over the data: {default_epochs}, or enough for 30 steps.")
    learning_rate_option = create_option(
        "R", f"The peak learning rate: {default_learning_rate}.", OPTIMISER, "--learning-rate", "--lr"
    )

    def declare_options(
        invocation: typer.Context,
        data: Path | None = None,
        out: shared.Out = None,
        resume: shared.Resume = False,
        config: shared.ConfigFile = None,
        epochs: Annotated[float | None, epochs_option] = None,
        steps: Steps = None,
        eval_every: EvalEvery = None,
        stop_at: shared.StopAt = None,
        seed: shared.Seed = None,
        as_json: JsonOption = False,
        model: InitialModel = None,
        backend: shared.BackendName = None,
        precision: shared.Precision = None,
        threads: ThreadsOption = None,
        validation: Validation = None,
        holdout: Holdout = None,
        batch: Batch = None,
        learning_rate: Annotated[float | None, learning_rate_option] = None,
        final_rate: shared.FinalRate = None,
        warmup: Warmup = None,
        weight_decay: WeightDecay = None,
        clip: shared.Clip = None,
        freeze: shared.Freeze = None,
    ) -> None:
        """Declare the shared options. Only the signature is used."""

    def extend_signature(command: Command) -> Command:
        parameters = {**inspect.signature(declare_options).parameters, **inspect.signature(command).parameters}
        if default_epochs is None:
            del parameters["epochs"]
        named_parameters = [parameter for parameter in parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
        vars(command)["__signature__"] = inspect.Signature(named_parameters)
        return command

    return extend_signature

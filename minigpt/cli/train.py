"""`minigpt train`: pre-train or fine-tune a model on text or token files."""

from pathlib import Path
from typing import Annotated, Any

import typer

from minigpt.cli import training_options as shared
from minigpt.cli.config_options import add_config_options
from minigpt.cli.options import JsonOption, ThreadsOption
from minigpt.cli.training_options import OPTIMISER, create_option

DATA_PANEL, NEW_MODEL_PANEL = "Data", "A new model"


@add_config_options
def run_command(
    invocation: typer.Context,
    files: Annotated[
        list[Path] | None, typer.Argument(help="UTF-8 text files, directories of them, or .bin token files.")
    ] = None,
    out: shared.Out = None,
    resume: shared.Resume = False,
    config: shared.ConfigFile = None,
    steps: Annotated[
        int | None, create_option("N", "Exactly this many updates. Default: up to 2000, or 100 with --model.")
    ] = None,
    eval_every: Annotated[
        int | None, create_option("N", "Steps between checkpoints: up to 400, or 50 with --model.")
    ] = None,
    early_stopping: Annotated[
        bool | None,
        typer.Option("--early-stopping", help="Stop when validation loss rises. On unless --steps is given."),
    ] = None,
    stop_at: shared.StopAt = None,
    seed: shared.Seed = None,
    as_json: JsonOption = False,
    model: shared.BaseModel = None,
    backend: shared.BackendName = None,
    precision: shared.Precision = None,
    threads: ThreadsOption = None,
    tokenizer: Annotated[
        str | None, create_option("NAME", "char (the default), gpt2, or bpe to learn one.", NEW_MODEL_PANEL)
    ] = None,
    vocab: Annotated[int | None, create_option("N", "The vocabulary size of bpe: 1024.", NEW_MODEL_PANEL)] = None,
    layers: Annotated[int | None, create_option("N", "Transformer blocks: 3.", NEW_MODEL_PANEL)] = None,
    heads: Annotated[int | None, create_option("N", "Attention heads: 4.", NEW_MODEL_PANEL)] = None,
    width: Annotated[int | None, create_option("N", "n_embd, a multiple of --heads: 96.", NEW_MODEL_PANEL)] = None,
    init_std: Annotated[
        float | None,
        create_option("STD", "The initial weights' standard deviation: 0.02 √(768 / width).", NEW_MODEL_PANEL),
    ] = None,
    context: Annotated[
        int | None, create_option("N", "Tokens in a sequence: 64, or 256 with --model.", DATA_PANEL)
    ] = None,
    holdout: Annotated[
        float | None, create_option("FRACTION", "The end of each file, kept for validation: 0.1.", DATA_PANEL)
    ] = None,
    eval_tokens: Annotated[
        int | None, create_option("N", "Validation tokens per evaluation: 32768, or 4096 with --model.", DATA_PANEL)
    ] = None,
    special: Annotated[
        bool | None,
        typer.Option("--special", help="Encode <|endoftext|> as the special token.", rich_help_panel=DATA_PANEL),
    ] = None,
    prompt: Annotated[str | None, create_option("TEXT", "The prompt of the samples.", DATA_PANEL)] = None,
    batch: Annotated[int | None, create_option("N", "Sequences in a batch: 16, or 2 with --model.", OPTIMISER)] = None,
    accumulate: Annotated[
        int | None, create_option("N", "Gradient accumulation: batches per step: 1.", OPTIMISER)
    ] = None,
    learning_rate: Annotated[
        float | None,
        create_option(
            "R", "The peak: 4e-3, less above width 96, or 1e-4 with --model.", OPTIMISER, "--learning-rate", "--lr"
        ),
    ] = None,
    final_rate: shared.FinalRate = None,
    warmup: Annotated[
        int | None, create_option("N", "Warm-up steps: 100, or 20 with --model; at most a fifth of --steps.", OPTIMISER)
    ] = None,
    betas: Annotated[
        tuple[float, float] | None, create_option("B1 B2", "The decay rates of AdamW's moments: 0.9 0.99.", OPTIMISER)
    ] = None,
    weight_decay: shared.WeightDecay = None,
    clip: shared.Clip = None,
    freeze: shared.Freeze = None,
    dropout: Annotated[float | None, create_option("FRACTION", "The dropout rate: 0.", OPTIMISER)] = None,
    **config_fields: Any,
) -> None:
    """Train a small GPT on your text, or fine-tune one with --model."""
    from minigpt.training.pretraining import train_on_text

    options: dict[str, Any] = {"files": None} | shared.collect_options(invocation)
    shared.print_metrics(train_on_text(**options), options["out"], as_json)

"""The options and the output that the training commands share. An omitted flag is None, so it overrides nothing."""

from pathlib import Path
from typing import Annotated, Any

import typer

from minigpt.cli.options import MODEL_PANEL
from minigpt.cli.output import escape_text, print_json
from minigpt.errors import MiniGPTError

OPTIMISER = "Optimiser"


def create_option(metavar: str, help: str, panel: str | None = None, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel)


Out = Annotated[Path | None, create_option("DIR", "The output directory, which is also the trained model.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue from the checkpoint in --out, with its settings.")]
ConfigFile = Annotated[Path | None, create_option("FILE.toml", "Settings named like these flags, which override them.")]
StopAt = Annotated[int | None, create_option("STEP", "Save and pause after this step.")]
Seed = Annotated[int | None, create_option("N", "The random seed: 0.")]
BaseModel = Annotated[
    str | None,
    create_option("NAME", "Start from gpt2, distilgpt2, a hub id or a directory.", MODEL_PANEL, "--model", "-m"),
]
BackendName = Annotated[
    str | None, create_option("NAME", "auto, numpy, numba, cupy, or your own module:Class.", MODEL_PANEL)
]
Precision = Annotated[str | None, create_option("NAME", "float32 (the default), bfloat16 or float64.", MODEL_PANEL)]
FinalRate = Annotated[float | None, create_option("R", "The final learning rate: a tenth of the peak.", OPTIMISER)]
WeightDecay = Annotated[float | None, create_option("W", "AdamW's weight decay, for matrices only: 0.1.", OPTIMISER)]
Clip = Annotated[float | None, create_option("NORM", "The maximum gradient norm, or 0 for no clipping: 1.", OPTIMISER)]
Freeze = Annotated[
    list[str] | None,
    create_option("PATTERN", "Do not train the parameters that match this glob. Repeatable.", OPTIMISER),
]


def collect_options(invocation: typer.Context) -> dict[str, Any]:
    """Return the settings of the --config file, overridden by the flags on the command line."""
    from minigpt.training.config import read_options

    defaults = {parameter.name: parameter.default for parameter in invocation.command.params}
    flags = {name: value for name, value in invocation.params.items() if value not in (None, (), defaults[name])}
    flags.pop("as_json", None)
    options = (read_options(Path(flags.pop("config"))) if "config" in flags else {}) | flags
    if not isinstance(options.get("out"), str | Path) or options["out"] == "":
        raise MiniGPTError("--out DIR is required: it names the output directory")
    return options


def print_metrics(metrics: dict[str, Any], out: str | Path, as_json: bool) -> None:
    """Print `metrics` for the model in `out`, and the best model's metrics if they differ."""
    if not metrics:  # only rank 0 prints
        return
    if as_json:
        print_json({"folder": str(out)} | metrics)
        return

    def format_line(prefix: str, directory: Path) -> str:
        values = [
            f"{name.removeprefix(prefix)} {value:.3f}"
            for name, value in metrics.items()
            if name.startswith(prefix + "val_")
        ]
        return f"{escape_text(str(directory))}: " + ", ".join([f"step {metrics[prefix + 'step']}", *values])

    print(format_line("" if metrics["model_step"] == metrics["step"] else "best_", Path(out)))
    if metrics.get("best_step", metrics["model_step"]) != metrics["model_step"]:
        print(format_line("best_", Path(out, "best")))

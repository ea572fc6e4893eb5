"""The options that the subcommands share, and loading the model and backend that they select."""

import logging
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from minigpt.errors import MiniGPTError

if TYPE_CHECKING:
    from minigpt.api import Model
    from minigpt.ops.backend import Backend

log = logging.getLogger("minigpt")

MODEL_PANEL = "Model"
ModelOption = Annotated[
    str,
    typer.Option(
        "--model",
        "-m",
        metavar="NAME",
        help="gpt2, gpt2-medium, gpt2-large, gpt2-xl, distilgpt2, a hub id (hf://NAME forces one) or a directory.",
        rich_help_panel=MODEL_PANEL,
    ),
]
BackendOption = Annotated[
    str,
    typer.Option(
        "--backend",
        metavar="NAME",
        help="auto, numpy, numba, cupy, or your own module:Class.",
        rich_help_panel=MODEL_PANEL,
    ),
]
PrecisionOption = Annotated[
    str,
    typer.Option(
        "--precision", metavar="NAME", help="float32, bfloat16, int8, int4 or float64.", rich_help_panel=MODEL_PANEL
    ),
]
ThreadsOption = Annotated[
    int | None,
    typer.Option("--threads", metavar="N", help="CPU threads; by default, one per core.", rich_help_panel=MODEL_PANEL),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
TruncateOption = Annotated[
    bool, typer.Option("--truncate", help="Left-truncate a prompt that exceeds the context length.")
]


def load_model(source: str, backend: str, precision: str, threads: int | None, speculative: bool = False) -> "Model":
    """Load the model `source`. Quantisation is deferred to the first forward pass, so invalid input fails fast."""
    from minigpt.loading import load

    model = load(source, backend, precision, speculative=speculative, threads=threads, quantise=False)
    log_backend(model.ops, precision)
    return model


def open_backend(choice: str, precision: str = "float32", threads: int | None = None) -> "Backend":
    from minigpt.backend import get_backend
    from minigpt.validation import validate_integer

    ops = get_backend(choice, precision)
    if threads is not None:
        ops.set_threads(validate_integer("threads", threads, minimum=1))
    return ops


def log_backend(ops: "Backend", precision: str | None = None) -> None:
    """Log the backend `ops` and `precision`, and whether edits to the NumPy reference affect that backend."""
    hint = "" if ops.name == "numpy" else " (edits to minigpt/ops need --backend numpy)"
    log.info("backend: %s%s", f"{ops.name}, {precision}" if precision else ops.name, hint)


def read_text_argument(text: str) -> str:
    """Return `text`, or all of standard input if `text` is "-"."""
    if text != "-":
        return text
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise MiniGPTError(f"standard input is not UTF-8 text ({error.reason} at byte {error.start:,})") from None

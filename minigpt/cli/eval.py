"""`minigpt eval`: compute a model's perplexity and bits per byte on text files."""

from pathlib import Path
from typing import Annotated

import typer

from minigpt.cli.options import BackendOption, JsonOption, ModelOption, PrecisionOption, ThreadsOption, load_model
from minigpt.cli.output import print_json
from minigpt.defaults import DEFAULT_MODEL


def run_command(
    files: Annotated[list[Path], typer.Argument(help="UTF-8 text files, directories of them, or .bin token files.")],
    stride: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens between window starts; the context length by default.")
    ] = None,
    as_json: JsonOption = False,
    model: ModelOption = DEFAULT_MODEL,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "float32",
    threads: ThreadsOption = None,
) -> None:
    """Measure a model's perplexity and bits per byte on a text."""
    from minigpt.training.corpus import Corpus
    from minigpt.training.perplexity import evaluate

    corpus = Corpus(files)  # reject a bad file before fetching any weights
    result = evaluate(load_model(model, backend, precision, threads), corpus, stride)
    if as_json:
        print_json(result._asdict())
    else:
        print(f"perplexity     {result.perplexity:,.2f}")
        print(f"loss           {result.loss:.4f} nats per token")
        print(f"bits per byte  {result.bits_per_byte:.4f}")
        print(f"tokens         {result.tokens:,}")
        if result.skipped_characters:
            print(f"skipped        {result.skipped_characters:,} characters that are not in the vocabulary")

"""`minigpt generate`: stream the completion of a prompt to stdout."""

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minigpt.cli.options import (
    BackendOption,
    JsonOption,
    ModelOption,
    PrecisionOption,
    ThreadsOption,
    TruncateOption,
    load_model,
    read_text_argument,
)
from minigpt.cli.output import escape_control_characters, print_json
from minigpt.defaults import DEFAULT_MODEL

if TYPE_CHECKING:
    from minigpt.generation.settings import GenerationOptions


def create_sampling_option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel="Sampling")


Temperature = Annotated[float, create_sampling_option("T", "Divide the logits by T. 0 is greedy decoding.")]
TopK = Annotated[int | None, create_sampling_option("K", "Sample from the K most probable tokens.")]
TopP = Annotated[float | None, create_sampling_option("P", "Sample from the top tokens with cumulative probability P.")]
RepetitionPenalty = Annotated[
    float, create_sampling_option("R", "Above 1, penalise tokens that have already occurred.")
]
Seed = Annotated[int | None, create_sampling_option("N", "The random seed, for reproducible sampling.")]
SpecialOption = Annotated[
    bool, typer.Option("--special", help="Encode special tokens in the text, such as <|endoftext|>, as their ids.")
]


def run_command(
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - to read standard input.")] = "",
    max_tokens: Annotated[
        int, typer.Option("--max-tokens", "-n", metavar="N", help="The maximum number of new tokens.")
    ] = 64,
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Stop before this text. Repeatable.")] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Do not stop at the end-of-text token.")] = False,
    truncate: TruncateOption = False,
    special: SpecialOption = False,
    echo: Annotated[bool, typer.Option("--echo", help="Print the prompt too, as on a terminal.")] = False,
    as_json: JsonOption = False,
    temperature: Temperature = 0.8,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: RepetitionPenalty = 1.0,
    seed: Seed = None,
    model: ModelOption = DEFAULT_MODEL,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "float32",
    threads: ThreadsOption = None,
    speculative: Annotated[
        bool,
        typer.Option(
            "--speculative", help="Decode speculatively, with draft tokens from an int4 copy.", rich_help_panel="Model"
        ),
    ] = False,
) -> None:
    """Continue a prompt, streaming the generated text."""
    from minigpt.generation.settings import GenerationSettings
    from minigpt.tokenizer.base import replace_surrogates

    options: GenerationOptions = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "repetition_penalty": repetition_penalty,
        "stop": stop or (),
        "ignore_eos": ignore_eos,
        "truncate": truncate,
        "allow_special": special,
    }
    GenerationSettings(max_tokens, seed=seed, **options)  # reject an invalid option before fetching any weights
    prompt = read_text_argument(prompt)
    gpt = load_model(model, backend, precision, threads, speculative)
    if as_json:
        start = time.perf_counter()
        completion = gpt.generate(prompt, max_tokens, seed=seed, **options)
        result = {"text": completion.text, "ids": completion.ids.tolist(), "finish_reason": completion.finish_reason}
        print_json(result | {"seconds": time.perf_counter() - start})
    else:
        text_deltas = gpt.stream(prompt, max_tokens, seed=seed, **options)
        print_stream(replace_surrogates(prompt) if echo or sys.stdout.isatty() else "", text_deltas)


def print_stream(prefix: str, text_deltas: Iterator[str]) -> None:
    """Print `prefix`, then `text_deltas`. On a terminal, `prefix` is bold and control characters are escaped."""
    if sys.stdout.isatty():
        prefix, text_deltas = escape_control_characters(prefix), map(escape_control_characters, text_deltas)
    first_delta = next(text_deltas, "")  # so that compilation is logged before the output line starts
    try:
        if sys.stdout.isatty():
            typer.secho(prefix, bold=True, nl=False)
        else:
            print(prefix, end="")
        print(first_delta, end="", flush=True)
        for text_delta in text_deltas:
            print(text_delta, end="", flush=True)
    finally:
        print()

"""`minigpt next`: list the top-k next tokens of a prompt, with their probabilities."""

from typing import Annotated

import typer

from minigpt.cli.generate import SpecialOption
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
from minigpt.cli.output import create_console, create_table, escape_text, format_bar, print_json
from minigpt.defaults import DEFAULT_MODEL
from minigpt.errors import MiniGPTError


def run_command(
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read standard input.")] = "",
    top: Annotated[int, typer.Option("--top", "-n", metavar="N", help="The number of tokens to list.")] = 10,
    temperature: Annotated[float, typer.Option(metavar="T", help="The softmax temperature.")] = 1.0,
    truncate: TruncateOption = False,
    special: SpecialOption = False,
    as_json: JsonOption = False,
    model: ModelOption = DEFAULT_MODEL,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "float32",
    threads: ThreadsOption = None,
) -> None:
    """List the most probable next tokens, with their probabilities."""
    import numpy as np
    from rich.text import Text

    from minigpt.generation.runner import Chunk
    from minigpt.generation.settings import GenerationSettings
    from minigpt.ops.sampling import compute_probabilities
    from minigpt.validation import validate_integer

    validate_integer("--top", top, minimum=1)
    settings = GenerationSettings(temperature=temperature, truncate=truncate, allow_special=special)
    prompt = read_text_argument(prompt)
    gpt = load_model(model, backend, precision, threads)
    ids = gpt.create_request(prompt, settings).window
    assert gpt.tokenizer is not None  # create_request rejects text without one
    scheduler = gpt.create_scheduler(slot_count=1, capacity=len(ids))
    last_logits = scheduler.runner.run_forward(scheduler.params, [Chunk(slot=0, start=0, tokens=ids, logit_count=1)])
    logits = gpt.ops.to_numpy(last_logits)[0, : scheduler.vocab_size]
    if not np.isfinite(logits).all():
        raise MiniGPTError("the model's logits are not finite: its weights may be corrupt")
    probs = compute_probabilities(logits, temperature, top_k=len(logits), top_p=1)
    top_ids = np.argsort(-logits, kind="stable")[:top].tolist()
    top_tokens = [(token_id, gpt.tokenizer.token_bytes(token_id), probs[token_id]) for token_id in top_ids]

    if as_json:
        print_json(
            [
                {"id": token_id, "token": token.decode("utf-8", "replace"), "probability": probability}
                for token_id, token, probability in top_tokens
            ]
        )
        return
    listing = create_table("token", "id", "probability", "", right=["id", "probability"])
    for token_id, token, probability in top_tokens:
        listing.add_row(
            f'"{escape_text(token)}"',
            str(token_id),
            f"{probability:.1%}",
            Text(format_bar(probability / probs.max()), "cyan"),
        )
    create_console().print(listing)

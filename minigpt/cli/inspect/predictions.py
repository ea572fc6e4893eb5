"""`minigpt inspect lens` and `surprise`: show the logit lens and per-token surprisal."""

from typing import Annotated

import typer

from minigpt.cli.generate import SpecialOption
from minigpt.cli.inspect.common import (
    InspectContext,
    OutOption,
    TextArgument,
    TopOption,
    compute_figure_size,
    format_predictions,
    quote_token,
)
from minigpt.cli.options import log
from minigpt.cli.output import format_bar

TokenOption = Annotated[
    int | None, typer.Option(metavar="N", help="The position that the table shows, from 0; the last by default.")
]


def show_logit_lens(
    context: InspectContext,
    text: TextArgument,
    token: TokenOption = None,
    top: TopOption = 3,
    out: OutOption = None,
    special: SpecialOption = False,
) -> None:
    """Show the logit lens: the top next-token predictions from the residual stream after each layer."""
    from minigpt.interpret import logit_lens, plots
    from minigpt.plotting import figure
    from minigpt.validation import validate_index

    ids, tokens = context.tokenize_text(text, special)
    position = len(ids) - 1 if token is None else validate_index("token", token, len(ids))
    lens = logit_lens(context.gpt, ids, top)
    predicted_tokens = [[context.decode_ids(top_ids) for top_ids in layer] for layer in lens.ids]
    context.print_result(
        {
            "tokens": tokens,
            "guesses": predicted_tokens,
            "ids": lens.ids,
            "probabilities": lens.probs,
            "actual": lens.actual,
        },
        ["layer", f"top predictions after {quote_token(tokens[position])}"],
        [
            (layer, format_predictions(predicted_tokens[layer][position], probs[position]))
            for layer, probs in enumerate(lens.probs)
        ],
    )
    if out:
        width = compute_figure_size(len(ids), 0.65, minimum=4)
        height = compute_figure_size(len(predicted_tokens), 0.2, minimum=3)
        with figure(out, size=(width, height)) as axes:
            plots.draw_logit_lens(axes, context.gpt, lens, tokens)


def show_surprisal(
    context: InspectContext, text: TextArgument, out: OutOption = None, special: SpecialOption = False
) -> None:
    """Show the surprisal of each token, in bits."""
    from minigpt import interpret
    from minigpt.interpret import plots
    from minigpt.plotting import figure

    ids, (_, *tokens) = context.tokenize_text(text, special)
    bits = interpret.surprise(context.gpt, ids)
    context.print_result(
        {"tokens": tokens, "bits": bits},
        ["token", "probability", "bits", ""],
        [
            (quote_token(token), f"{2**-surprisal:.2%}", f"{surprisal:.1f}", format_bar(surprisal / (bits.max() or 1)))
            for token, surprisal in zip(tokens, bits, strict=True)
        ],
    )
    log.info("total surprisal: %.1f bits; the first token is not predicted", bits.sum())
    if out:
        with figure(out, size=(compute_figure_size(len(ids), 0.16, maximum=12), 3.2)) as axes:
            plots.draw_bars(axes, tokens, {"": bits}, "surprisal (bits)")

"""`minigpt inspect neighbours`, `analogy`, `map` and `path`: query and project token embeddings."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from minigpt.cli.generate import SpecialOption
from minigpt.cli.inspect.common import (
    InspectContext,
    OutOption,
    TextArgument,
    TopOption,
    format_predictions,
    quote_token,
)
from minigpt.cli.options import log
from minigpt.cli.output import format_bar

if TYPE_CHECKING:
    from minigpt.interpret.embeddings import NearestTokens

WordArgument = Annotated[str, typer.Argument(help='A word. "king" means the token " king".')]
PROJECTION_FIGURE_SIZE = 7, 5.5


def show_neighbours(context: InspectContext, word: WordArgument, top: TopOption = 10, out: OutOption = None) -> None:
    """List the tokens whose embeddings have the highest cosine similarity to a word's."""
    from minigpt import interpret

    _print_nearest_tokens(context, [word], interpret.neighbours(context.gpt, word, top), out)


def solve_analogy(
    context: InspectContext,
    a: WordArgument,
    b: WordArgument,
    c: WordArgument,
    top: TopOption = 5,
    out: OutOption = None,
) -> None:
    """Solve the analogy A : B :: C : ? with embedding arithmetic. Example: man king woman."""
    from minigpt import interpret

    _print_nearest_tokens(context, [a, b, c], interpret.analogy(context.gpt, a, b, c, top), out)


def _print_nearest_tokens(
    context: InspectContext, words: list[str], matches: "NearestTokens", out: Path | None
) -> None:
    from minigpt.interpret import embedding_map, plots
    from minigpt.plotting import figure

    _log_multi_token_words(context, words)
    tokens = context.decode_ids(matches.ids)
    context.print_result(
        {"tokens": tokens, "ids": matches.ids, "similarities": matches.similarities},
        ["token", "id", "cosine", ""],
        [
            (quote_token(token), id, f"{similarity:.3f}", format_bar(max(similarity, 0)))
            for token, id, similarity in zip(tokens, *matches, strict=True)
        ],
    )
    if out:
        points = embedding_map(context.gpt, [*words, *matches.ids])
        with figure(out, size=PROJECTION_FIGURE_SIZE) as axes:
            plots.draw_projection(axes, points, words + tokens, ["C1"] * len(words) + ["C0"] * len(tokens))


def show_projection(
    context: InspectContext,
    words: Annotated[list[str], typer.Argument(help="The words to project.")],
    out: OutOption = None,
) -> None:
    """Project word embeddings onto their first two principal components."""
    from minigpt.interpret import embedding_map, plots
    from minigpt.plotting import figure

    if len(words) == 1:  # one quoted argument may contain several words
        words = words[0].split() or words
    points = embedding_map(context.gpt, words)
    _log_multi_token_words(context, words)
    rows = [(quote_token(word), f"{x:.3f}", f"{y:.3f}") for word, (x, y) in zip(words, points, strict=True)]
    context.print_result({"words": words, "points": points}, ["word", "x", "y"], rows)
    if out:
        with figure(out, size=PROJECTION_FIGURE_SIZE) as axes:
            plots.draw_projection(axes, points, words)


def show_trajectory(
    context: InspectContext,
    text: TextArgument,
    top: TopOption = 3,
    out: OutOption = None,
    special: SpecialOption = False,
) -> None:
    """Project a text's trajectory through embedding space, with the top predictions at each position."""
    from minigpt.interpret import plots, trajectory
    from minigpt.plotting import figure

    ids, tokens = context.tokenize_text(text, special)
    path = trajectory(context.gpt, ids, top)
    predicted_tokens = [context.decode_ids(top_ids) for top_ids in path.fan_ids]
    result = {
        "tokens": tokens,
        "points": path.points,
        "fan_tokens": predicted_tokens,
        "fan_probabilities": path.fan_probs,
        "fan_points": path.fan_points,
    }
    rows = [
        (quote_token(token), f"{x:.2f}", f"{y:.2f}", format_predictions(candidates, probs))
        for token, (x, y), candidates, probs in zip(tokens, path.points, predicted_tokens, path.fan_probs, strict=True)
    ]
    context.print_result(result, ["token", "x", "y", "top predictions"], rows)
    if out:
        with figure(out, size=PROJECTION_FIGURE_SIZE) as axes:
            plots.draw_trajectory(axes, context.gpt, path)


def _log_multi_token_words(context: InspectContext, words: Iterable[str]) -> None:
    from minigpt.interpret import encode_word

    for word in words:
        if len(ids := encode_word(context.gpt, word)) > 1:
            tokens = " ".join(quote_token(token) for token in context.decode_ids(ids))
            log.info("%s is not a single token: using the mean embedding of %s", quote_token(word), tokens)

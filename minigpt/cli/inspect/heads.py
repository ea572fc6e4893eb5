"""`minigpt inspect attention`, `ablate` and `induction`: plot, ablate and score attention heads."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minigpt.cli.generate import SpecialOption
from minigpt.cli.inspect.common import (
    InspectContext,
    OutOption,
    TextArgument,
    TopOption,
    compute_figure_size,
    quote_token,
    track_progress,
)
from minigpt.cli.inspect.predictions import TokenOption
from minigpt.cli.options import log
from minigpt.cli.output import format_bar
from minigpt.errors import MiniGPTError

if TYPE_CHECKING:
    from minigpt.ops.arrays import Array

KEYS_PER_ROW = 3  # source tokens in each row of the attention table


def show_attention(
    context: InspectContext,
    text: TextArgument,
    layer: Annotated[int | None, typer.Option(metavar="N", help="Only this layer, from 0.")] = None,
    head: Annotated[int | None, typer.Option(metavar="N", help="Only this head, from 0.")] = None,
    token: TokenOption = None,
    top: TopOption = 12,
    out: OutOption = None,
    special: SpecialOption = False,
) -> None:
    """Show attention patterns: a row per query token for one head, or a row per head for one query token."""
    import numpy as np

    from minigpt.interpret import attention_maps
    from minigpt.validation import validate_index, validate_integer

    ids, tokens = context.tokenize_text(text, special)
    config = context.gpt.config
    layers = list(range(config.n_layer)) if layer is None else [validate_index("layer", layer, config.n_layer)]
    heads = list(range(config.n_head)) if head is None else [validate_index("head", head, config.n_head)]
    position = len(ids) - 1 if token is None else validate_index("token", token, len(ids))
    patterns = attention_maps(context.gpt, ids)[np.ix_(layers, heads)]

    def format_top_keys(weights: "Array") -> str:
        top_keys = np.argsort(-weights, kind="stable")[:KEYS_PER_ROW]
        return "  ".join(f"{s}:{quote_token(tokens[s])} {weights[s]:.0%}" for s in top_keys if weights[s] > 0.005)

    result = {"tokens": tokens, "layers": layers, "heads": heads, "patterns": patterns}
    if len(layers) == len(heads) == 1:
        positions = range(len(ids)) if token is None else [position]
        rows: list[tuple[Any, ...]] = [
            (t, quote_token(tokens[t]), format_top_keys(patterns[0, 0, t])) for t in positions
        ]
        context.print_result(result, ["", "token", "attends to"], rows)
    else:  # the first token is an attention sink, so rank heads by their largest weight on another earlier token
        top = validate_integer("top", top, minimum=1)
        ranking = sorted(
            np.ndindex(patterns.shape[:2]), key=lambda index: -patterns[index][position, 1:position].max(initial=0)
        )
        rows = [(layers[i], heads[j], format_top_keys(patterns[i, j, position])) for i, j in ranking[:top]]
        context.print_result(result, ["layer", "head", f"{position}:{quote_token(tokens[position])} attends to"], rows)
    if out:
        _plot_patterns(out, patterns, tokens, layers, heads)


def _plot_patterns(out: Path, patterns: "Array", tokens: list[str], layers: list[int], heads: list[int]) -> None:
    import numpy as np

    from minigpt.interpret.plots import draw_pattern
    from minigpt.plotting import figure

    if len(layers) == len(heads) == 1:
        side = compute_figure_size(len(tokens), 0.15, minimum=4.5, maximum=12)
        with figure(out, size=(side + 1, side)) as axes:
            image = draw_pattern(axes, patterns[0, 0], tokens, f"Layer {layers[0]}, head {heads[0]}")
            axes.figure.colorbar(image, label="attention weight")
        return
    gap = max(len(tokens) // 10, 1)
    tiles = np.pad(patterns, [(0, 0), (0, 0), (0, gap), (0, gap)], constant_values=np.nan)
    mosaic = tiles.swapaxes(1, 2).reshape(len(layers) * (len(tokens) + gap), -1)
    width = compute_figure_size(len(heads), 0.8, minimum=3)
    height = compute_figure_size(len(layers), 0.7, minimum=2)
    with figure(out, size=(width, height)) as axes:
        extent = -0.5, len(heads) - 0.5, len(layers) - 0.5, -0.5
        image = axes.imshow(mosaic, vmin=0, vmax=1, extent=extent, aspect="equal")
        axes.set_xticks(range(len(heads)), heads)
        axes.set_yticks(range(len(layers)), layers)
        axes.set(xlabel="head", ylabel="layer")
        axes.figure.colorbar(image, label="attention weight", shrink=0.7)


def ablate_heads(
    context: InspectContext,
    text: TextArgument,
    heads: Annotated[
        list[str] | None,
        typer.Argument(help="Heads to ablate together, as LAYER.HEAD. By default, ablate each head separately."),
    ] = None,
    top: TopOption = 10,
    out: OutOption = None,
    special: SpecialOption = False,
) -> None:
    """Zero-ablate attention heads, and measure the increase in the text's surprisal."""
    from minigpt.interpret import ablation, ablation_costs, plots, surprise
    from minigpt.plotting import figure
    from minigpt.validation import validate_integer

    validate_integer("top", top, minimum=1)
    pairs = [_parse_head(head) for head in heads or ()]
    ids, (_, *tokens) = context.tokenize_text(text, special)
    if not pairs:
        costs = ablation_costs(context.gpt, ids, track_progress)
        _print_head_ranking(context, "costs", costs, "added bits per token", top, out)
        return
    baseline = surprise(context.gpt, ids)
    ablated = surprise(context.gpt, ids, ablation(context.gpt, pairs))
    context.print_result(
        {"tokens": tokens, "bits": baseline, "ablated_bits": ablated},
        ["token", "bits", "ablated", "change"],
        [
            (quote_token(token), f"{before:.2f}", f"{after:.2f}", f"{after - before:+.2f}")
            for token, before, after in zip(tokens, baseline, ablated, strict=True)
        ],
    )
    log.info("total surprisal: %.1f bits, and %.1f with ablation", baseline.sum(), ablated.sum())
    if out:
        with figure(out, size=(compute_figure_size(len(ids), 0.2, maximum=12), 3.2)) as axes:
            plots.draw_bars(axes, tokens, {"baseline": baseline, "ablated": ablated}, "surprisal (bits)")


def _parse_head(head: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})[.:,](\d{1,9})", head)):
        raise MiniGPTError(f"a head must have the form LAYER.HEAD, such as 5.1, not {head!r}")
    return int(match[1]), int(match[2])


def show_induction_scores(
    context: InspectContext,
    length: Annotated[
        int | None, typer.Option(metavar="N", help="Random tokens to repeat; by default 32, if they fit.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The seed of the random tokens.")] = 0,
    top: TopOption = 10,
    out: OutOption = None,
) -> None:
    """Find induction heads, which attend to the token after the current token's previous occurrence."""
    from minigpt.interpret import induction_scores
    from minigpt.validation import validate_integer

    validate_integer("top", top, minimum=1)
    scores = induction_scores(context.gpt, length, seed=seed)
    _print_head_ranking(context, "scores", scores, "induction score", top, out)


def _print_head_ranking(
    context: InspectContext, key: str, values: Any, value_label: str, top: int, out: Path | None
) -> None:
    import numpy as np

    from minigpt.interpret.plots import draw_head_heatmap
    from minigpt.plotting import figure

    top_heads = sorted(np.ndindex(values.shape), key=lambda index: -values[index])[:top]
    max_magnitude = np.abs(values).max() or 1
    rows = [(*index, f"{values[index]:.3f}", format_bar(max(values[index], 0) / max_magnitude)) for index in top_heads]
    context.print_result({key: values}, ["layer", "head", value_label, ""], rows)
    if out:
        width = compute_figure_size(values.shape[1], 0.25, minimum=4)
        height = compute_figure_size(len(values), 0.17, minimum=3)
        with figure(out, size=(width, height)) as axes:
            draw_head_heatmap(axes, values, value_label, signed=values.min() < 0)

"""Plots of this package's results, for `minigpt inspect` and the lessons. Each function plots on matplotlib axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minigpt.api import Model
from minigpt.interpret.embeddings import Trajectory
from minigpt.interpret.predictions import Predictions
from minigpt.interpret.probes import Probe
from minigpt.interpret.weights import histogram, moving_average
from minigpt.ops.arrays import Array
from minigpt.plotting import DIVERGING_COLORMAP, escape_label

MAX_TICK_LABELS = 64  # per axis: more would overlap, so the axis shows positions instead
INPUT_TOKEN_STYLE: dict[str, Any] = {"weight": "bold", "color": "C0", "zorder": 4}
INPUT_TOKEN_STYLE["bbox"] = {"facecolor": "white", "alpha": 0.8, "pad": 0.5, "linewidth": 0}
PREDICTION_STYLE: dict[str, Any] = {"size": 7}
LINE_WIDTH = 78  # in characters, for text coloured by score


def decode_tokens(model: Model, ids: Sequence[int] | Array) -> list[str]:
    r"""Decode each of `ids` separately, with invalid UTF-8 as escapes such as \xe2."""
    if model.tokenizer is None:
        return [str(id) for id in ids]
    return [model.tokenizer.token_bytes(id).decode("utf-8", "backslashreplace") for id in ids]


def set_token_ticks(axis: Any, names: Sequence[str]) -> None:
    if len(names) <= MAX_TICK_LABELS:
        axis.set_ticks(range(len(names)), map(escape_label, names), rotation=90 if axis.axis_name == "x" else 0)


def draw_pattern(axes: Any, pattern: Array, names: Sequence[str], title: str) -> Any:
    """Plot one head's attention `pattern` on `axes`, and return the image.  (T, T)"""
    set_token_ticks(axes.xaxis, names)
    set_token_ticks(axes.yaxis, names)
    axes.set(title=title, xlabel="key (source token)", ylabel="query (destination token)")
    return axes.imshow(pattern, vmin=0, vmax=1, aspect="equal")


def draw_head_heatmap(axes: Any, values: Array, value_label: str, signed: bool = False) -> None:
    """Plot `values` on `axes` as a heatmap with one cell per head.  (n_layer, H)"""
    limit = np.abs(values).max() or 1
    image = axes.imshow(values, cmap=DIVERGING_COLORMAP if signed else None, vmin=-limit * signed, vmax=limit)
    axes.set(xlabel="head", ylabel="layer", xticks=range(values.shape[1]), yticks=range(len(values)))
    axes.figure.colorbar(image, label=value_label)


def draw_logit_lens(axes: Any, model: Model, lens: Predictions, names: Sequence[str]) -> None:
    """Plot the top-1 prediction in `lens` for each layer and position, with the last layer in the top row."""
    top_ids, probs = lens.ids[..., 0], lens.probs[..., 0]
    image = axes.imshow(probs, vmin=0, vmax=1, origin="lower")
    if len(names) <= MAX_TICK_LABELS:
        axes.set_xticks(range(len(names)), [escape_label(name[:10]) for name in names])
        for layer, row in enumerate(top_ids):
            for position, name in enumerate(decode_tokens(model, row)):
                colour = "white" if probs[layer, position] > 0.6 else "black"
                axes.text(position, layer, escape_label(name[:10]), color=colour, size=7, ha="center", va="center")
    axes.set(xlabel="input token", ylabel="after layer", yticks=range(len(top_ids)))
    axes.figure.colorbar(image, label="probability of the top-1 prediction")


def draw_bars(axes: Any, names: Sequence[str], series: dict[str, Array], value_label: str) -> None:
    width = 0.8 / len(series)
    for index, (title, values) in enumerate(series.items()):
        offset = (index - (len(series) - 1) / 2) * width
        axes.bar(np.arange(len(values)) + offset, values, width, label=title)
    set_token_ticks(axes.xaxis, names)
    axes.set(xlabel="token", ylabel=value_label)
    if len(series) > 1:
        axes.legend()


def draw_projection(axes: Any, points: Array, names: Sequence[str], colours: str | Sequence[str] = "C0") -> None:
    """Plot `points` as a scatter plot, labelled with `names`.  (N, 2)"""
    axes.scatter(*points.T, s=12, color=colours, zorder=3)
    _format_projection_axes(axes)
    _annotate_points(axes, [(name, point, {}) for name, point in zip(names, points, strict=True)])


def draw_trajectory(axes: Any, model: Model, path: Trajectory) -> None:
    """Plot the trajectory `path`, with a line to each predicted token whose width increases with its probability."""
    for start, ends, probs in zip(path.points, path.fan_points, path.fan_probs, strict=True):
        for end, p in zip(ends, probs, strict=True):
            axes.plot(*zip(start, end, strict=True), color="C1", alpha=0.4, linewidth=0.3 + 5 * p)
    for start, end in zip(path.points, path.points[1:], strict=False):
        axes.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": "C0"})
    axes.plot(*path.points.T, "o", color="C0", markersize=4, label="input tokens")
    axes.plot(*path.fan_points.reshape(-1, 2).T, ".", color="C1", zorder=1, label="predicted tokens")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    _format_projection_axes(axes)
    annotations: dict[int, tuple[str, Array, dict[str, Any]]] = {}
    # Earlier annotations have priority, so list the last position's predictions first.
    predictions = path.fan_ids[::-1].ravel(), path.fan_points[::-1].reshape(-1, 2)
    for ids, points, style in [(path.ids, path.points, INPUT_TOKEN_STYLE), (*predictions, PREDICTION_STYLE)]:
        for id, name, point in zip(ids, decode_tokens(model, ids), points, strict=True):
            annotations.setdefault(id, (name, point, style))
    _annotate_points(axes, list(annotations.values()))


def draw_weights(panels: Any, matrix: Array, name: str, window: int) -> None:
    """Plot `matrix`, its moving average over `window` and its histogram on the three axes in `panels`."""
    views = {name: matrix, f"its {window} × {window} moving average": moving_average(matrix, window)}
    for axes, (title, values) in zip(panels, views.items(), strict=False):
        limit = np.quantile(np.abs(values), 0.99) or 1  # outliers would compress the colour scale
        axes.figure.colorbar(axes.imshow(values, cmap=DIVERGING_COLORMAP, vmin=-limit, vmax=limit), label="value")
        axes.set(title=escape_label(title), xlabel="column", ylabel="row")
    panels[2].stairs(*histogram(matrix, 101), fill=True)
    panels[2].set(title="its histogram", xlabel="value", ylabel="count", yscale="log")


def draw_score_histograms(panels: Any, probe: Probe, vectors: Array, labels: Array) -> None:
    """Plot per-class score histograms of `vectors` on the two `panels`: for the full `probe`, and for its best unit."""
    for axes, by_unit, title in zip(panels, (False, True), ("All units", f"Unit {probe.unit} alone"), strict=True):
        scores = probe.scores(vectors, by_unit)
        edges = np.histogram_bin_edges(scores, 30)
        for class_index, (name, colour) in enumerate(zip(probe.classes, ("C1", "C0"), strict=True)):
            axes.hist(scores[labels == class_index], edges, color=colour, alpha=0.6, label=escape_label(name))
        accuracy = probe.accuracy(vectors, labels, by_unit)
        axes.set(title=f"{title}: {accuracy:.0%} accuracy", xlabel="score", ylabel="held-out sentences")
        axes.axvline(0, color="C6", linewidth=0.8)
    panels[0].legend()


def draw_token_scores(axes: Any, names: Sequence[str], scores: Array, classes: tuple[str, str]) -> None:
    """Render the tokens in `names`, with background colours that encode `scores`."""
    lines: list[list[tuple[str, float]]] = [[]]
    for name, score in zip(names, scores, strict=True):
        display_text = escape_label(name).replace(r"\$", "$")[:LINE_WIDTH]
        if len(lines[-1]) + len(display_text) > LINE_WIDTH:
            lines.append([])
        lines[-1] += [(character, score) for character in display_text]
    grid = np.full((len(lines), LINE_WIDTH), np.nan)
    limit = 1.5 * np.abs(scores).max() or 1  # the factor keeps the background light, and the text legible
    for row, line in enumerate(lines):
        grid[row, : len(line)] = [score for _, score in line]
        for column, (character, _) in enumerate(line):
            axes.text(column, row, escape_label(character), family="monospace", ha="center", va="center")
    image = axes.imshow(grid, cmap="RdBu", vmin=-limit, vmax=limit)
    axes.set_axis_off()
    value_label = escape_label('score: red for the label "{}", blue for "{}"'.format(*classes))
    axes.figure.colorbar(image, label=value_label, location="bottom", aspect=50, shrink=0.6)


def _format_projection_axes(axes: Any) -> None:
    axes.margins(0.1)
    axes.set(xlabel="first principal component", ylabel="second principal component")


def _annotate_points(axes: Any, annotations: list[tuple[str, Array, dict[str, Any]]]) -> None:
    """Position each label in `annotations` at the first of four offsets that overlaps no earlier label, or omit it."""
    axes.figure.draw_without_rendering()
    occupied_boxes: list[Any] = []
    for name, point, style in annotations:
        for x, y in [(1, 1), (1, -1), (-1, 1), (-1, -1)]:
            alignment = {"ha": "left" if x > 0 else "right", "va": "bottom" if y > 0 else "top"}
            display_text = escape_label(name.strip(" ") or "␣")
            text = axes.annotate(display_text, point, (2 * x, y), textcoords="offset points", **alignment, **style)
            if not (box := text.get_window_extent()).count_overlaps(occupied_boxes):
                text.set_in_layout(False)
                occupied_boxes.append(box)
                break
            text.remove()

"""Plots a run's metrics against the step."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np

from minigpt.plotting import figure

MAX_POINTS = 150  # a longer series is drawn faintly, under its means over this many segments


def plot_metrics(metrics_path: Path, panels: tuple[tuple[str, ...], ...], image_path: Path) -> None:
    """Plot each group of metrics in `panels` from `metrics_path` on its own axes, and save to `image_path`."""
    series = defaultdict(list)
    with metrics_path.open(encoding="utf-8") as lines:
        for line in lines:
            with suppress(json.JSONDecodeError):
                row = json.loads(line)
                for name in row.keys() & {name for panel in panels for name in panel}:
                    series[name].append((row["step"], row[name]))

    with figure(image_path, rows=len(panels), size=(7, 1 + 2.6 * len(panels))) as all_axes:
        for axes, names in zip(np.atleast_1d(all_axes), panels, strict=True):
            for index, name in enumerate(filter(series.__contains__, names)):
                points = np.array(series[name], float)
                if len(points) > MAX_POINTS:
                    axes.plot(*points.T, color=f"C{index}", alpha=0.2, linewidth=0.6)
                    points = np.array([segment.mean(axis=0) for segment in np.array_split(points, MAX_POINTS)])
                axes.plot(*points.T, "o:" if len(points) < 40 else "-", color=f"C{index}", markersize=4, label=name)
            axes.set(xlabel="step", ylabel=names[0])
            if axes.lines:
                axes.legend()

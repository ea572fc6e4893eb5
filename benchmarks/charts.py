"""Plot the medians. matplotlib is imported after the run, since a worker inherits its parent's peak RSS."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.report import format_number
from benchmarks.rounds import Measurements

MINIGPT_COLOUR = "#d9480f"
COLOURS = {"llama.cpp": "#1971c2", "openvino": "#2f9e44", "ctranslate2": "#9c36b5", "transformers": "#868e96"}
COLOURS |= {"pytorch": "#1971c2"}
KL_NOISE_FLOOR = 1e-6  # a smaller KL is float32 rounding error


def _get_colour(engine: str) -> str:
    return COLOURS.get(engine.split("-")[0], MINIGPT_COLOUR)


def _format_label(engine: str) -> str:
    return engine.replace("numba-", "minigpt-").replace("numpy-", "minigpt NumPy-").replace("-", " ")


def _create_figure(axes_count: int, size: tuple[float, float], title: str, **options: Any) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(title, fontsize=11)
    axes = figure.subplots(1, axes_count, squeeze=False, **options)[0]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def plot_throughput(results: Measurements, workloads: Sequence[str], path: Path, caption: str) -> None:
    workloads = [workload for workload in workloads if workload in results.values]
    if not workloads:
        return
    measured = [engine for workload in workloads for engine in results.rank_engines(workload, results.values[workload])]
    engines = list(dict.fromkeys(measured))
    size = (max(6.5, 2 + 2.3 * len(workloads)), 1 + 0.27 * len(engines))
    figure, axes = _create_figure(len(workloads), size, f"Tokens per second ({caption})", sharey=True)
    for ax, workload in zip(axes, workloads, strict=True):
        speeds = [results.compute_median(workload, engine) or 0 for engine in engines]
        bars = ax.barh(list(map(_format_label, engines)), speeds, color=list(map(_get_colour, engines)))
        ax.bar_label(bars, [format_number(speed) if speed else "" for speed in speeds], padding=2, fontsize=8)
        ax.set(title=workload, xticks=[], xlim=(0, 1.3 * max(speeds)), ylim=(len(engines) - 0.5, -0.5))
        ax.spines["bottom"].set_visible(False)
        ax.tick_params(left=False)
    figure.savefig(path, dpi=110)


def plot_throughput_against_kl(results: Measurements, path: Path, caption: str) -> None:
    kl_by_engine = results.values.get("kl", {})
    workloads = [
        workload for workload in ("decode", "prefill", "batch") if results.rank_engines(workload, kl_by_engine)
    ]
    if not workloads:
        return
    title = f"Speed against error: up and to the left is better ({caption})"
    figure, axes = _create_figure(len(workloads), (max(8, 4.6 * len(workloads)), 5), title)
    legend_handles = {}
    for ax, workload in zip(axes, workloads, strict=True):
        points = {
            engine: (
                max(results.compute_median("kl", engine), KL_NOISE_FLOOR),
                results.compute_median(workload, engine),
            )
            for engine in results.rank_engines(workload, kl_by_engine)
        }
        for engine, point in points.items():
            is_minigpt = _get_colour(engine) == MINIGPT_COLOUR
            handle = ax.scatter(
                *point, color=_get_colour(engine), marker="D" if is_minigpt else "o", s=42 if is_minigpt else 30
            )
            legend_handles[_format_label(engine).split()[0]] = handle
        y_max = 1.08 * max(speed for _, speed in points.values())
        ax.set(title=workload, xscale="log", xlim=(KL_NOISE_FLOOR / 2, 30), ylim=(0, y_max))
        ax.set_xticks([KL_NOISE_FLOOR, 1e-4, 1e-2, 1], ["exact", "0.0001", "0.01", "1"])
        ax.set_xlabel("KL from float32, nats per token")
        ax.minorticks_off()
        _label_points(ax, points, line_height=y_max / 32)
    axes[0].set_ylabel("tokens per second")
    figure.legend(
        legend_handles.values(), legend_handles, loc="outside lower center", ncols=len(legend_handles), frameon=False
    )
    figure.savefig(path, dpi=110)


def _label_points(ax: Any, points: dict[str, tuple[float, float]], line_height: float) -> None:
    """Annotate `points` in ascending order of speed, keeping nearby labels at least `line_height` apart."""
    label_positions: list[tuple[float, float]] = []
    for engine, (kl, speed) in reversed(points.items()):
        height = max([speed, *(y + line_height for x, y in label_positions if 1 / 8 < x / kl < 8)])
        label_positions.append((kl, height))
        name = _format_label(engine).split(maxsplit=1)[1]
        ax.plot([kl, kl * 1.8], [speed, height], color=_get_colour(engine), linewidth=0.5)
        ax.text(kl * 1.9, height, name, color=_get_colour(engine), fontsize=8.5, va="center")

"""Progress reporting: a progress bar and samples on stderr, a metrics file, and a plot."""

import json
import logging
import time
from collections import deque
from statistics import fmean
from textwrap import indent
from typing import Self

from rich.text import Text

from minigpt.errors import MiniGPTError
from minigpt.progress import create_progress_bar
from minigpt.training.checkpoint import METRICS, PLOT, RunDirectory
from minigpt.training.errors import wrap_errors
from minigpt.training.objective import Metrics
from minigpt.training.plot import plot_metrics

log = logging.getLogger("minigpt")

MOVING_AVERAGE_STEPS = 20  # the window of the displayed means
LOG_INTERVAL_SECONDS = 30  # if stderr is not a terminal, and so has no progress bar
PLOT_INTERVAL_SECONDS = 60


class Monitor:
    """Reports a run's metrics on rank 0, and does nothing on other ranks."""

    def __init__(self, run: RunDirectory, panels: tuple[tuple[str, ...], ...], step: int, step_count: int) -> None:
        self._path, self._panels, self._step_count = run.path, panels, step_count
        self._is_enabled = run.process_group.is_main_process
        self._bar = create_progress_bar("step", self._is_enabled)
        self._task = self._bar.add_task("", total=step_count, completed=step)
        self._recent_metrics: deque[Metrics] = deque(maxlen=MOVING_AVERAGE_STEPS)
        self._started_at = self._printed_at = self._plotted_at = time.monotonic()
        self._first_step = step
        self._can_plot = self._is_enabled

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._recent_metrics:
            self._update_plot()

    def record_metrics(self, metrics: Metrics) -> None:
        if not self._is_enabled:
            return
        path = self._path / METRICS
        with wrap_errors(f"cannot write {path}"), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics, default=float) + "\n")
        if metrics["step"]:
            self._recent_metrics.append(metrics)
            if not self._bar.disable:
                self._bar.update(
                    self._task, completed=metrics["step"], description="  ".join(self._format_statistics())
                )
        is_evaluation = "sample" in metrics or any(name.startswith("val_") for name in metrics)
        if is_evaluation or (self._bar.disable and time.monotonic() - self._printed_at > LOG_INTERVAL_SECONDS):
            self._print_metrics(metrics)

    def refresh_stale_plot(self) -> None:
        if time.monotonic() - self._plotted_at > PLOT_INTERVAL_SECONDS:
            self._update_plot()

    def _format_statistics(self) -> list[str]:
        if not self._recent_metrics:
            return []
        names = [panel[0] for panel in self._panels if panel[0] in self._recent_metrics[-1]]
        columns = [f"{name} {fmean([row[name] for row in self._recent_metrics if name in row]):.3f}" for name in names]
        tokens_per_second = sum(row["tokens"] for row in self._recent_metrics) / sum(
            row["seconds"] for row in self._recent_metrics
        )
        return [*columns, f"{tokens_per_second:,.0f} tokens/s"]

    def _print_metrics(self, metrics: Metrics) -> None:
        columns = [f"step {metrics['step']}/{self._step_count}", *self._format_statistics()]
        columns += [f"{name} {value:.3f}" for name, value in metrics.items() if name.startswith("val_")]
        if self._bar.disable and self._recent_metrics and metrics["step"] < self._step_count:
            seconds_per_step = (time.monotonic() - self._started_at) / (metrics["step"] - self._first_step)
            minutes, seconds = divmod((self._step_count - metrics["step"]) * seconds_per_step, 60)
            columns.append(f"{minutes:02.0f}:{int(seconds):02} left")
        self._bar.console.print(Text("  ".join(columns), "bold"), soft_wrap=True)
        if "sample" in metrics:
            printable_text = "".join(c if c.isprintable() or c in "\n\t" else " " for c in metrics["sample"].strip())
            self._bar.console.print(Text(indent(printable_text, "    ") + "\n", "cyan"), soft_wrap=True)
        self._printed_at = time.monotonic()

    def _update_plot(self) -> None:
        if self._can_plot:
            try:
                plot_metrics(self._path / METRICS, self._panels, self._path / PLOT)
            except (MiniGPTError, OSError) as error:  # training continues without the plot
                self._can_plot = False
                log.warning("cannot write %s: %s", PLOT, error)
        self._plotted_at = time.monotonic()

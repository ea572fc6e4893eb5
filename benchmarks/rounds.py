"""Interleaved rounds, and ratios between engines.

A machine's speed drifts within minutes, so engines run in alternation, and a ratio is the median of per-round ratios.
"""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from benchmarks.processes import EngineError, EngineSpec, Worker, start_worker


@dataclass
class Measurements:
    values: dict[str, dict[str, dict[int, float]]] = field(default_factory=dict)  # quantity -> engine -> round
    skipped: dict[str, str] = field(default_factory=dict)  # engine -> reason
    versions: dict[str, str] = field(default_factory=dict)
    samples: dict[str, str] = field(default_factory=dict)  # engine -> sample output, for comparing engines

    def add_value(self, quantity: str, engine: str, round_index: int, value: float | None) -> None:
        if value is not None:
            self.values.setdefault(quantity, {}).setdefault(engine, {})[round_index] = value

    def get_rounds(self, quantity: str, engine: str) -> dict[int, float]:
        return self.values.get(quantity, {}).get(engine, {})

    def compute_median(self, quantity: str, engine: str) -> float | None:
        values = self.get_rounds(quantity, engine).values()
        return statistics.median(values) if values else None

    def compute_medians(self) -> dict[str, dict[str, float | None]]:
        return {
            quantity: {engine: self.compute_median(quantity, engine) for engine in by_engine}
            for quantity, by_engine in self.values.items()
        }

    def compute_ratio(self, numerator: tuple[str, str], denominator: tuple[str, str]) -> float | None:
        """Return the median per-round ratio of `numerator` to `denominator`, each a (quantity, engine) pair."""
        numerators, denominators = self.get_rounds(*numerator), self.get_rounds(*denominator)
        ratios = [numerators[index] / denominators[index] for index in numerators if index in denominators]
        return statistics.median(ratios) if ratios else None

    def rank_engines(self, quantity: str, engines: Iterable[str]) -> list[str]:
        """Return the `engines` that have a measurement of `quantity`, in descending order of median."""
        measured = [engine for engine in engines if self.get_rounds(quantity, engine)]
        return sorted(measured, key=lambda engine: -self.compute_median(quantity, engine))

    @contextlib.contextmanager
    def skip_task_on_error(self, engine: str, task: str) -> Iterator[None]:
        """Catch an EngineError and record `engine` as skipped, so that the other engines continue."""
        try:
            yield
        except EngineError as error:
            self.skipped.setdefault(engine, f"{task}: {error}")
            log_progress(f"{engine} skipped ({self.skipped[engine]})")


@dataclass(frozen=True)
class TargetResult:
    """A measured value and its target. If the target is None, the value is reported but not checked."""

    engine: str
    quantity: str
    against: str
    measured: float
    target: float | None
    lower_is_better: bool = False

    @property
    def is_met(self) -> bool | None:
        if self.target is None:
            return None
        return self.measured <= self.target if self.lower_is_better else self.measured >= self.target


def compare_with_best_baseline(
    results: Measurements,
    quantity: str,
    engine: str,
    baselines: Iterable[str],
    target: float | None,
    lower_is_better: bool = False,
) -> list[TargetResult]:
    """Compare `engine` with the best of `baselines` by median `quantity`. Return [] if none was measured."""
    ratios = {baseline: results.compute_ratio((quantity, engine), (quantity, baseline)) for baseline in baselines}
    ratios = {baseline: ratio for baseline, ratio in ratios.items() if ratio is not None}
    if not ratios:
        return []
    best = results.rank_engines(quantity, ratios)[-1 if lower_is_better else 0]
    return [TargetResult(engine, quantity, best, ratios[best], target, lower_is_better)]


def compare_quantities(
    results: Measurements, engine: str, quantity: str, baseline_quantity: str, target: float | None
) -> list[TargetResult]:
    """Compare `engine`'s `quantity` with its `baseline_quantity`. Return [] if either was not measured."""
    ratio = results.compute_ratio((quantity, engine), (baseline_quantity, engine))
    return [] if ratio is None else [TargetResult(engine, quantity, f"its {baseline_quantity}", ratio, target)]


def time_call(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    """Call `function`, and return the elapsed seconds and its result."""
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


_START_TIME = time.monotonic()


def log_progress(message: str) -> None:
    print(f"[{time.monotonic() - _START_TIME:4.0f} s] {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def start_workers(engines: Iterable[EngineSpec], threads: int, results: Measurements) -> Iterator[dict[str, Worker]]:
    """Start and warm up a worker for each of `engines`, and yield those that load without error."""
    with contextlib.ExitStack() as stack:
        workers = {}
        for engine in engines:
            log_progress(f"starting {engine.name}")
            with results.skip_task_on_error(engine.name, "starting"):
                worker = stack.enter_context(start_worker(engine, threads))
                worker.call_method("warm_up_engine")
                results.versions[engine.name] = worker.call_method("get_version")
                workers[engine.name] = worker
        yield workers


def run_round(
    results: Measurements,
    task: str,
    engines: Iterable[str],
    round_index: int,
    measure: Callable[[str], dict[str, float | None]],
) -> None:
    """Call `measure(engine)` -> {quantity: value} for each of `engines`, in reverse if `round_index` is odd."""
    log_progress(f"{task}, round {round_index + 1}")
    for engine in list(engines)[:: -1 if round_index % 2 else 1]:
        if engine not in results.skipped:
            with results.skip_task_on_error(engine, task):
                for quantity, value in measure(engine).items():
                    results.add_value(quantity, engine, round_index, value)

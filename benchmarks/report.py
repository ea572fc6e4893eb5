"""Print the result tables, and save every measurement as JSON."""

import argparse
import json
import platform
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.rounds import Measurements, TargetResult


def get_cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text(encoding="utf-8").splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def format_caption(options: argparse.Namespace) -> str:
    return f"{Path(options.model).name}, {get_cpu_name()}, threads: {options.threads}"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def write_report(
    name: str,
    options: argparse.Namespace,
    results: Measurements,
    target_results: list[TargetResult],
    titles: dict[str, str],
) -> None:
    path = options.out / f"{name}.json"
    record = {
        "machine": {"processor": get_cpu_name(), "system": platform.system(), "python": platform.python_version()},
        "options": {
            key: value.name if isinstance(value, Path) else value
            for key, value in vars(options).items()
            if key != "out"
        },
        "medians": results.compute_medians(),
        "verdicts": [asdict(target_result) | {"met": target_result.is_met} for target_result in target_results],
        **asdict(results),
    }
    path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")

    console = Console(markup=False, highlight=False, emoji=False, width=max(120, Console().width))
    console.print(f"{format_caption(options)}. Medians; speeds are tokens per second; * ran in one round only.")
    console.print(_build_measurement_table(results, options, titles))
    if target_results:
        console.print(_build_target_table(target_results))
    for engine, reason in results.skipped.items():
        console.print(f"skipped {engine} ({reason})")
    console.print(f"Wrote {path}")


def _build_measurement_table(results: Measurements, options: argparse.Namespace, titles: dict[str, str]) -> Table:
    def format_cell(quantity: str, engine: str) -> str:
        median = results.compute_median(quantity, engine)
        if median is None:
            return ""
        max_round_count = max(map(len, results.values[quantity].values()))
        is_single_round = len(results.get_rounds(quantity, engine)) == 1 and max_round_count > 1
        return format_number(median) + ("*" if is_single_round else " ")

    quantities = [quantity for quantity in titles if quantity in results.values]
    table = Table("engine", box=box.SIMPLE_HEAD)
    for quantity in quantities:
        table.add_column(titles[quantity], justify="right")
    for engine in options.engines:
        if any(cells := [format_cell(quantity, engine) for quantity in quantities]):
            table.add_row(engine, *cells)
    return table


def _build_target_table(target_results: list[TargetResult]) -> Table:
    table = Table("engine", "quantity", "against", "measured", "target", "", box=box.SIMPLE_HEAD)
    for target_result in target_results:
        bound = "at most" if target_result.lower_is_better else "at least"
        target = "" if target_result.target is None else f"{bound} {format_number(target_result.target)}"
        status = {True: "met", False: "MISSED", None: ""}[target_result.is_met]
        table.add_row(
            target_result.engine,
            target_result.quantity,
            target_result.against,
            format_number(target_result.measured),
            target,
            status,
        )
    return table

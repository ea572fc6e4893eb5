"""Time minigpt's training step against PyTorch (eager and compiled), and its scoring against transformers."""

import argparse
import functools
import random
from collections.abc import Iterator
from pathlib import Path

from benchmarks import arguments, charts, registry, report
from benchmarks.paths import MINIGPT_ENVIRONMENT
from benchmarks.processes import EngineSpec, Worker, start_worker
from benchmarks.rounds import (
    Measurements,
    TargetResult,
    compare_quantities,
    compare_with_best_baseline,
    log_progress,
    run_round,
    start_workers,
)
from benchmarks.workloads import count_forward_flops
from minigpt_weights import read_config

SHAPE_FIELDS = ("n_layer", "n_head", "n_embd", "vocab_size", "batch", "n_positions")
SHAPES = {
    "tiny": (4, 4, 128, 65, 12, 64),
    "narrow": (3, 3, 96, 65, 5, 100),
    "medium": (6, 6, 384, 65, 8, 256),
    "124M": (12, 12, 768, 50257, 4, 256),
    "memory": (12, 12, 768, 50257, 4, 1024),
}
THROUGHPUT_WORKLOADS = ("tiny", "narrow", "medium", "124M", "scoring")
PRECISIONS = ("float32", "bfloat16")
TARGETS = {("tiny", "float32"): 2.5, ("tiny", "bfloat16"): 2.5, ("124M", "float32"): 2, ("124M", "bfloat16"): 1.6}
TARGETS |= {("memory", precision): 2 / 3 for precision in PRECISIONS}
TRAINING_ENGINES = [
    f"{mode}-{precision}" for precision in PRECISIONS for mode in ("numba", "pytorch-eager", "pytorch-compiled")
]
SCORING_ENGINES = ("numba-float32", "transformers-float32")
ENGINE_NAMES = [*TRAINING_ENGINES, "transformers-float32"]


def get_shape_config(shape: str) -> dict[str, int]:
    return dict(zip(SHAPE_FIELDS, SHAPES[shape], strict=True))


def iterate_engine_specs(shape: str, selected_names: list[str]) -> Iterator[EngineSpec]:
    for name in TRAINING_ENGINES:
        settings = get_shape_config(shape) | {"precision": name.rpartition("-")[2]}
        if name in selected_names and name.startswith("numba"):
            yield EngineSpec(name, MINIGPT_ENVIRONMENT, "with_minigpt:MinigptTrainingEngine", settings)
        elif name in selected_names:
            yield EngineSpec(
                name, "torch", "with_pytorch:PyTorchTrainingEngine", settings | {"compiled": "compiled" in name}
            )


def time_training(shape: str, options: argparse.Namespace, results: Measurements) -> None:
    sizes = get_shape_config(shape)
    forward_flops = count_forward_flops(sizes["n_layer"], sizes["n_embd"], sizes["n_positions"], sizes["vocab_size"])

    def measure_engine(name: str) -> dict[str, float | None]:
        speed, loss = workers[name].call_method("time_steps", min_seconds=0.5)
        values = {shape: speed, f"{shape} loss": loss}
        if name.startswith("numba"):  # the backward pass has twice the FLOPs of the forward pass
            values[f"{shape} limit"] = workers[name].call_method("measure_peak_flops") / (3 * forward_flops)
        return values

    # One precision at a time: six copies of the largest model, each with Adam's state, would need some 20 GB.
    for precision in PRECISIONS:
        engines = iterate_engine_specs(shape, [name for name in options.engines if name.endswith(precision)])
        with start_workers(engines, options.threads, results) as workers:
            for round_index in range(options.rounds if workers else 0):
                run_round(results, f"{shape} in {precision}", workers, round_index, measure_engine)


def measure_memory(options: argparse.Namespace, results: Measurements) -> None:
    """Measure peak memory over two steps in a new process. PyTorch allocates Adam's state after the first."""
    for engine in iterate_engine_specs("memory", options.engines):
        log_progress(f"memory of {engine.name}")
        with results.skip_task_on_error(engine.name, "memory"), start_worker(engine, options.threads) as worker:
            worker.call_method("warm_up_engine")
            worker.call_method("time_steps", min_seconds=0)
            results.add_value("memory", engine.name, 0, worker.wait_for_exit())


def time_scoring(model_directory: Path, options: argparse.Namespace, results: Measurements) -> None:
    def measure_engine(workers: dict[str, Worker], ids: list[int], name: str) -> dict[str, float | None]:
        return dict(zip(("scoring", "scoring loss"), workers[name].call_method("time_loss", ids=ids), strict=True))

    ids = random.Random(0).choices(range(read_config(model_directory)["vocab_size"]), k=1024)
    engines = [registry.get_engine_spec(name, model_directory) for name in SCORING_ENGINES if name in options.engines]
    with start_workers(engines, options.threads, results) as workers:
        run_round(Measurements(), "warming up", workers, 0, functools.partial(measure_engine, workers, ids))
        for round_index in range(options.rounds):
            run_round(results, "scoring", workers, round_index, functools.partial(measure_engine, workers, ids))


def check_training_targets(results: Measurements) -> Iterator[TargetResult]:
    for precision in PRECISIONS:
        engine, baselines = f"numba-{precision}", [f"pytorch-{mode}-{precision}" for mode in ("eager", "compiled")]
        for shape in SHAPES:
            target = TARGETS.get((shape, precision))
            yield from compare_with_best_baseline(
                results, shape, engine, baselines, target, lower_is_better=shape == "memory"
            )
            yield from compare_quantities(results, engine, shape, f"{shape} limit", None)
    yield from compare_with_best_baseline(results, "scoring", SCORING_ENGINES[0], SCORING_ENGINES[1:], 3)


def main() -> None:
    options = arguments.create_parser("training", __doc__, ENGINE_NAMES, [*THROUGHPUT_WORKLOADS, "memory"]).parse_args()
    model_directory, results = arguments.resolve_options(options, ENGINE_NAMES), Measurements()
    for workload in options.workloads:
        if workload == "scoring":
            time_scoring(model_directory, options, results)
        elif workload == "memory":
            measure_memory(options, results)
        else:
            time_training(workload, options, results)
    log_progress("finished")
    titles = {workload: workload for workload in THROUGHPUT_WORKLOADS} | {"memory": "peak MB"}
    report.write_report("training", options, results, list(check_training_targets(results)), titles)
    charts.plot_throughput(
        results, THROUGHPUT_WORKLOADS, options.out / "training-speed.png", report.format_caption(options)
    )


if __name__ == "__main__":
    main()

"""Measure the speed and KL divergence of minigpt's backends and precisions, and of the installed peers."""

import argparse
import functools
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import arguments, charts, registry, report
from benchmarks.paths import REPOSITORY_ROOT
from benchmarks.processes import EngineError, Worker
from benchmarks.rounds import Measurements, log_progress, run_round, start_workers
from benchmarks.targets import check_inference_targets
from benchmarks.workloads import (
    THROUGHPUT_WORKLOADS,
    WINDOW_LENGTH,
    WORKLOADS,
    WorkloadInputs,
    count_forward_flops,
    measure_first_token,
    measure_throughput,
)
from minigpt_weights import read_config

MIN_RELATIVE_SPEED = 0.8  # a peer runs again only with this fraction of its baseline group's best speed
SLOW_WORKLOAD_ROUNDS = {"long": 3, "first-token": 3}
COLUMN_TITLES = {
    "kl": "KL",
    **{workload: workload for workload in THROUGHPUT_WORKLOADS},
    "first-token": "start, s",
    "peak memory": "peak MB",
}


@dataclass
class InferenceBenchmark:
    options: argparse.Namespace
    model_directory: Path
    workers: dict[str, Worker]
    inputs: WorkloadInputs
    results: Measurements
    greedy_ids: dict[str, dict[int, list[int]]] = field(default_factory=dict)  # engine -> round

    @property
    def active_engines(self) -> list[str]:
        return [name for name in self.options.engines if name in self.workers and name not in self.results.skipped]

    def run_workloads(self) -> None:
        if "kl" in self.options.workloads:
            self.measure_kl()
        for round_index in range(self.options.rounds):
            for workload in self.options.workloads:
                if workload != "kl" and (names := self.select_engines(workload, round_index)):
                    measure = functools.partial(self.measure_workload, workload, round_index)
                    run_round(self.results, workload, names, round_index, measure)

    def measure_kl(self) -> None:
        windows = self.inputs.select_windows(self.options.windows)
        with tempfile.TemporaryDirectory() as temporary_directory:
            for round_index, ids in enumerate(windows):
                window = {"ids": ids, "path": str(Path(temporary_directory, "reference.npy"))}
                self.workers[registry.REFERENCE].call_method("save_log_probs", **window)
                measure = functools.partial(self.measure_window_kl, window)
                run_round(self.results, "kl", self.active_engines, round_index, measure)
        for name, by_window in self.results.values.get("kl", {}).items():
            self.results.values["kl"][name] = {0: max(0.0, sum(by_window.values()) / len(by_window))}

    def measure_window_kl(self, window: dict, name: str) -> dict[str, float | None]:
        return {"kl": 0.0 if name == registry.REFERENCE else self.workers[name].call_method("compute_kl", **window)}

    def select_engines(self, workload: str, round_index: int) -> list[str]:
        """Return the engines that run `workload` in round `round_index`. Engines in no target run only in round 0."""
        names = self.active_engines
        if workload == "first-token":
            names = [name for name in names if name in (*registry.MODES, "transformers-float32")]
        if self.options.everything:
            return names
        if round_index >= SLOW_WORKLOAD_ROUNDS.get(workload, self.options.rounds):
            return []
        if workload in ("long", "sampled"):
            names = [name for name in names if name in registry.MODES or registry.PEERS[name].bits == 32]
        if round_index == 0:
            return names
        required = {name for name in registry.MODES if name != registry.REFERENCE or workload == "decode"}
        if workload == "first-token":
            required.add("transformers-float32")
        for baseline_group, targets in registry.SPEED_TARGETS.values():
            if workload in targets:
                baselines = self.results.rank_engines(workload, registry.get_baselines(baseline_group, self.results))
                get_speed = functools.partial(self.results.compute_median, workload)
                required |= {
                    name for name in baselines if get_speed(name) >= MIN_RELATIVE_SPEED * get_speed(baselines[0])
                }
        return [name for name in names if name in required]

    def measure_workload(self, workload: str, round_index: int, name: str) -> dict[str, float | None]:
        if workload == "first-token":
            return measure_first_token(name, self.model_directory, self.options.threads)
        worker = self.workers[name]
        speed, ids = measure_throughput(workload, worker, self.inputs, round_index)
        values = {workload: speed if speed > 0 else None}  # "long" is a difference, which noise can turn negative
        if workload == "decode":
            self.greedy_ids.setdefault(name, {})[round_index] = ids
            self.results.samples[name] = self.workers[registry.REFERENCE].call_method("decode_ids", ids=ids[:24])
        if name in registry.NON_SPECULATIVE_MODES and workload == "decode":
            values["decode limit"] = worker.call_method("measure_decode_limit")
        if name in registry.NON_SPECULATIVE_MODES and workload == "prefill":
            config = read_config(self.model_directory)
            flops_per_token = count_forward_flops(config["n_layer"], config["n_embd"], WINDOW_LENGTH)
            values["prefill limit"] = worker.call_method("measure_peak_flops") / flops_per_token
        return values


def read_text(path: Path | None) -> str:
    files = [path] if path else [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/book/*.md"))]
    try:
        text = "\n".join(file.read_text(encoding="utf-8-sig") for file in files)
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read --text {path} as UTF-8: {error}")
    return text[:2_000_000] or sys.exit(f"--text {path} is empty")


def main() -> None:
    parser = arguments.create_parser("inference", __doc__, registry.ENGINE_NAMES, WORKLOADS)
    parser.add_argument("--text", type=Path, help="for KL and long prompts (default: this project's book)")
    parser.add_argument(
        "--windows", type=arguments.parse_positive_integer, default=4, help="512-token windows of the text for KL"
    )
    parser.add_argument("--everything", action="store_true", help="every engine runs every workload in every round")
    options = parser.parse_args()
    model_directory, text = arguments.resolve_options(options, registry.ENGINE_NAMES), read_text(options.text)

    results = Measurements()
    engines = [
        registry.get_engine_spec(name, model_directory)
        for name in dict.fromkeys([registry.REFERENCE, *options.engines])
    ]
    with start_workers(engines, options.threads, results) as workers:
        if registry.REFERENCE not in workers:
            sys.exit(f"the reference did not load: {results.skipped[registry.REFERENCE]}")
        try:
            inputs = WorkloadInputs.from_text(workers[registry.REFERENCE], text)
            benchmark = InferenceBenchmark(options, model_directory, workers, inputs, results)
            benchmark.run_workloads()
        except EngineError as error:
            sys.exit(f"the reference failed: {error}")
    log_progress("finished")

    target_results = check_inference_targets(results, benchmark.greedy_ids, model_directory)
    report.write_report("inference", options, results, target_results, COLUMN_TITLES)
    caption = report.format_caption(options)
    charts.plot_throughput(results, THROUGHPUT_WORKLOADS, options.out / "inference-speed.png", caption)
    charts.plot_throughput_against_kl(results, options.out / "speed-against-kl.png", caption)


if __name__ == "__main__":
    main()

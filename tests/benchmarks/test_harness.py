"""The benchmarks' statistics, target checks and worker processes. No test asserts on a time."""

import argparse

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.special import rel_entr, softmax

import minigpt
from benchmarks import charts, registry
from benchmarks.engines.base import log_softmax, sum_kl_divergence
from benchmarks.inference import InferenceBenchmark
from benchmarks.processes import EngineError, EngineSpec, start_worker
from benchmarks.rounds import Measurements, start_workers
from benchmarks.targets import check_inference_targets
from benchmarks.workloads import WorkloadInputs


def create_measurements(**quantities):
    return Measurements(
        {name: {engine: dict(enumerate(values)) for engine, values in row.items()} for name, row in quantities.items()}
    )


def get_decode_target_result(results, engine):
    target_results = check_inference_targets(results, {}, model_directory=None)
    return next(
        target_result
        for target_result in target_results
        if (target_result.engine, target_result.quantity) == (engine, "decode")
    )


def test_ratio_is_median_of_per_round_ratios():
    results = create_measurements(decode={"minigpt": [20, 200, 60, 999], "peer": [10, 100, 20]})
    assert results.compute_ratio(("decode", "minigpt"), ("decode", "peer")) == 2
    assert results.compute_ratio(("decode", "minigpt"), ("decode", "absent")) is None


@pytest.mark.parametrize(("kl", "baseline", "is_met"), [(0.4, "llama.cpp-Q8_0", True), (0.09, "llama.cpp-Q4_0", False)])
def test_int8_baseline_is_selected_by_measured_kl(kl, baseline, is_met):
    speeds = {"numba-int8": [420], "llama.cpp-Q8_0": [200], "llama.cpp-Q4_0": [300]}
    target_result = get_decode_target_result(
        create_measurements(decode=speeds, kl={"llama.cpp-Q4_0": [kl]}), "numba-int8"
    )
    assert (target_result.against, target_result.is_met) == (baseline, is_met)


@pytest.mark.parametrize(("limit", "target"), [(110, 0.95 * 1.1), (200, 1.2)])
def test_float32_target_is_capped_by_memory_bandwidth(limit, target):
    speeds = {"numba-float32": [105], "openvino-f32": [100], "llama.cpp-F16": [150]}
    results = create_measurements(decode=speeds, **{"decode limit": {"numba-float32": [limit]}})
    assert get_decode_target_result(results, "numba-float32").target == pytest.approx(target)


def test_slow_peers_run_only_in_first_round():
    speeds = {"numba-float32": [90], "openvino-f32": [80], "llama.cpp-F32": [70], "ctranslate2-float32": [20]}
    options = argparse.Namespace(engines=list(speeds), everything=False, rounds=5)
    benchmark = InferenceBenchmark(options, None, dict.fromkeys(speeds), None, create_measurements(batch=speeds))
    assert benchmark.select_engines("batch", 0) == list(speeds)
    assert benchmark.select_engines("batch", 1) == list(speeds)[:3]


def test_kl_divergence_matches_scipy():
    p, q = np.random.default_rng(0).normal(size=(2, 3, 50))
    assert sum_kl_divergence(log_softmax(p), q) == pytest.approx(rel_entr(softmax(p, axis=1), softmax(q, axis=1)).sum())


def test_windows_are_evenly_spaced_and_distinct():
    inputs = WorkloadInputs(list(range(2100)), [])
    assert [window[0] for window in inputs.select_windows(2)] == [0, 1024]
    assert [len(window) for window in inputs.select_windows(9)] == [512] * 4
    assert WorkloadInputs([7, 8, 9], []).select_windows(4) == [[7, 8, 9]]


def test_worker_returns_results_and_propagates_errors(tmp_path):
    config = minigpt.Config(vocab_size=11, n_positions=8, n_embd=4, n_layer=1, n_head=1)
    model = minigpt.create(config, backend="numpy")
    model.save(tmp_path)
    with start_worker(registry.get_engine_spec("numpy-float32", tmp_path), threads=1) as worker:
        _, completions = worker.call_method("time_generation", prompts=[[1], [2]], token_count=3, temperature=0)
        assert completions == [list(model.generate([token_id], max_tokens=3, temperature=0).ids) for token_id in (1, 2)]
        with pytest.raises(EngineError, match="MiniGPTError"):
            worker.call_method("time_generation", prompts=[[99]], token_count=3, temperature=0)


def test_uninstalled_peer_is_skipped():
    results = Measurements()
    with start_workers([EngineSpec("absent", "no-such-environment", "", {})], 1, results) as workers:
        assert workers == {}
    assert results.skipped == {"absent": "starting: not installed: run python -m benchmarks.setup_peers"}


def test_charts_plot_medians_of_partial_results(monkeypatch):
    figures = {}
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, dpi: figures.update({path: figure}))
    results = create_measurements(
        kl={"numba-int8": [0.004], "openvino-f32": [0]}, decode={"numba-int8": [4], "openvino-f32": [1]}
    )
    results.add_value("batch", "openvino-f32", 0, 7)
    charts.plot_throughput(results, ["decode", "prefill", "batch"], "throughput", "caption")
    charts.plot_throughput_against_kl(results, "kl", "caption")
    bar_widths = {ax.get_title(): [bar.get_width() for bar in ax.patches] for ax in figures["throughput"].axes}
    assert bar_widths == {"decode": [4, 1], "batch": [0, 7]}
    points = {ax.get_title(): [dots.get_offsets()[0].tolist() for dots in ax.collections] for ax in figures["kl"].axes}
    assert points == {"decode": [[0.004, 4], [1e-6, 1]], "batch": [[1e-6, 7]]}

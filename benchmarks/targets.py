"""Compare the inference measurements with their targets."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import registry
from benchmarks.rounds import Measurements, TargetResult, compare_quantities, compare_with_best_baseline
from minigpt_weights import read_config

FLOAT32, SPECULATIVE = "numba-float32", "numba-speculative"


def check_inference_targets(
    results: Measurements, greedy_ids: dict[str, dict[int, list[int]]], model_directory: Path
) -> list[TargetResult]:
    target_results = [
        *_check_speed_targets(results),
        *_check_hardware_limits(results),
        *_check_accuracy_targets(results, greedy_ids),
    ]
    target_results += _check_startup_targets(results, model_directory)
    return sorted(target_results, key=lambda target_result: registry.ENGINE_NAMES.index(target_result.engine))


def _check_speed_targets(results: Measurements) -> Iterator[TargetResult]:
    for engine, (baseline_group, targets) in registry.SPEED_TARGETS.items():
        for workload, target in targets.items():
            baselines = registry.get_baselines(baseline_group, results)
            for target_result in compare_with_best_baseline(results, workload, engine, baselines, target):
                limit = results.compute_ratio(("decode limit", engine), ("decode", target_result.against))
                # Memory bandwidth bounds float32 decode, so it also caps the target.
                is_capped = limit and (engine, workload) == (FLOAT32, "decode")
                yield replace(target_result, target=min(target, 0.95 * limit)) if is_capped else target_result


def _check_hardware_limits(results: Measurements) -> Iterator[TargetResult]:
    for engine in registry.NON_SPECULATIVE_MODES:
        yield from compare_quantities(results, engine, "decode", "decode limit", 0.9)
        yield from compare_quantities(results, engine, "prefill", "prefill limit", None)
        yield from compare_quantities(results, engine, "long", "decode", 0.8 if engine == FLOAT32 else None)


def _check_accuracy_targets(
    results: Measurements, greedy_ids: dict[str, dict[int, list[int]]]
) -> Iterator[TargetResult]:
    for engine, max_kl in registry.KL_TARGETS.items():
        if (kl := results.compute_median("kl", engine)) is not None:
            yield TargetResult(engine, "KL", registry.REFERENCE, kl, max_kl, lower_is_better=True)
    standard_ids, speculative_ids = greedy_ids.get(FLOAT32, {}), greedy_ids.get(SPECULATIVE, {})
    matches = [ids == speculative_ids[index] for index, ids in standard_ids.items() if index in speculative_ids]
    if matches:
        yield TargetResult(SPECULATIVE, "same text", FLOAT32, sum(matches) / len(matches), 1)


def _check_startup_targets(results: Measurements, model_directory: Path) -> Iterator[TargetResult]:
    yield from compare_with_best_baseline(
        results, "first-token", FLOAT32, ["transformers-float32"], 0.25, lower_is_better=True
    )
    if peak_megabytes := results.compute_median("peak memory", FLOAT32):
        config = read_config(model_directory)
        width, mlp_width = config["n_embd"], config["n_inner"] or 4 * config["n_embd"]
        row_count = config["vocab_size"] + config["n_positions"] + config["n_layer"] * (4 * width + 2 * mlp_width)
        weight_megabytes = 4 * row_count * width / 1e6  # not the file size, which may include masks or be 16-bit
        yield TargetResult(
            FLOAT32, "MB over", "the weights", peak_megabytes - weight_megabytes, 350, lower_is_better=True
        )

"""The worker process of benchmarks/gpu.py: benchmark one engine, or run the kernels for compute-sanitizer."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import numpy as np

import minigpt
from benchmarks.engines.base import TrainingEngine
from benchmarks.engines.with_minigpt import MinigptTrainingEngine
from benchmarks.gpu import MEASUREMENT_PREFIX
from benchmarks.paths import REPOSITORY_ROOT

GPT2 = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
BATCH_SIZE, NEW_TOKEN_COUNT, REPETITIONS = 16, 256, 5
Measurements = Iterator[tuple[str, float]]


def measure_throughput(token_count: int, workload: Callable[[], object]) -> float:
    """Return the median tokens per second after a warm-up call. `workload` must synchronise with the GPU."""
    durations = []
    for _ in range(1 + REPETITIONS):
        start = time.perf_counter()
        workload()
        durations.append(time.perf_counter() - start)
    return token_count / statistics.median(durations[1:])


def measure_training(training_engine: TrainingEngine) -> float:
    """Return `training_engine`'s tokens/s over four steps, since a step may return before its update completes."""
    return measure_throughput(
        4 * training_engine.batch[:, 1:].size,
        lambda: [training_engine.run_training_step(training_engine.batch) for _ in range(4)],
    )


def measure_minigpt(
    sizes: dict[str, int] = GPT2, batch_size: int = BATCH_SIZE, new_token_count: int = NEW_TOKEN_COUNT
) -> Measurements:
    model = minigpt.create(minigpt.Config(**sizes), "cupy", "bfloat16")
    yield "decode", measure_throughput(new_token_count, partial(model.generate, [1], new_token_count, temperature=0))
    yield (
        "sampled",
        measure_throughput(new_token_count, partial(model.generate, [1], new_token_count, top_k=40, seed=0)),
    )
    yield "training", measure_training(MinigptTrainingEngine(None, "bfloat16", batch_size, "cupy", **sizes))


def measure_pytorch(mode: str) -> Measurements:
    from benchmarks.engines.with_pytorch import Decoder, PyTorchTrainingEngine

    if mode != "graphs":
        yield (
            "training",
            measure_training(PyTorchTrainingEngine(1, "bfloat16", mode == "compiled", BATCH_SIZE, "cuda", **GPT2)),
        )
    yield "decode", measure_throughput(NEW_TOKEN_COUNT, Decoder(mode, NEW_TOKEN_COUNT, "cuda", **GPT2).generate_tokens)


def measure_tokenization(character_count: int) -> Measurements:
    """Measure BPE encoding throughput on `character_count` characters of the book, on the GPU and on the CPU."""
    ops = minigpt.get_backend("cupy")
    pages = " ".join(page.read_text(encoding="utf-8") for page in sorted(REPOSITORY_ROOT.glob("docs/book/*.md")))
    text = (pages * (character_count // len(pages) + 1))[:character_count]
    encoder = ops.bpe_encoder(np.arange(256, dtype=np.int32), ops.bpe_train([text[:100_000]], 2000)).__self__
    for device, encode in ("GPU", encoder.encode_text_on_gpu), ("CPU", encoder.encode_text_on_cpu):
        yield f"tokenize on {device}", measure_throughput(len(encode(text)), partial(encode, text))


def run_all_kernels() -> None:
    """Launch every kernel, at sizes that are not multiples of its tile size."""
    import cupy

    from minigpt.self_check import find_first_mismatch
    from minigpt.testing import OPERATION_SPECS, assert_matches

    cupy.cuda.set_allocator(None)  # memcheck cannot detect an overrun within a block of the memory pool
    ops = minigpt.get_backend("cupy")
    if mismatch := find_first_mismatch(ops, minigpt.Backend()):
        sys.exit(mismatch)
    for name, spec in OPERATION_SPECS.items():
        for case in spec.cases[2:5]:
            assert_matches(ops, name, case)
    list(measure_tokenization(1000))


def main(step: str) -> None:
    if step == "exercise":
        return run_all_kernels()
    if step == "minigpt":
        measurements = chain(measure_minigpt(), measure_tokenization(1 << 21))
    else:
        measurements = measure_pytorch(step.removeprefix("pytorch-"))
    for measurement in measurements:
        print(MEASUREMENT_PREFIX + json.dumps(measurement), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])

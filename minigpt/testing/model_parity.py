"""Compare a model end to end with the float64 reference, to detect errors in the interaction of operations."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from minigpt.api import Model
from minigpt.generation.runner import Chunk
from minigpt.loading import create, load
from minigpt.model.config import Config
from minigpt.ops.arrays import Array
from minigpt.parity.checker import CheckResult, compare_results, compute_max_error, compute_normwise_error
from minigpt.tokenizer import Tokenizer

SMALL_CONFIG = Config(vocab_size=101, n_positions=48, n_embd=100, n_layer=2, n_head=5, dropout=0.1)
# The error is normwise. About thirty consecutive operations, each with one or two roundings, accumulate about 1e-6.
TOLERANCE = 1e-5
# Trained weights have outlier channels, whose cancellation amplifies float32 rounding.
TRAINED_TOLERANCE = 1e-3


def create_random_model(
    config: Config = SMALL_CONFIG,
    backend: Any = "numpy",
    precision: str = "float32",
    seed: int = 0,
    tokenizer: Tokenizer | None = None,
    std: float | None = None,
) -> Model:
    """Create a model with all parameters random: the default initialisation has zero biases and uniform attention."""
    model, rng = create(config, backend, precision, seed, tokenizer), np.random.default_rng(seed)
    with model.weights.editing() as named:
        for array in named.values():
            noise_std = std or (config.n_embd**-0.5 if array.ndim == 2 else 0.2)
            array[...] = array.astype(np.float32) + noise_std * rng.standard_normal(array.shape, np.float32)
    return model


def check_model(backend: Any, precision: str = "float32", source: str | Config = SMALL_CONFIG) -> Iterator[CheckResult]:
    """Compare logits, decoding, gradients and generation with the reference. `source` is a Config or a saved model.

    At 16 bits or fewer, the tolerance is twice the error against float64 of the reference in the same `precision`.
    """
    create_model: Callable[..., Model] = create_random_model if isinstance(source, Config) else load
    model, reference = create_model(source, backend, precision), create_model(source, "numpy", "float64")
    rounded_reference = create_model(source, "numpy", precision) if model.precision_config.quantisation else None
    config, min_tolerance = model.config, TOLERANCE if isinstance(source, Config) else TRAINED_TOLERANCE
    token_count = model.tokenizer.vocab_size if model.tokenizer else config.vocab_size
    ids = np.random.default_rng(0).integers(token_count, size=(2, min(config.n_positions, 33) + 1))

    computations = {"logits": _compute_logits, "decoding": _compute_decoding_logits}
    if model.precision_config.training_dtype is not None:
        computations["gradients"] = _compute_gradients
    if rounded_reference is None:
        computations["generation"] = _generate_ids
    for name, compute in computations.items():
        expected = compute(reference, ids)
        tolerance = 0 if name == "generation" else min_tolerance
        if rounded_reference is not None:
            rounding_error, _ = compute_max_error(compute(rounded_reference, ids), expected, compute_normwise_error)
            tolerance += 2 * rounding_error
        error, detail = compare_results(partial(compute, model, ids), expected, compute_normwise_error)
        yield CheckResult(f"model {name}", f"{model.n_parameters:,} parameters", error, tolerance, detail)


def _compute_logits(model: Model, ids: Array) -> dict[str, Array]:
    return {"logits": _subtract_row_mean(model.logits(ids[:, :-1])), "scores": model.score(ids)}


def _compute_decoding_logits(model: Model, ids: Array) -> dict[str, Array]:
    """Prefill the first half of each row of `ids`, and decode the remaining tokens one per step with the KV cache."""
    length, rows = ids.shape[1] - 1, ids.tolist()
    scheduler, outputs = model.create_scheduler(len(rows), length), []
    start = 0
    for end in range((length + 1) // 2, length + 1):
        chunks = [Chunk(slot, start, row[start:end], 1) for slot, row in enumerate(rows)]
        outputs.append(_subtract_row_mean(model.ops.to_numpy(scheduler.runner.run_forward(scheduler.params, chunks))))
        start = end
    return {"logits": np.array(outputs)}


def _compute_gradients(model: Model, ids: Array) -> dict[str, Array]:
    loss, grads = model.gradients(ids)
    return {"loss": np.array(loss), **grads}


def _generate_ids(model: Model, ids: Array) -> dict[str, Array]:
    """Generate from ragged prompts taken from `ids`. The context window of a small model slides during generation."""
    prompts, outputs = [ids[0, :-1], ids[1, :1], ids[1, : ids.shape[1] // 2]], {}
    options: dict[str, Any] = {"top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2}
    for name, settings in {"greedy ids": {"temperature": 0}, "sampled ids": options}.items():
        batch = model.generate_batch(prompts, 20, seed=[0, 1, 2], ignore_eos=True, **settings)
        outputs[name] = np.array([completion.ids for completion in batch])
    return outputs


def _subtract_row_mean(scores: Array) -> Array:
    """Centre each row of `scores`. Softmax is invariant to the mean, and GPT-2's is large enough to mask errors."""
    return scores - scores.mean(axis=-1, keepdims=True, dtype=np.float64)

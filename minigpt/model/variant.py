"""Validate that a modified architecture is consistent across all code paths, or raise with the cause.

Decoding must agree with training, a backend's kernels with the NumPy code, and each backward with its forward.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from minigpt.cache import get_cache_directory
from minigpt.errors import MiniGPTError
from minigpt.import_time import IMPORT_TIME
from minigpt.model.buffer import generalise_name
from minigpt.model.config import Config, get_added_fields
from minigpt.model.fingerprint import Fingerprint, detect_variant, hash_json
from minigpt.model.reference_model import (
    NUMPY,
    ReferenceModel,
    create_compatible_models,
    create_fixed_models,
    generate_noise,
)
from minigpt.ops.adam import AdamStep
from minigpt.ops.arrays import Array
from minigpt.ops.backend import Backend, is_builtin_backend

STEP_SIZE = 1e-7  # of the finite differences

# What this process has verified, by the repr of the config, since an added field may be unhashable.
_variants: dict[str, Fingerprint | None] = {}
_configs_with_correct_backward: set[str] = set()


def get_variant(config: Config) -> Fingerprint | None:
    """Return the architecture fingerprint of `config`, or None for stock GPT-2. Raise if decode and training differ."""
    marker = None if get_added_fields(config) else _get_unmodified_marker_path()
    if marker is not None and marker.exists():
        return None
    if repr(config) not in _variants:
        variant = detect_variant(config)
        for model in _create_models(config, variant):
            if not _compute_relative_error(model.decode_logits(), model.compute_logits()) < 1e-9:
                raise MiniGPTError(
                    "the changed model gives other logits when it decodes than when it trains: make the same change "
                    "in `attention` and `cached_attention`, and take a token's position from `batch.positions`"
                )
        _variants[repr(config)] = variant
    if marker is not None and _variants[repr(config)] is None:
        with suppress(OSError):
            marker.touch()
    return _variants[repr(config)]


def get_architecture_key(config: Config) -> str:
    """Return a cache key that identifies the architecture that the model code implements for `config`."""
    variant = detect_variant(config)  # not `get_variant`: its marker cannot show a function that is patched in memory
    return "gpt2" if variant is None else hash_json(variant | {"logits": np.round(variant["logits"], 7).tolist()})


def check_model_code(ops: Backend, config: Config) -> Fingerprint | None:
    """Raise if the logits on `ops` differ from the NumPy reference's. Return `get_variant(config)`."""
    variant = get_variant(config)
    if variant is not None and type(ops) is not Backend:
        for model in create_compatible_models(config):
            expected = model.compute_logits()
            _check_backend(ops, partial(model.compute_logits, ops, np.float32), expected)
            _check_backend(ops, partial(model.decode_logits, ops, np.float32), expected)
    return variant


def check_training_code(ops: Backend, config: Config) -> None:
    """Raise if a backward is incorrect, or if the gradient or update on `ops` differs from the NumPy reference's."""
    variant = get_variant(config)
    models = _create_models(config, variant)
    key = "gpt2" if variant is None else repr(config)
    if key not in _configs_with_correct_backward:
        for model in models:
            _check_backward(model)
        _configs_with_correct_backward.add(key)
    # The kernels are checked even for stock GPT-2, because an edit to dropout or to Adam does not change the logits.
    if type(ops) is not Backend and (variant is not None or is_builtin_backend(ops)):
        expected = _concatenate_arrays(models[0].compute_gradients())
        _check_backend(ops, lambda: _concatenate_arrays(models[0].compute_gradients(ops, np.float32)), expected)
        _check_backend(ops, partial(_run_adam_step, ops), _run_adam_step(NUMPY))


def gradient_errors(config: Config | None = None) -> dict[str, float]:
    """Return the relative error of backpropagation against finite differences, by parameter. Expect less than 1e-6."""
    return _compute_gradient_errors(create_compatible_models(config or Config())[0], seed=0)


def _create_models(config: Config, variant: Fingerprint | None) -> list[ReferenceModel]:
    return create_fixed_models(config)[:1] if variant is None else create_compatible_models(config)


def _get_unmodified_marker_path() -> Path | None:
    """Return the path of the marker file that records this source hash as stock GPT-2, to skip the reference models.

    Return None if a source file has changed since IMPORT_TIME, or if the cache cannot be written.
    """
    package = Path(__file__).parents[1]
    sources = sorted([*package.glob("model/*.py"), *package.glob("ops/*.py")])
    with suppress(OSError):
        # A rename preserves st_mtime, but updates st_ctime. Both come from a coarse clock, hence the margin.
        if all(max(stat.st_mtime, stat.st_ctime) < IMPORT_TIME - 1 for stat in map(Path.stat, sources)):
            digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
            return get_cache_directory("architectures") / f"gpt2-{digest[:32]}"
    return None


def _check_backward(model: ReferenceModel) -> None:
    wrong_names = [name for name, error in _compute_gradient_errors(model, seed=0).items() if not error < 1e-5]
    if wrong_names:  # the step may have crossed a kink, such as ReLU's, which another direction will not
        second_errors = _compute_gradient_errors(model, seed=1)
        wrong_names = [name for name in wrong_names if not second_errors[name] < 1e-5]
    if wrong_names:
        raise MiniGPTError(
            f"the model's backward does not match its forward: the gradient is wrong for {', '.join(wrong_names)}"
        )


def _compute_gradient_errors(model: ReferenceModel, seed: int) -> dict[str, float]:
    """Compare directional derivatives, along one random direction per parameter of `model` across all layers."""
    grads, errors = model.compute_gradients(), {}
    directions: dict[str, dict[str, Array]] = {}
    for index, (name, grad) in enumerate(grads.items()):
        directions.setdefault(generalise_name(name), {})[name] = generate_noise(seed - 2 * index, grad.shape)
    for pattern, direction in directions.items():
        loss_plus, loss_minus = (
            model.compute_loss(model.named | {name: model.named[name] + step * direction[name] for name in direction})
            for step in (STEP_SIZE, -STEP_SIZE)
        )
        numerical = (loss_plus - loss_minus) / (2 * STEP_SIZE)
        analytical = sum(float((grads[name] * direction[name]).sum()) for name in direction)
        errors[pattern] = abs(analytical - numerical) / max(abs(numerical), model.token_count / 10)
    return errors


def _run_adam_step(ops: Backend) -> Array:
    params, grads, mean, mean_square = (generate_noise(label, (64,)).astype(np.float32) for label in range(4))
    params, grads, mean, mean_square = map(ops.from_numpy, (params, grads, mean, mean_square + 1))
    ops.adamw(params, grads, mean, mean_square, AdamStep(3, 0.5, 0.9, 0.95, 1e-3, 0.1, 0.5))
    return ops.to_numpy(params)


def _check_backend(ops: Backend, compute: Callable[[], Array], expected: Array) -> None:
    try:
        if _compute_relative_error(compute(), expected) < 1e-5:
            return
        problem = "does not compute what the NumPy code does"
    except MiniGPTError:
        raise
    except Exception as error:  # a kernel can fail in any way on arguments that it was not written for
        problem = f"fails on the changed model ({type(error).__name__})"
    raise MiniGPTError(
        f"the {ops.name} backend {problem}: its kernels do not follow edits to minigpt/ops. "
        'Use --backend numpy (backend="numpy"), or make the change in minigpt/model/gpt2.py'
    )


def _concatenate_arrays(named: dict[str, Array]) -> Array:
    return np.concatenate([array.ravel() for array in named.values()])


def _compute_relative_error(actual: Array, expected: Array) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))

"""Load a saved model, or create one with random weights."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import minigpt_weights
from minigpt.api import Model
from minigpt.backend import Backend, get_backend, log
from minigpt.defaults import DEFAULT_MODEL
from minigpt.errors import MiniGPTError, reraise_as_minigpt_error
from minigpt.model.buffer import ParamBuffer
from minigpt.model.config import Config, set_added_fields
from minigpt.model.params import INIT_STD
from minigpt.model.variant import check_model_code
from minigpt.precision import DRAFT_PRECISION, get_precision_config
from minigpt.storage import read_gpt2_into_variant, read_stored_config, validate_layer_count, validate_variant
from minigpt.tokenizer import Tokenizer, load_tokenizer
from minigpt.validation import validate_float, validate_integer
from minigpt_weights.atomic import read_files
from minigpt_weights.files import MODEL_PATTERNS


def load(
    source: str | Path = DEFAULT_MODEL,
    backend: str | Backend = "auto",
    precision: str = "float32",
    speculative: bool = False,
    threads: int | None = None,
    *,
    quantise: bool = True,
    config_fields: Mapping[str, Any] | None = None,
) -> Model:
    """Load a GPT-2 from `source`: a short name, a Hugging Face Hub id or a directory. Downloads are cached.

    `quantise=False` skips calibration, for a model that will be trained. `config_fields` sets user-defined Config
    fields.
    """
    ops = _select_backend(backend, precision, speculative, threads)

    def read_model(directory: Path) -> Model:
        config, saved_variant = read_stored_config(directory)
        validate_variant(source, config, saved_variant)
        config = set_added_fields(config, config_fields or {})
        variant = check_model_code(ops, config)
        tokenizer = load_tokenizer(directory, ops)
        generation_config = minigpt_weights.read_generation_config(directory)
        weights = _allocate_weights(ops, config, precision)
        if saved_variant is None and variant is not None:
            log.warning("the model's code was changed, so it is not the GPT-2 that %s was trained as", source)
            read_gpt2_into_variant(directory, config, weights)
        else:
            with weights.editing() as named:
                minigpt_weights.read_tensors(directory, named)
        return Model(ops, config, weights, tokenizer, precision, speculative, generation_config)

    model = _read_source(source, read_model, weights=True)
    _log_source(source)
    if quantise:
        model.quantise_weights()
    return model


def create(
    config: Config,
    backend: str | Backend = "auto",
    precision: str = "float32",
    seed: int | None = 0,
    tokenizer: Tokenizer | None = None,
    speculative: bool = False,
    threads: int | None = None,
    init_std: float = INIT_STD,
) -> Model:
    """Create an untrained model from `config`. `seed` determines the weights, regardless of backend and precision."""
    if not isinstance(config, Config):
        raise MiniGPTError(f"config must be a minigpt.Config(...), not {config!r:.60}")
    if not isinstance(tokenizer, Tokenizer | None):
        raise MiniGPTError(
            f'tokenizer must be a minigpt Tokenizer, such as load("gpt2").tokenizer, not {tokenizer!r:.60}'
        )
    ops = _select_backend(backend, precision, speculative, threads)
    check_model_code(ops, config)
    gain = validate_float("init_std", init_std, lambda std: std > 0, "above 0") / INIT_STD
    weights = _allocate_weights(ops, config, precision)
    weights.initialise_params(None if seed is None else validate_integer("seed", seed, minimum=0), gain)
    return Model(ops, config, weights, tokenizer, precision, speculative)


def read_config(source: str | Path) -> Config:
    """Return the config of the model `source`, without fetching or reading its weights."""
    return _read_source(source, read_stored_config, weights=False)[0]


def read_tokenizer(source: str | Path, ops: Backend) -> Tokenizer:
    """Return the tokenizer of the model `source`, without fetching or reading its weights."""
    tokenizer = _read_source(source, lambda directory: load_tokenizer(directory, ops), weights=False)
    if tokenizer is None:
        raise MiniGPTError(f"{source} has no tokenizer files")
    _log_source(source)
    return tokenizer


def _read_source[T](source: str | Path, read: Callable[[Path], T], weights: bool) -> T:
    """Call `read` on a consistent snapshot of the directory of `source`, even during a concurrent save."""
    if not isinstance(source, str | os.PathLike):
        raise MiniGPTError(f"source must be a string or a path, not {source!r:.60}")
    with reraise_as_minigpt_error(minigpt_weights.WeightsError, OSError):
        return read_files(minigpt_weights.locate(source, weights), MODEL_PATTERNS, read)


def _log_source(source: str | Path) -> None:
    resolved = minigpt_weights.resolve_source(source)
    log.info("model: %s", resolved.absolute() if isinstance(resolved, Path) else f"{resolved} (Hugging Face Hub)")


def _select_backend(choice: str | Backend, precision: str, speculative: bool, threads: int | None) -> Backend:
    if speculative and precision in (DRAFT_PRECISION, "float64"):
        raise MiniGPTError(
            f"{precision} has no lower-precision copy for draft tokens: speculate in float32, bfloat16 or int8"
        )
    ops = get_backend(choice, precision)
    if speculative and DRAFT_PRECISION not in ops.precisions:
        if choice != "auto":
            raise MiniGPTError(f"speculation drafts in {DRAFT_PRECISION}, which the {ops.name} backend does not run")
        ops = get_backend(choice, DRAFT_PRECISION)
    if threads is not None:
        ops.set_threads(validate_integer("threads", threads, minimum=1))
    return ops


def _allocate_weights(ops: Backend, config: Config, precision: str) -> ParamBuffer:
    validate_layer_count(config)
    try:
        return ParamBuffer(ops, config, get_precision_config(precision).weight_dtype)
    except (MemoryError, ValueError, OverflowError) as error:  # the last two, for sizes beyond the address space
        raise MiniGPTError(f"there is not enough memory for a model of {config}") from error

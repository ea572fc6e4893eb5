"""Read and write the config, weights and tokenizer of a model directory, for `load` and `save`."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import minigpt_weights
from minigpt.errors import MiniGPTError, reraise_as_minigpt_error
from minigpt.model.buffer import ParamBuffer, generalise_name, list_parameters
from minigpt.model.config import Config
from minigpt.model.fingerprint import Fingerprint, list_gpt2_shapes, matches_fingerprint
from minigpt.ops.backend import Backend
from minigpt.tokenizer import Tokenizer, load_tokenizer
from minigpt.validation import validate_directory_path
from minigpt_weights import GenerationConfig

log = logging.getLogger("minigpt")

MAX_LAYERS = 10_000  # merely listing the parameters of far more would take minutes
# Extensions of single-file model formats and archives. Other dotted names, such as lr-0.01 or gpt2.v2, are directories.
FILE_SUFFIXES = {
    *(".bin", ".ckpt", ".engine", ".ggml", ".gguf", ".h5", ".hdf5", ".joblib", ".json", ".keras", ".llamafile"),
    *(".mlmodel", ".msgpack", ".npy", ".npz", ".onnx", ".pb", ".pickle", ".pkl", ".pt", ".pt2", ".pte", ".pth"),
    *(".safetensors", ".tflite", ".7z", ".bz2", ".gz", ".tar", ".tgz", ".xz", ".zip", ".zst"),
}


def read_stored_config(directory: Path) -> tuple[Config, Fingerprint | None]:
    """Return the config stored in `directory`, and its architecture fingerprint (None for stock GPT-2)."""
    fields = minigpt_weights.read_config(directory)
    variant = fields.pop("variant")
    added = variant.get("config", {}) if isinstance(variant, dict) else {}  # fields that a reader added to Config
    try:
        return Config(**fields, **added), variant
    except TypeError:
        raise MiniGPTError(f"{directory} was saved by a changed architecture, whose Config has {added}") from None


def validate_variant(source: str | Path, config: Config, saved_variant: Fingerprint | None) -> None:
    if saved_variant is not None and not matches_fingerprint(config, saved_variant):
        raise MiniGPTError(
            f"{source} was saved by a changed architecture, and needs the same edits to the model's code"
        )


def read_gpt2_into_variant(directory: Path, config: Config, weights: ParamBuffer) -> None:
    """Load the stock GPT-2 tensors in `directory` into a variant's `weights`, initialise new ones, and log both."""
    stored_shapes = list_gpt2_shapes(config)
    for name in weights.named:
        if name in stored_shapes and stored_shapes[name] != weights.named[name].shape:
            raise MiniGPTError(
                f"{directory} stores {name} with shape {stored_shapes[name]}, but the changed model gives it "
                f"{weights.named[name].shape}: rename the parameter to initialise it anew"
            )
    new_names = [name for name in weights.named if name not in stored_shapes]
    unused = {name: np.empty(shape, np.float32) for name, shape in stored_shapes.items() if name not in weights.named}
    weights.initialise_params(seed=0, names=new_names)
    with weights.editing() as named:
        minigpt_weights.read_tensors(directory, {name: (named | unused)[name] for name in stored_shapes})
    for description, names in ("newly initialised", new_names), ("unused", unused):
        if names:
            log.warning("%s parameters: %s", description, ", ".join(dict.fromkeys(map(generalise_name, names))))


def validate_layer_count(config: Config) -> None:
    if config.n_layer > MAX_LAYERS:
        raise MiniGPTError(f"n_layer is {config.n_layer:,}, and the limit is {MAX_LAYERS:,}")


def validate_output_directory(name: str, value: Any) -> Path:
    """Return `value` as a path. Raise an error that names the parameter `name` if the path is a file."""
    path = validate_directory_path(name, value)
    with reraise_as_minigpt_error(OSError):
        if path.is_file():
            raise MiniGPTError(f"{path} is a file: {name} takes a directory")
        if path.suffix.lower() in FILE_SUFFIXES and not path.is_dir():
            raise MiniGPTError(
                f"{name} is {path}, but minigpt cannot write a {path.suffix} file: it writes a Hugging Face model "
                f"directory, so give a directory name such as {path.with_suffix('')}"
            )
    return path


def save_model(
    directory: Path,
    ops: Backend,
    config: Config,
    variant: Fingerprint | None,
    weights: ParamBuffer,
    tokenizer: Tokenizer | None,
    generation_config: GenerationConfig,
) -> None:
    with reraise_as_minigpt_error(minigpt_weights.WeightsError):
        minigpt_weights.write_model(
            directory,
            asdict(config) | {"variant": variant},
            {name: ops.to_numpy(array) for name, array in weights.named.items()},
            tokenizer.eot_id if tokenizer else None,
            tokenizer.save if tokenizer else None,
            generation_config=generation_config,
            validate_existing=_validate_loadable_model,
        )


def _validate_loadable_model(directory: Path) -> None:
    """Raise the error that `load(directory)` would raise, without allocating the weights."""
    ops = Backend()
    config, saved_variant = read_stored_config(directory)
    validate_layer_count(config)
    validate_variant(directory, config, saved_variant)
    shapes = {name: spec.shape for name, spec in list_parameters(config).items()}
    minigpt_weights.validate_tensors(directory, list_gpt2_shapes(config) if saved_variant is None else shapes)
    minigpt_weights.read_generation_config(directory)
    load_tokenizer(directory, ops)

"""Write a model directory in the transformers format."""

import glob
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from minigpt_weights.atomic import read_files, replace_files
from minigpt_weights.config import build_config_fields, read_config
from minigpt_weights.files import (
    CONFIG,
    GENERATION_CONFIG,
    MODEL_FILES,
    MODEL_PATTERNS,
    SHARD_INDEX,
    WEIGHTS,
    WeightsError,
    format_error_message,
    read_shard_names,
)
from minigpt_weights.generation import GenerationConfig
from minigpt_weights.read import validate_tensors


def write_model(
    folder: str | Path,
    config: dict[str, Any],
    tensors: dict[str, NDArray[Any]],
    eot_id: int | None,
    write_tokenizer: Callable[[Path], None] | None = None,
    *,
    generation_config: GenerationConfig | None = None,
    validate_existing: Callable[[Path], None] | None = None,
) -> None:
    """Atomically write or replace the model in `folder`. `config` has the keys of `read_config`, and `dropout`.

    Existing files with a model's file names are replaced only if they are a model that this package reads, and
    `validate_existing(directory)` raises no ValueError.
    """
    directory, generation_config = Path(folder), generation_config or GenerationConfig()
    # safetensors writes an array's buffer and ignores its strides, which would corrupt a transposed view.
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    try:
        obsolete = _list_obsolete_patterns(directory, validate_existing)
        with replace_files(directory, obsolete) as staging:
            _write_json(staging / CONFIG, build_config_fields(config, eot_id) | generation_config.token_ids)
            if generation_config.fields is not None:
                _write_json(staging / GENERATION_CONFIG, generation_config.fields)
            save_file(contiguous, staging / WEIGHTS, metadata={"format": "pt"})
            shutil.copymode(staging / CONFIG, staging / WEIGHTS)  # safetensors creates the file with mode 0600
            if write_tokenizer:
                write_tokenizer(staging)
    except (OSError, SafetensorError) as error:
        raise WeightsError(f"cannot write the model to {directory}: {format_error_message(error)}") from error


def _list_obsolete_patterns(directory: Path, validate_existing: Callable[[Path], None] | None) -> list[str]:
    """List the glob patterns of the files that a save replaces. Raise if those in `directory` are not a valid model."""

    def list_shards(source: Path) -> list[str]:
        existing = [name for name in MODEL_FILES if (source / name).exists(follow_symlinks=False)]
        if not existing:
            return []
        try:
            read_config(source)
            validate_tensors(source)
            if validate_existing:
                validate_existing(source)
            return read_shard_names(source / SHARD_INDEX) if SHARD_INDEX in existing else []
        except ValueError as error:
            raise WeightsError(
                f"{directory} contains {', '.join(existing)}, which saving would replace, but no model that minigpt "
                f"can load ({error}): choose another directory, or move those files away"
            ) from error

    return [*MODEL_FILES, *map(glob.escape, read_files(directory, MODEL_PATTERNS, list_shards))]


def _write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

"""Serialises a checkpoint's training state: AdamW's moments as tensors, and all other fields as JSON metadata."""

import hashlib
import json
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.numpy import save_file

from minigpt.errors import MiniGPTError
from minigpt.ops.arrays import Array
from minigpt.training.errors import wrap_errors
from minigpt.training.trainer import Trainer
from minigpt_weights.files import WEIGHTS

STATE_PATTERN = "state-*.safetensors"
FORMAT = "2"  # adds early stopping's counter and, optionally, the latest weights to format 1
READABLE_FORMATS = ("1", FORMAT)


def write_state(directory: Path, step: int, trainer: Trainer, state: dict[str, Any], include_weights: bool) -> None:
    """Write the state file of `step`, with the digest of the weights that are already in `directory`."""
    path = directory / STATE_PATTERN.replace("*", str(step))
    tensors = {name: trainer.ops.to_numpy(array) for name, array in _get_arrays(trainer, include_weights).items()}
    state = state | {"weights": _compute_digest(directory / WEIGHTS), "updates": trainer.update_count}
    save_file(tensors, path, {"format": FORMAT, "state": json.dumps(state, default=float)})
    path.chmod((directory / WEIGHTS).stat().st_mode)  # safetensors creates files with mode 0600


def find_state(directory: Path) -> tuple[Path, dict[str, Any]]:
    """Return the path and the metadata of the latest state file that matches the weights in `directory`."""
    with wrap_errors(f"cannot read {directory / WEIGHTS}"):
        digest = _compute_digest(directory / WEIGHTS)
    for path in sorted(directory.glob(STATE_PATTERN), key=lambda path: (len(path.name), path.name), reverse=True):
        with wrap_errors(f"cannot read {path}"), safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        if metadata.get("format") not in READABLE_FORMATS:
            raise MiniGPTError(
                f"{path} has checkpoint format {metadata.get('format')}, but this minigpt reads formats "
                f"{' and '.join(READABLE_FORMATS)}: start a new run from its weights with --model {directory}"
            )
        state = json.loads(metadata["state"])
        if state["weights"] == digest:
            return path, state
    raise MiniGPTError(
        f"{directory / WEIGHTS} has changed since it was saved: start a new run from it with --model {directory}"
    )


def restore_trainer(path: Path, state: dict[str, Any], trainer: Trainer) -> None:
    """Load the tensors of the state file at `path` into `trainer`."""
    with wrap_errors(f"cannot read {path}"), safe_open(path, "numpy") as file:
        names = file.keys()
        has_weights = all(f"{group_name}.values" in names for group_name in trainer.parameter_groups)
        for name, array in _get_arrays(trainer, include_weights=has_weights).items():
            stored = file.get_tensor(name)
            if stored.shape != array.shape:
                raise MiniGPTError(f"{path}: {name} has shape {stored.shape}, but the model needs {array.shape}")
            array[...] = trainer.ops.from_numpy(stored)
    trainer.model.weights.version += 1
    trainer.update_count = state["updates"]


def _get_arrays(trainer: Trainer, include_weights: bool) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for name, group in trainer.parameter_groups.items():
        arrays |= {f"{name}.mean": group.mean, f"{name}.mean_square": group.mean_square}
        if include_weights or not group.is_in_model:
            arrays[f"{name}.values"] = group.values
    return arrays


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

"""The file names of a model directory, and helpers to list and read them."""

import json
from pathlib import Path
from typing import Any

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "merges.txt")
METADATA_FILES = (
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    GENERATION_CONFIG,
)
MODEL_FILES = (CONFIG, WEIGHTS, SHARD_INDEX, *VOCABULARY_FILES, *METADATA_FILES)
MODEL_PATTERNS = (*MODEL_FILES, "model-*.safetensors")  # for `atomic.read_files`


class WeightsError(ValueError):
    """A model cannot be fetched, read or written. The message is one line that names the invalid file or field."""


def format_error_message(error: Exception) -> str:
    """Return the first line of the message of `error`, without an OSError's number and path."""
    message = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return message.splitlines()[0]


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise WeightsError(f"cannot read {path}: {format_error_message(error)}") from error
    except (ValueError, RecursionError) as error:
        raise WeightsError(f"{path} is not valid JSON: {format_error_message(error)}") from error
    if not isinstance(fields, dict):
        raise WeightsError(f"{path} must contain a JSON object")
    return fields


def read_shard_names(index_path: Path) -> list[str]:
    """Return the sorted names of the shard files listed in the index at `index_path`."""
    weight_map = read_json(index_path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise WeightsError(f"{index_path} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise WeightsError(f"{index_path} lists {name!r}, which is not a .safetensors file in the same directory")
    return sorted(set(weight_map.values()))


def list_weight_files(directory: Path) -> list[Path]:
    """Return the single weights file in `directory` if it exists, as transformers does, or else every shard."""
    if (directory / WEIGHTS).is_file():
        return [directory / WEIGHTS]
    if (directory / SHARD_INDEX).is_file():
        return [directory / name for name in read_shard_names(directory / SHARD_INDEX)]
    if pickle := next(directory.glob("pytorch_model*.bin"), None):
        raise WeightsError(
            f"{pickle} is a pickle, which can run code when read: if you trust it, load it with transformers "
            f"and call save_pretrained(), which writes {WEIGHTS}"
        )
    raise WeightsError(f"{directory} has no {WEIGHTS} and no {SHARD_INDEX}")

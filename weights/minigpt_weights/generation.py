"""A model's special token ids and generation_config.json, which a load and save preserve unchanged."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minigpt_weights.files import CONFIG, GENERATION_CONFIG, WeightsError, read_json

TOKEN_ID_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class GenerationConfig:
    token_ids: dict[str, Any] = field(default_factory=dict)  # those of TOKEN_ID_FIELDS that config.json sets
    fields: dict[str, Any] | None = None  # all of generation_config.json, or None without that file

    @property
    def eos_token_ids(self) -> frozenset[int]:
        """The union of the `eos_token_id` values in config.json and generation_config.json."""
        return frozenset(_list_eos_token_ids(self.token_ids) + _list_eos_token_ids(self.fields or {}))


def read_generation_config(directory: str | Path) -> GenerationConfig:
    config, path = _read_validated_json(Path(directory, CONFIG)), Path(directory, GENERATION_CONFIG)
    token_ids = {name: config[name] for name in TOKEN_ID_FIELDS if config.get(name) is not None}
    return GenerationConfig(token_ids, _read_validated_json(path) if path.exists() else None)


def _read_validated_json(path: Path) -> dict[str, Any]:
    fields = read_json(path)
    if any(type(token_id) is not int for token_id in _list_eos_token_ids(fields)):
        value = json.dumps(fields["eos_token_id"])[:60]
        raise WeightsError(f"{path}: eos_token_id is {value}, but must be an integer, a list of integers or null")
    return fields


def _list_eos_token_ids(fields: dict[str, Any]) -> list[Any]:
    value = fields.get("eos_token_id")
    if value is None:
        return []
    return value if isinstance(value, list) else [value]

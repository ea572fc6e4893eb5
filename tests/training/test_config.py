"""Validation of training settings."""

import json
from dataclasses import asdict, fields
from pathlib import Path

import numpy as np
import pytest

import minigpt.alignment.dpo
import minigpt.alignment.ppo
import minigpt.alignment.reward
import minigpt.alignment.sft  # noqa: F401
from minigpt import MiniGPTError
from minigpt.training.config import TrainingConfig
from minigpt.training.pretraining_config import PretrainingConfig


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"steps": 0}, "steps must be greater than or equal to 1, not 0"),
        ({"steps": True}, "steps must be a valid integer, not True"),
        ({"steps": "3"}, "steps must be a valid integer, not '3'"),
        ({"context": 2.5}, "context must be a valid integer, not 2.5"),
        ({"clip": np.True_}, "clip must be a valid number, not True"),
        ({"clip": float("inf")}, "clip must be a finite number, not inf"),
        ({"holdout": 1}, "holdout must be less than 1, not 1"),
        ({"special": 1}, "special must be a valid boolean, not 1"),
        ({"betas": [0.9]}, "betas must be two numbers, not (0.9,)"),
        ({"freeze": ["wte.*", 3]}, "freeze[1] must be a valid string, not 3"),
        ({"freeze": 3}, "freeze must be a list, not 3"),
        ({"tokenizer": "words"}, "tokenizer must be 'char', 'bpe' or 'gpt2', not 'words'"),
    ],
)
def test_invalid_setting_is_rejected_with_its_name_and_value(options, expected):
    with pytest.raises(MiniGPTError) as error:
        PretrainingConfig(files="a.txt", **options)
    assert str(error.value) == expected


def test_numpy_scalars_and_paths_are_stored_as_json_types():
    config = PretrainingConfig(
        files=Path("a.txt"), model=Path("base"), steps=np.int64(3), clip=np.float32(0.5), dropout=0, tokenizer="BPE"
    )
    stored = json.loads(json.dumps(asdict(config)))
    assert stored["files"] == [str(Path("a.txt").absolute())]
    assert [stored[name] for name in ("model", "steps", "clip", "tokenizer")] == ["base", 3, 0.5, "bpe"]
    assert type(config.dropout) is float
    assert PretrainingConfig(**stored) == config


def list_config_classes(cls):
    return [cls, *(descendant for subclass in cls.__subclasses__() for descendant in list_config_classes(subclass))]


@pytest.mark.parametrize("cls", list_config_classes(TrainingConfig), ids=lambda cls: cls.__name__)
def test_every_numeric_setting_has_bounds(cls):
    """A subclass that overrides a default with a plain `int` or `float` would drop the base class's bounds."""
    unbounded_types = int, float, int | None, float | None
    assert [field.name for field in fields(cls) if field.type in unbounded_types] == []

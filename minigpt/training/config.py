"""The settings that all training tasks share, and the learning-rate schedule."""

import difflib
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator

from minigpt.errors import MiniGPTError
from minigpt.training.settings import NonNegativeFloat, NonNegativeInt, PositiveInt, StringSet, validate_fields
from minigpt.training.trainer import validate_betas

MIN_STEPS_PER_WARMUP_STEP = 5  # the default warm-up takes at most a fifth of the run

Betas = Annotated[tuple[float, float], BeforeValidator(validate_betas)]


@dataclass(frozen=True)
class TrainingConfig:
    """The base class of every task's settings, which checkpoints store as JSON.

    Each field is validated against its annotation, so a subclass that changes a default repeats the field's type.
    """

    model: str | None = None  # the initial model
    precision: str = "float32"
    steps: PositiveInt = 100
    learning_rate: NonNegativeFloat = 1e-4  # the peak
    final_rate: NonNegativeFloat | None = None  # the learning rate of the last step: learning_rate / 10 by default
    warmup: NonNegativeInt = 20
    betas: Betas = (0.9, 0.95)
    weight_decay: NonNegativeFloat = 0.1
    clip: NonNegativeFloat = 1.0  # the maximum gradient norm; 0 disables clipping
    freeze: StringSet = ()  # glob patterns for the names of parameters that are not trained
    seed: NonNegativeInt = 0
    eval_every: PositiveInt = 50  # steps between evaluations, each with a sample and a checkpoint
    stop_at: PositiveInt | None = None  # pause after this step, as Ctrl-C would
    early_stopping: bool = False  # stop when the validation loss rises, and keep the best model as the result

    FIXED: ClassVar[tuple[str, ...]] = ("model", "freeze")  # the fields that a resumed run cannot change
    # The values of fields that older checkpoints do not store.
    FORMAT_1_VALUES: ClassVar[dict[str, Any]] = {"early_stopping": False, "freeze": ()}

    def __post_init__(self) -> None:
        validate_fields(self)

    def limit_warmup(self) -> Self:
        """Return a copy with `warmup` capped at `steps` // MIN_STEPS_PER_WARMUP_STEP, or at 1 if that is 0."""
        return replace(self, warmup=min(self.warmup, max(self.steps // MIN_STEPS_PER_WARMUP_STEP, 1)))

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate at `step`, counted from 1: linear warm-up, then cosine decay."""
        if step <= self.warmup:
            return self.learning_rate * step / self.warmup
        final = self.learning_rate / 10 if self.final_rate is None else self.final_rate
        progress = (step - self.warmup) / (self.steps - self.warmup)
        return final + (self.learning_rate - final) * (1 + math.cos(math.pi * progress)) / 2

    @classmethod
    def resolve_config(cls, options: Mapping[str, Any], saved: Mapping[str, Any] | None = None) -> Self:
        """Build a `cls` in which the non-None `options` override a checkpoint's `saved` settings, or the defaults."""
        names = [field.name for field in fields(cls)]
        for name in options:
            if name not in names:
                hint = "".join(f": did you mean {match}?" for match in difflib.get_close_matches(name, names, n=1))
                raise MiniGPTError(f"there is no setting {name!r}{hint}")
        overrides = {name: value for name, value in options.items() if value is not None}
        if saved is None:
            return cls(**overrides)
        saved = cls.FORMAT_1_VALUES | dict(saved)
        if mismatched_names := sorted(set(saved) ^ set(names)):
            raise MiniGPTError(
                f"cannot resume: another command wrote this checkpoint (its settings differ from {cls.__name__} in "
                f"{', '.join(mismatched_names)}); use the command that started the run"
            )
        previous = cls(**saved)
        config = cls(**{**saved, "stop_at": None, **overrides})
        for name in cls.FIXED:
            check_setting_unchanged(name, getattr(previous, name), getattr(config, name))
        if "warmup" not in overrides and config.steps < previous.steps and config.steps <= config.warmup:
            return config.limit_warmup()
        return config


def check_setting_unchanged(name: str, saved_value: Any, value: Any) -> None:
    """Raise if `value` differs from `saved_value`: the setting `name` is immutable in a resumed run."""
    if value != saved_value:
        raise MiniGPTError(f"a resumed run keeps its {name} ({saved_value}), and cannot change it to {value}")


def read_options(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`, whose keys are the command's flag names."""
    try:
        table = tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise MiniGPTError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise MiniGPTError(f"{path} is not UTF-8 text") from None
    except tomllib.TOMLDecodeError as error:
        raise MiniGPTError(f"{path} is not valid TOML: {error}") from None
    options: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            raise MiniGPTError(f"{path} has a section [{key}], but settings go at the top level")
        name = "learning_rate" if key.lower() == "lr" else key.lower().replace("-", "_")
        if name in options:
            raise MiniGPTError(f"{path} sets {name} twice, the second time as {key}")
        options[name] = value
    return options

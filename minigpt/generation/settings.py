"""The settings of a generation request, and its result."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, TypedDict

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.ops.arrays import Array
from minigpt.tokenizer.base import replace_surrogates
from minigpt.validation import validate_float, validate_integer

FinishReason = Literal["length", "stop", "eos"]


@dataclass(frozen=True)
class GenerationSettings:
    max_tokens: int = 64
    temperature: float = 0.8  # 0 is greedy decoding
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0
    stop: str | Iterable[str] = ()  # the text ends just before any of these
    seed: int | None = None
    ignore_eos: bool = False  # continue past the end-of-text token
    truncate: bool = False  # keep the end of a prompt that is longer than the context
    allow_special: bool = False  # encode text in the prompt that spells a special token as that token

    def __new__(cls, *_: Any, **settings: Any) -> Self:
        """Reject an unknown keyword with MiniGPTError, before the generated `__init__` raises TypeError."""
        names = [field.name for field in fields(cls)]
        for name in settings:
            if name not in names:
                raise MiniGPTError(f"unknown setting {name!r}: use {', '.join(names)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        values = vars(self)  # store plain Python numbers: sums of NumPy's small integers would overflow
        values["max_tokens"] = validate_integer("max_tokens", self.max_tokens, minimum=0)
        values["temperature"] = validate_float("temperature", self.temperature, lambda t: t >= 0, "of at least 0")
        values["repetition_penalty"] = validate_float(
            "repetition_penalty", self.repetition_penalty, lambda r: 1e-6 <= r <= 1e6, "from 1e-6 to 1e6"
        )
        if self.top_k is not None:
            values["top_k"] = validate_integer("top_k", self.top_k, minimum=1)
        if self.top_p is not None:
            values["top_p"] = validate_float("top_p", self.top_p, lambda p: 0 < p <= 1, "above 0 and at most 1")
        if self.seed is not None:
            values["seed"] = validate_integer("seed", self.seed, minimum=0)
        if not isinstance(self.allow_special, bool | np.bool):
            raise MiniGPTError(f"allow_special must be True or False, not {self.allow_special!r}")
        is_sequence = isinstance(self.stop, Iterable) and not isinstance(self.stop, str)
        stops: tuple[Any, ...] = tuple(self.stop) if is_sequence else () if self.stop is None else (self.stop,)
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise MiniGPTError(f"each stop must be a non-empty string, not {self.stop!r}")
        values["stop"] = tuple(map(replace_surrogates, stops))


class GenerationOptions(TypedDict, total=False):
    """The fields of GenerationSettings other than `max_tokens` and `seed`, as keyword arguments."""

    temperature: float
    top_k: int | None
    top_p: float | None
    repetition_penalty: float
    stop: str | Iterable[str]
    ignore_eos: bool
    truncate: bool
    allow_special: bool


@dataclass(frozen=True)
class Completion:
    text: str  # without the prompt, the stop string or the end-of-text token
    ids: Array  # the new tokens, up to the one that completed a stop string, without the end-of-text token
    finish_reason: FinishReason
    eos_token_id: int | None = None  # the token that ended it, if `finish_reason` is "eos"

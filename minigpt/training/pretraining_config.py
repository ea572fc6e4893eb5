"""The settings of `minigpt train`. The defaults train a small character-level model in about a minute."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator

from minigpt.errors import MiniGPTError
from minigpt.model.config import Config
from minigpt.model.params import INIT_STD
from minigpt.training.config import MIN_STEPS_PER_WARMUP_STEP, Betas, TrainingConfig
from minigpt.training.corpus import CORPUS_VERSION
from minigpt.training.settings import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Strings

NEW_MODEL_ONLY = ("tokenizer", "vocab", "layers", "heads", "width", "init_std")
FINE_TUNING_DEFAULTS: dict[str, Any] = {
    "steps": 100,
    "learning_rate": 1e-4,
    "warmup": 20,
    "eval_every": 50,
    "batch": 2,
    "eval_tokens": 4096,
}
NEW_MODEL_CONTEXT, FINE_TUNING_CONTEXT = 64, 256
# On a small corpus these lower the default `steps` and `eval_every`.
MAX_EPOCHS, MIN_STEPS = 30, 100
EPOCHS_PER_EVALUATION, MIN_EVAL_EVERY = 2, 5

TokenizerName = Annotated[Literal["char", "bpe", "gpt2"], BeforeValidator(lambda name: str(name).lower())]


@dataclass(frozen=True)
class PretrainingConfig(TrainingConfig):
    steps: PositiveInt = 2000
    learning_rate: NonNegativeFloat = 4e-3  # at the default width; above it, inversely proportional to the width
    warmup: NonNegativeInt = 100
    betas: Betas = (0.9, 0.99)
    eval_every: PositiveInt = 400

    files: Strings = ()
    holdout: Fraction = 0.1  # the fraction at the end of each file that forms the validation set
    corpus_version: PositiveInt = CORPUS_VERSION
    eval_tokens: PositiveInt = 32768  # the maximum number of validation tokens in an evaluation
    special: bool = False  # whether <|endoftext|> in the text is encoded as the special token
    prompt: str = ""  # the prompt of the samples

    tokenizer: TokenizerName = "char"
    vocab: PositiveInt = 1024  # the vocabulary size of "bpe"
    layers: PositiveInt = 3
    heads: PositiveInt = 4
    width: PositiveInt = 96
    init_std: PositiveFloat | None = None  # see `effective_init_std`
    context: PositiveInt | None = None  # NEW_MODEL_CONTEXT; with `model`, min(FINE_TUNING_CONTEXT, n_positions)
    dropout: Fraction = 0.0
    batch: PositiveInt = 16
    accumulate: PositiveInt = 1  # batches per step

    FIXED = (*TrainingConfig.FIXED, *NEW_MODEL_ONLY, "context", "holdout", "special", "corpus_version")
    FORMAT_1_VALUES: ClassVar[dict[str, Any]] = TrainingConfig.FORMAT_1_VALUES | {"corpus_version": 1}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.early_stopping and not self.holdout:
            raise MiniGPTError("--early-stopping needs a validation set, but --holdout is 0")
        if not self.files:
            raise MiniGPTError("files is empty: name one or more text files or directories to train on")
        vars(self)["files"] = tuple(str(Path(file).expanduser().absolute()) for file in self.files)

    @property
    def effective_init_std(self) -> float:
        """`init_std` if set, or else GPT-2's value scaled by 1/√C, to preserve the variance of a sum of C products."""
        return INIT_STD * math.sqrt(Config.n_embd / self.width) if self.init_std is None else self.init_std

    def scale_default_schedule(self, options: Mapping[str, Any], steps_per_epoch: float) -> Self:
        """Scale the default schedule to `steps_per_epoch`. Settings that are not None in `options` are unchanged."""
        overrides = {name for name, value in options.items() if value is not None}
        config = self
        if "steps" not in overrides:
            min_steps = max(MIN_STEPS, MIN_STEPS_PER_WARMUP_STEP * self.warmup if "warmup" in overrides else 0)
            config = replace(config, steps=min(self.steps, max(math.ceil(MAX_EPOCHS * steps_per_epoch), min_steps)))
            if "early_stopping" not in overrides:
                config = replace(config, early_stopping=self.holdout > 0)
        if config.early_stopping and "eval_every" not in overrides:
            interval = max(math.ceil(EPOCHS_PER_EVALUATION * steps_per_epoch), MIN_EVAL_EVERY)
            config = replace(config, eval_every=min(self.eval_every, interval))
        return config if "warmup" in overrides else config.limit_warmup()

    @classmethod
    def resolve_config(cls, options: Mapping[str, Any], saved: Mapping[str, Any] | None = None) -> Self:
        config = super().resolve_config(options, saved)
        overrides: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        if saved is not None:
            return (
                replace(config, early_stopping=overrides.get("early_stopping", False))
                if "steps" in overrides
                else config
            )
        if config.model is not None:
            for name in overrides.keys() & NEW_MODEL_ONLY:
                flag = name.replace("_", "-")
                raise MiniGPTError(f"--{flag} describes a new model, but --model {config.model} has its own")
            return cls(**FINE_TUNING_DEFAULTS | overrides)
        if "vocab" in overrides and config.tokenizer != "bpe":
            raise MiniGPTError(f"--vocab ({config.vocab}) is the size of a trained tokenizer: add --tokenizer bpe")
        learning_rate = cls.learning_rate * min(cls.width / config.width, 1)
        return replace(
            config,
            learning_rate=overrides.get("learning_rate", learning_rate),
            context=config.context or NEW_MODEL_CONTEXT,
        )

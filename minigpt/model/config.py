"""The hyperparameters of a GPT. The names and defaults are those of GPT-2's config.json."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from minigpt.errors import MiniGPTError
from minigpt.validation import validate_float, validate_integer

REQUIRED_SIZES = ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head")
GPT2_FIELDS = (*REQUIRED_SIZES, "n_inner", "layer_norm_epsilon", "dropout")


@dataclass(frozen=True)
class Config:
    vocab_size: int = 50257  # V
    n_positions: int = 1024  # the context length: the maximum number of tokens in a sequence
    n_embd: int = 768  # C, the width
    n_layer: int = 12
    n_head: int = 12  # H
    n_inner: int | None = None  # the MLP's width, 4C by default
    layer_norm_epsilon: float = 1e-5
    dropout: float = 0.0  # in training only

    def __post_init__(self) -> None:
        fields = vars(self)  # store plain Python numbers: a NumPy float64 would promote float32 arrays
        for name in REQUIRED_SIZES if self.n_inner is None else (*REQUIRED_SIZES, "n_inner"):
            fields[name] = validate_integer(name, fields[name], minimum=1)
        fields["layer_norm_epsilon"] = validate_float(
            "layer_norm_epsilon", self.layer_norm_epsilon, lambda epsilon: epsilon > 0, "above 0"
        )
        fields["dropout"] = validate_float("dropout", self.dropout, lambda rate: 0 <= rate < 1, "from 0 to below 1")
        if self.n_embd % self.n_head:
            raise MiniGPTError(f"the width (n_embd={self.n_embd}) must be a multiple of n_head={self.n_head}")

    @property
    def head_size(self) -> int:
        return self.n_embd // self.n_head

    @property
    def mlp_width(self) -> int:
        return self.n_inner or 4 * self.n_embd


def get_added_fields(config: Config) -> dict[str, Any]:
    """Return the values of the user-defined fields of `config`, by name."""
    return {name: value for name, value in asdict(config).items() if name not in GPT2_FIELDS}


def set_added_fields(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a copy of `config` with its user-defined fields updated from `values`."""
    added_names = list(get_added_fields(config))
    for name in values:
        if name not in added_names:
            raise MiniGPTError(f"{name!r} is not a field that was added to Config: those are {added_names}")
    return replace(config, **values)

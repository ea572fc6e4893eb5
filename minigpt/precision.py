"""The configuration of each `precision` value. No other module interprets those strings."""

from typing import NamedTuple

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.ops.precision import BFLOAT16

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class LayerQuantisationConfig(NamedTuple):
    bits: int
    smoothing: float = 0.5  # see `quantise_matrix`


class QuantisationConfig(NamedTuple):
    blocks: LayerQuantisationConfig
    lm_head: LayerQuantisationConfig
    rescored_count: int  # how many of the largest logits are recomputed in float32
    calibration_token_count: int  # for a model at least as wide as GPT-2


class PrecisionConfig(NamedTuple):
    weight_dtype: np.dtype  # of the parameters that are trained and saved, and of their gradients
    activation_dtype: np.dtype
    kv_dtype: np.dtype
    training_dtype: np.dtype | None  # of the operands of matrix products in training; None if it cannot train
    quantisation: QuantisationConfig | None  # of the linear layers' weights in inference


_INT4_HEAD = LayerQuantisationConfig(4, smoothing=0.3)
_BFLOAT16 = QuantisationConfig(LayerQuantisationConfig(16), LayerQuantisationConfig(8), 32, 1024)
_INT8 = QuantisationConfig(LayerQuantisationConfig(8), _INT4_HEAD, 32, 4096)
_INT4 = QuantisationConfig(LayerQuantisationConfig(4, smoothing=0.1), _INT4_HEAD, 32, 4096)

PRECISIONS = {
    "float64": PrecisionConfig(FLOAT64, FLOAT64, FLOAT64, FLOAT64, None),
    "float32": PrecisionConfig(FLOAT32, FLOAT32, FLOAT32, FLOAT32, None),
    "bfloat16": PrecisionConfig(FLOAT32, FLOAT32, FLOAT32, BFLOAT16, _BFLOAT16),
    "int8": PrecisionConfig(FLOAT32, FLOAT32, FLOAT32, None, _INT8),
    "int4": PrecisionConfig(FLOAT32, FLOAT32, FLOAT32, None, _INT4),
}
DRAFT_PRECISION = "int4"  # of the copy that proposes draft tokens in speculative decoding


def get_precision_config(precision: str) -> PrecisionConfig:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise MiniGPTError(f"unknown precision {precision!r}: use {', '.join(PRECISIONS)}")
    return PRECISIONS[precision]


def get_training_dtype(precision: str) -> np.dtype:
    """Return the matmul operand dtype for training in `precision`. Raise if `precision` is inference-only."""
    dtype = get_precision_config(precision).training_dtype
    if dtype is None:
        raise MiniGPTError(f"precision {precision} cannot be trained: use float32 or bfloat16")
    return dtype

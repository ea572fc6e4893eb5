"""Identify the architecture that the model's code implements.

The fingerprint depends on the code's outputs, not on its source text: reference models run in float64,
and a weighted sum of each one's logits is compared with GPT-2's, or with those stored in a saved variant.
"""

import hashlib
import json
import logging
from typing import Any

import numpy as np

from minigpt.model.config import Config, get_added_fields
from minigpt.model.reference_model import ReferenceModel, create_compatible_models, create_fixed_models, generate_noise

log = logging.getLogger("minigpt")

type Fingerprint = dict[str, Any]

GPT2: Fingerprint = {"parameters": "06a6009526e2b583", "logits": [1.691643859302, -1.672313005809, 37.342795666300]}
FITTING_SIZES = "fitting"  # in a fingerprint's "sizes". Without that key, it comes from the fixed sizes.


def detect_variant(config: Config) -> Fingerprint | None:
    """Run the reference models, and return the architecture fingerprint for `config`, or None for stock GPT-2."""
    if not get_added_fields(config) and matches_fingerprint(config, GPT2):
        return None
    fingerprint = _compute_fingerprint(create_compatible_models(config))
    return fingerprint | {"sizes": FITTING_SIZES, "config": get_added_fields(config)}


def matches_fingerprint(config: Config, expected: Any) -> bool:
    """Return whether the current model code reproduces the fingerprint `expected` for `config`."""
    try:
        create_models = create_compatible_models if expected.get("sizes") == FITTING_SIZES else create_fixed_models
        actual = _compute_fingerprint(create_models(config))
        same_parameters = actual["parameters"] == expected["parameters"]
        return bool(same_parameters and np.allclose(actual["logits"], expected["logits"], rtol=0, atol=1e-9))
    except Exception as error:  # a malformed fingerprint, or edited code that cannot run at its sizes
        log.debug("the fingerprint does not match: %r", error)
        return False


def list_gpt2_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Return the tensor shapes of a stock GPT-2 checkpoint for `config`, independently of any edit to params.py."""
    C, M = config.n_embd, config.n_inner or 4 * config.n_embd
    block_weights = {"ln_1": (C,), "attn.c_attn": (C, 3 * C), "attn.c_proj": (C, C)}
    block_weights |= {"ln_2": (C,), "mlp.c_fc": (C, M), "mlp.c_proj": (M, C)}
    weights = {f"h.{layer}.{name}": shape for layer in range(config.n_layer) for name, shape in block_weights.items()}
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (config.vocab_size, C), "wpe.weight": (config.n_positions, C)}
    for name, shape in (weights | {"ln_f": (C,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return shapes


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _compute_fingerprint(models: list[ReferenceModel]) -> Fingerprint:
    shapes = [(name, array.shape) for model in models for name, array in model.named.items()]
    all_logits = [model.compute_logits() for model in models]
    return {
        "parameters": hash_json(shapes),
        "logits": [float((logits * generate_noise(1, logits.shape)).sum()) for logits in all_logits],
    }

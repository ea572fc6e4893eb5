"""Read and write config.json. Unsupported fields that affect the computation raise an error."""

import json
import sys
from pathlib import Path
from typing import Any

from minigpt_weights.files import CONFIG, WeightsError, read_json

SIZE_FIELDS = ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head")
VARIANT_MODEL_TYPE = "minigpt-variant"
# The generic names that transformers accepts for GPT-2's sizes. If config.json has both names, it uses the alias.
ALIASES = {
    "n_positions": "max_position_embeddings",
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
}

# Each setting's accepted values. The first is the default of transformers.
SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "model_type": ("gpt2",),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "pruned_heads": ({}, None),
    "quantization_config": (None,),
    "auto_map": (None, {}),  # points to the model's own code
}


def read_config(folder: str | Path) -> dict[str, Any]:
    """Read the dimensions, `n_inner`, `layer_norm_epsilon` and `variant` (None for stock GPT-2) from `folder`."""
    path = Path(folder, CONFIG)
    fields = read_json(path)

    def create_field_error(name: str, expected: str) -> WeightsError:
        actual = json.dumps(fields[name])[:60] if name in fields else "missing"
        return WeightsError(f"{path}: {name} is {actual}, but must be {expected}")

    variant = None
    if fields.get("model_type") == VARIANT_MODEL_TYPE:
        variant = fields.get("variant")
        if variant is None:
            raise create_field_error("variant", "a description of the changed architecture")
    else:
        for name, accepted in SUPPORTED_VALUES.items():
            if fields.get(name, accepted[0]) not in accepted:
                raise create_field_error(name, " or ".join(map(json.dumps, accepted)))

    keys = {name: name for name in SIZE_FIELDS} | {name: alias for name, alias in ALIASES.items() if alias in fields}
    for key in keys.values():
        if not _is_positive_integer(fields.get(key)):
            raise create_field_error(key, "a positive integer")
    sizes = {name: fields[key] for name, key in keys.items()}
    if sizes["n_embd"] % sizes["n_head"]:
        raise create_field_error(keys["n_head"], f"a divisor of {keys['n_embd']} ({sizes['n_embd']})")
    n_inner = fields.get("n_inner")
    if n_inner is not None and not _is_positive_integer(n_inner):
        raise create_field_error("n_inner", "a positive integer or null")
    epsilon = fields.get("layer_norm_epsilon", 1e-5)
    if type(epsilon) not in (int, float) or not 0 < epsilon <= sys.float_info.max:
        raise create_field_error("layer_norm_epsilon", "a positive number")

    return sizes | {"n_inner": n_inner, "layer_norm_epsilon": float(epsilon), "variant": variant}


def _is_positive_integer(value: object) -> bool:
    return type(value) is int and value > 0


def build_config_fields(config: dict[str, Any], eot_id: int | None) -> dict[str, Any]:
    """Return the fields of config.json for `config`."""
    if config["variant"] is None:
        architecture_fields = {
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "activation_function": "gelu_new",
        }
    else:
        # GPT2LMHeadModel only warns about another model_type, but raises on an unknown activation_function.
        architecture_fields = {
            "model_type": VARIANT_MODEL_TYPE,
            "activation_function": VARIANT_MODEL_TYPE,
            "variant": config["variant"],
        }
    return {
        **architecture_fields,
        **{name: int(config[name]) for name in SIZE_FIELDS},
        "n_inner": config["n_inner"] and int(config["n_inner"]),
        "layer_norm_epsilon": float(config["layer_norm_epsilon"]),
        "embd_pdrop": float(config["dropout"]),
        "resid_pdrop": float(config["dropout"]),
        "attn_pdrop": 0.0,
        "tie_word_embeddings": True,
        "bos_token_id": None if eot_id is None else int(eot_id),
        "eos_token_id": None if eot_id is None else int(eot_id),
    }

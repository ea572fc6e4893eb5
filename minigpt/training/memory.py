"""Estimates a training run's host memory, to reject the run before an out-of-memory kill."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import psutil

from minigpt.backend import Backend
from minigpt.cgroups import read_memory_limits
from minigpt.errors import MiniGPTError
from minigpt.model.buffer import list_parameters
from minigpt.model.config import Config
from minigpt.model.heads import LOGITS_PER_TOKEN
from minigpt.ops.backend import list_inherited_operations
from minigpt.precision import get_precision_config
from minigpt.storage import validate_layer_count
from minigpt.training.trainer import match_frozen_names

BYTES_PER_TARGET = 40  # a target's id, loss weight and log-probability


def count_parameters(config: Config) -> int:
    """Count the parameters by extrapolating from 1 and 2 layers, since `n_layer` may be too large to enumerate."""
    one_layer_count = sum(_compute_parameter_sizes(replace(config, n_layer=1)).values())
    two_layer_count = sum(_compute_parameter_sizes(replace(config, n_layer=2)).values())
    return one_layer_count + (two_layer_count - one_layer_count) * (config.n_layer - 1)


def estimate_memory(
    ops: Backend, config: Config, precision: str, batch: int, context: int, freeze: Sequence[str] = ()
) -> dict[str, int]:
    """Estimate one step's host memory in bytes, keyed by component: parameters, activations and batch."""
    itemsize = get_precision_config(precision).weight_dtype.itemsize
    parameter_count = count_parameters(config)
    frozen_sizes = _list_frozen_sizes(config, freeze)
    trainable_count = parameter_count - sum(frozen_sizes)
    batch_bytes = batch * context * BYTES_PER_TARGET
    if not isinstance(ops.zeros(1, np.float32), np.ndarray):  # a GPU reports its own out-of-memory errors
        checkpoint_size = parameter_count + 2 * trainable_count  # the weights and AdamW's moments, copied to the host
        return {"parameters": checkpoint_size * itemsize, "batch": batch_bytes}

    numpy_operations = list_inherited_operations(ops)  # these allocate temporary arrays
    weights_size = 2 * parameter_count  # the weights, and a copy for generating samples
    optimiser_size = (7 if "adamw" in numpy_operations else 3) * trainable_count  # gradients, moments, temporaries
    scratch_size = max(frozen_sizes, default=0)  # shared by the gradients of all frozen parameters

    token_count = context * min(batch, max(ops.tokens_per_pass // context, 1))  # of one micro-batch
    activations_per_token = (config.n_layer + 2) * (8 * config.n_embd + 2 * config.mlp_width)
    if "attention" in numpy_operations:
        activations_per_token += (config.n_layer + 3) * config.n_head * context
    logit_count = min(token_count * config.vocab_size, ops.tokens_per_pass * LOGITS_PER_TOKEN)
    logits_size = (3 if "log_probs" in numpy_operations else 1) * logit_count
    return {
        "parameters": (weights_size + optimiser_size + scratch_size) * itemsize,
        "activations": (token_count * activations_per_token + logits_size) * itemsize,
        "batch": batch_bytes,
    }


def get_available_bytes() -> int:
    return min([int(psutil.virtual_memory().available), *read_memory_limits()])


def check_memory(
    ops: Backend,
    config: Config,
    precision: str,
    batch: int,
    context: int,
    process_count: int = 1,
    freeze: Sequence[str] = (),
) -> None:
    """Raise if `process_count` local processes would exceed the available memory. Call this before allocating."""
    estimates = estimate_memory(ops, config, precision, batch, context, freeze)
    required, available = process_count * sum(estimates.values()), get_available_bytes()
    if required > available:
        advice = {
            "parameters": f"its {count_parameters(config):,} parameters: lower --layers or --width, choose a smaller "
            "--model, or --freeze some",
            "activations": f"the activations: lower --context (currently {context:,}), --layers or --width",
            "batch": f"its {batch:,} sequences per step: lower --batch",
        }[max(estimates, key=estimates.__getitem__)]
        processes = f" in {process_count} processes" if process_count > 1 else ""
        raise MiniGPTError(
            f"this run needs about {required / 1e9:,.1f} GB of memory{processes}, but {available / 1e9:,.1f} GB is "
            f"available. The largest part is for {advice}"
        )


def _compute_parameter_sizes(config: Config) -> dict[str, int]:
    return {name: math.prod(spec.shape) for name, spec in list_parameters(config).items()}


def _list_frozen_sizes(config: Config, freeze: Sequence[str]) -> list[int]:
    if not freeze:
        return []
    validate_layer_count(config)
    sizes = _compute_parameter_sizes(config)
    return [sizes[name] for name in match_frozen_names(freeze, list(sizes))]

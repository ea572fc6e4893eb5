"""Small models with fixed parameters, which variant.py uses to check the forward and backward passes."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from minigpt.model.batch import Batch, create_batch
from minigpt.model.buffer import assemble_params, list_parameters
from minigpt.model.config import Config
from minigpt.model.context import DropoutState, ForwardContext
from minigpt.model.forward import compute_logits
from minigpt.model.kv_cache import KVCache
from minigpt.model.loss import backpropagate_cross_entropy, compute_log_probs, create_next_token_examples
from minigpt.model.params import Params
from minigpt.ops.arrays import Array
from minigpt.ops.backend import Backend
from minigpt.ops.randomness import derive_key, uniform

NUMPY = Backend()
# A small model; a deep one, for an edit to only some layers; and a long one, for an edit to only distant tokens.
FIXED_SIZES = (
    {"n_layer": 2, "n_positions": 12, "n_embd": 16, "n_head": 4},
    {"n_layer": 48, "n_positions": 4, "n_embd": 16, "n_head": 4},
    {"n_layer": 1, "n_positions": 520, "n_embd": 8, "n_head": 2},
)
HEAD_SIZE, VOCAB_SIZE, DROPOUT = 4, 19, 0.1


def generate_noise(label: int, shape: tuple[int, ...]) -> Array:
    """Return pseudorandom values of `shape`, uniform in ±0.5 and seeded only by `label`."""
    return uniform(derive_key(label), math.prod(shape)).reshape(shape) - 0.5


class ReferenceModel:
    """A model and one input sequence for it, identical on every machine."""

    def __init__(self, config: Config, token_count: int) -> None:
        self.config, self.token_count = replace(config, dropout=DROPOUT), token_count
        shapes = {name: spec.shape for name, spec in sorted(list_parameters(config).items())}
        ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
        values = np.split(generate_noise(0, (ends[-1],)), ends[:-1])
        matrix_scale = min(1, 4 / math.sqrt(config.n_embd))  # keeps a wide model's activations near 1
        self.named = {
            name: 2 * (matrix_scale if len(shape) > 1 else 1) * part.reshape(shape)
            for (name, shape), part in zip(shapes.items(), values, strict=True)
        }
        self.ids = (uniform(1, token_count + 1)[None] * config.vocab_size).astype(np.int32)

    def upload_params(self, ops: Backend, dtype: DTypeLike) -> Params:
        return assemble_params(self.config, {name: ops.from_numpy(x.astype(dtype)) for name, x in self.named.items()})

    def compute_logits(self, ops: Backend = NUMPY, dtype: DTypeLike = np.float64) -> Array:
        """Compute the logits as training does: all tokens in one pass.  -> (T, V)"""
        ctx, batch = ForwardContext(ops, self.config), create_batch(ops, self.ids[:, :-1])
        return ops.to_numpy(compute_logits(ctx, self.upload_params(ops, dtype), batch))

    def decode_logits(self, ops: Backend = NUMPY, dtype: DTypeLike = np.float64) -> Array:
        """Compute the logits as generation does: a prefill, then one decode step on the KV cache.  -> (T, V)"""
        ctx, params, T = ForwardContext(ops, self.config), self.upload_params(ops, dtype), self.token_count
        cache, logits = KVCache(ops, self.config, 1, T, dtype), []
        for indices in filter(len, np.split(np.arange(T, dtype=np.int32), [T - 1])):
            arrays = self.ids[0, indices], indices, np.array([0, len(indices)], np.int32), np.zeros_like(indices)
            ids, positions, offsets, slots = map(ops.from_numpy, arrays)
            batch = Batch(ids, positions, offsets, len(indices), cache=cache, slots=slots)
            logits.append(ops.to_numpy(compute_logits(ctx, params, batch)))
        return np.concatenate(logits)

    def compute_loss(self, named: dict[str, Array]) -> float:
        """Return the summed cross-entropy for parameters `named`, under the dropout mask of `compute_gradients`."""
        ctx = ForwardContext(NUMPY, self.config, dropout=DropoutState(2))
        log_probs = compute_log_probs(ctx, assemble_params(self.config, named), create_next_token_examples(self.ids))
        return -float(log_probs.sum())

    def compute_gradients(self, ops: Backend = NUMPY, dtype: DTypeLike = np.float64) -> dict[str, Array]:
        ctx = ForwardContext(ops, self.config, dropout=DropoutState(2))
        grads = {name: ops.zeros(x.shape, dtype) for name, x in self.named.items()}
        params, examples = self.upload_params(ops, dtype), create_next_token_examples(self.ids)
        backpropagate_cross_entropy(ctx, params, examples, 1, assemble_params(self.config, grads))
        return {name: ops.to_numpy(grad) for name, grad in grads.items()}


def create_fixed_models(config: Config) -> list[ReferenceModel]:
    """Create a reference model for each of FIXED_SIZES, with the user-defined fields of `config`."""
    return [_shrink_model(config, **sizes) for sizes in FIXED_SIZES]


def create_compatible_models(config: Config) -> list[ReferenceModel]:
    """Create the models of FIXED_SIZES with `config.n_head` heads, on which a user-defined field may depend.

    If the model code fails at those sizes, fall back to one model with all the sizes of `config`.
    """
    head_sizes = {"n_head": config.n_head, "n_embd": config.n_head * HEAD_SIZE}
    try:
        models = [_shrink_model(config, **sizes | head_sizes) for sizes in FIXED_SIZES]
        for model in models:
            model.compute_logits()
    except Exception:  # a failure that does not come from the sizes recurs, and propagates, with the config's own
        return [ReferenceModel(config, min(config.n_positions, FIXED_SIZES[0]["n_positions"]))]
    return models


def _shrink_model(config: Config, n_layer: int, n_positions: int, n_embd: int, n_head: int) -> ReferenceModel:
    config = replace(config, n_layer=n_layer, n_positions=n_positions, n_embd=n_embd, n_head=n_head, n_inner=None)
    return ReferenceModel(replace(config, vocab_size=VOCAB_SIZE, layer_norm_epsilon=1e-5), n_positions)

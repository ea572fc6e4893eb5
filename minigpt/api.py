"""The `Model` class: the public interface to scoring, generation, gradients and saving."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.generation.request import Request
from minigpt.generation.runner import ModelRunner
from minigpt.generation.scheduler import MAX_BATCH_SIZE, Scheduler, compute_max_slot_count
from minigpt.generation.settings import Completion, GenerationOptions, GenerationSettings
from minigpt.generation.speculation import Drafter
from minigpt.inputs import InputEncoder
from minigpt.model.activations import record_activations
from minigpt.model.batch import create_batch, split_range
from minigpt.model.buffer import ParamBuffer
from minigpt.model.config import Config
from minigpt.model.context import ForwardContext
from minigpt.model.fingerprint import detect_variant
from minigpt.model.forward import compute_logits
from minigpt.model.hooks import Hook, Hooks
from minigpt.model.loss import backpropagate_cross_entropy, compute_log_probs, create_next_token_examples
from minigpt.model.params import Params, map_linears
from minigpt.model.variant import get_variant
from minigpt.ops.arrays import Array
from minigpt.ops.backend import Backend
from minigpt.ops.precision import MixedPrecisionWeight
from minigpt.precision import DRAFT_PRECISION, get_precision_config, get_training_dtype
from minigpt.quantisation.model import count_decode_bytes, get_quantisation_config, quantise_params
from minigpt.quantisation.params_cache import QuantisedParamsCache
from minigpt.storage import save_model, validate_output_directory
from minigpt.tokenizer import Tokenizer
from minigpt_weights import GenerationConfig

type Prompt = str | Sequence[int] | Array


class Model:
    """A GPT and its tokenizer on one backend, as returned by `minigpt.load` or `minigpt.create`."""

    def __init__(
        self,
        ops: Backend,
        config: Config,
        weights: ParamBuffer,
        tokenizer: Tokenizer | None,
        precision: str = "float32",
        speculative: bool = False,
        generation_config: GenerationConfig | None = None,
    ) -> None:
        if tokenizer is not None:
            tokenizer = tokenizer.limit_vocab_size(config.vocab_size)
        self.ops, self.config, self.weights, self.tokenizer = ops, config, weights, tokenizer
        self.precision, self.precision_config = precision, get_precision_config(precision)
        self.speculative = speculative
        self.generation_config = generation_config or GenerationConfig()
        self.quantised_params = QuantisedParamsCache(ops, weights)

    def __repr__(self) -> str:
        return f"<minigpt.Model: {self.n_parameters:,} parameters, {self.precision} on {self.ops.name}>"

    @property
    def n_parameters(self) -> int:
        return sum(array.size for array in self.weights.named.values())

    @property
    def bytes_per_token(self) -> int:
        """The size in bytes of the weights that one decode step reads, which bounds decode throughput."""
        return self._count_decode_bytes(self.precision)

    def logits(self, ids: Any, hook: Hook | None = None) -> Array:
        """Return the next-token logits at each position of `ids`.  (T,) -> (T, V), or (B, T) -> (B, T, V)"""
        ids = self._input_encoder.encode_rows(ids, (1, 2), 1, self.config.n_positions)
        sequences, ctx, params = np.atleast_2d(ids), self.create_context(hook), self.inference_params()
        passes = [
            self.ops.to_numpy(compute_logits(ctx, params, create_batch(self.ops, sequences[rows])))
            for rows in split_range(len(sequences), self.ops.tokens_per_pass // ids.shape[-1])
        ]
        return (passes[0] if len(passes) == 1 else np.concatenate(passes)).reshape(*ids.shape, -1)

    def score(self, text_or_ids: Any, hook: Hook | None = None) -> Array:
        """Return the log-probability of each token after the first.  (T,) -> (T - 1,), or (B, T) -> (B, T - 1)"""
        ids = self._input_encoder.encode_rows(text_or_ids, (1, 2), 0, self.config.n_positions + 1)
        log_probs = np.zeros(ids[..., 1:].shape, self.precision_config.activation_dtype)
        if log_probs.size:
            examples = create_next_token_examples(np.atleast_2d(ids))
            log_probs.flat = compute_log_probs(self.create_context(hook), self.inference_params(), examples)
        return log_probs

    def activations(self, text_or_ids: Any, names: str | Iterable[str] = "*") -> dict[str, Array]:
        """Return the activations matching `names` (see model/hooks.py). Ids of shape (T,) give no batch axis."""
        ids = self._input_encoder.encode_rows(text_or_ids, (1, 2), 1, self.config.n_positions)
        activations = record_activations(self.create_context(), self.inference_params(), np.atleast_2d(ids), names)
        return activations if ids.ndim == 2 else {name: x[0] for name, x in activations.items()}

    def generate(
        self,
        text_or_ids: Prompt = "",
        max_tokens: int = 64,
        *,
        seed: int | None = None,
        hook: Hook | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Completion:
        """Generate up to `max_tokens` tokens after `text_or_ids`. Options are the fields of `GenerationSettings`."""
        return self.generate_batch([text_or_ids], max_tokens, seed=[seed], hook=hook, **options)[0]

    def stream(
        self,
        text_or_ids: Prompt = "",
        max_tokens: int = 64,
        *,
        seed: int | None = None,
        hook: Hook | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Iterator[str]:
        """Generate a completion of `text_or_ids` like `generate`, but yield its text incrementally."""
        self._input_encoder.require_tokenizer()
        request = self.create_request(text_or_ids, GenerationSettings(max_tokens, seed=seed, **options))
        scheduler = self._schedule_requests([request], hook)

        def iterate_deltas() -> Iterator[str]:  # nested, so that invalid input raises at the call
            while scheduler.has_requests:
                emitted_count = len(request.text_deltas)
                scheduler.step()
                yield from filter(None, request.text_deltas[emitted_count:])

        return iterate_deltas()

    def generate_batch(
        self,
        prompts: Sequence[Prompt] | Array,
        max_tokens: int = 64,
        *,
        seed: int | Sequence[int | None] | None = None,
        hook: Hook | None = None,
        **options: Unpack[GenerationOptions],
    ) -> list[Completion]:
        """Generate independent completions of `prompts` in one batch. `seed` may be a list with one per prompt."""
        if isinstance(prompts, str | bytes) or not np.iterable(prompts):
            type_name = type(prompts).__name__
            raise MiniGPTError(f"generate_batch takes a list of prompts, not {type_name}: for one text, use generate")
        prompts, settings = list(prompts), GenerationSettings(max_tokens, **options)
        seeds: list[Any] = list(seed) if np.iterable(seed) else [seed] * len(prompts)
        if len(seeds) != len(prompts):
            raise MiniGPTError(f"there are {len(seeds)} seeds for {len(prompts)} prompts")
        requests = [self.create_request(p, replace(settings, seed=s)) for p, s in zip(prompts, seeds, strict=True)]
        scheduler = self._schedule_requests(requests, hook)
        while scheduler.has_requests:
            scheduler.step()
        return [request.get_completion() for request in requests]

    def gradients(self, batch: Any) -> tuple[float, dict[str, Array]]:
        """Return the cross-entropy of the (B, T + 1) `batch` without dropout, and each parameter's gradient by name."""
        ids, params = self.validate_training_batch(batch), self.get_training_params()
        grads = ParamBuffer(self.ops, self.config, self.precision_config.weight_dtype)
        examples, weight = create_next_token_examples(ids), 1 / ids[:, 1:].size
        loss = backpropagate_cross_entropy(self.create_training_context(), params, examples, weight, grads.params)
        return loss, {name: self.ops.to_numpy(grad) for name, grad in grads.named.items()}

    def save(self, folder: str | Path) -> None:
        """Write the full-precision weights and the tokenizer to the directory `folder`, in the transformers format."""
        directory, variant = validate_output_directory("folder", folder), detect_variant(self.config)
        save_model(directory, self.ops, self.config, variant, self.weights, self.tokenizer, self.generation_config)

    def quantise_weights(self) -> None:
        """Quantise the weights for `precision` and, if `speculative`, for DRAFT_PRECISION. `load` calls this."""
        self.inference_params()
        if self.speculative:
            self._get_quantised_params(DRAFT_PRECISION)

    def inference_params(self) -> Params:
        """Return the parameters for inference, requantising them if `weights` has changed."""
        return self._get_quantised_params(self.precision)

    def get_training_params(self) -> Params:
        """Return the parameters for training, which share the memory of `weights`."""
        if get_training_dtype(self.precision) == self.precision_config.weight_dtype:
            return self.weights.params
        return map_linears(
            lambda layer: layer._replace(weight=self.ops.pack(MixedPrecisionWeight(layer.weight))), self.weights.params
        )

    def create_context(self, hook: Hook | None = None) -> ForwardContext:
        """Return the context for a forward pass with `inference_params`."""
        hooks = None if hook is None else Hooks(hook, self.ops, self.config)
        dtype = self.precision_config.activation_dtype
        return ForwardContext(self.ops, self.config, operand_dtype=dtype, is_stock=self._is_stock, hooks=hooks)

    def create_training_context(self, requires_grad: bool = False) -> ForwardContext:
        """Return the context for a forward pass with `get_training_params`, without dropout."""
        dtype = get_training_dtype(self.precision)
        return ForwardContext(self.ops, self.config, requires_grad, operand_dtype=dtype, is_stock=self._is_stock)

    def encode(self, text_or_ids: Any, *, allow_special: bool = False) -> Array:
        """Encode `text_or_ids` as validated ids of shape (T,), with no length limit."""
        return self._input_encoder.encode_ids(text_or_ids, (1,), allow_special)

    def encode_sequence(self, text_or_ids: Any, *, allow_special: bool = False) -> Array:
        """Encode `text_or_ids` as validated ids of shape (T,), where 1 ≤ T ≤ `config.n_positions`."""
        return self._input_encoder.encode_rows(text_or_ids, (1,), 1, self.config.n_positions, allow_special)

    def validate_training_batch(self, batch: Any) -> Array:
        """Return `batch` as a validated (B, T + 1) array of ids."""
        return self._input_encoder.encode_rows(batch, (2,), 2, self.config.n_positions + 1)

    def create_request(self, prompt: Prompt, settings: GenerationSettings) -> Request:
        """Validate `prompt`, and return a `Request` with `settings` for a `Scheduler`."""
        ids = self._input_encoder.encode_prompt(prompt, settings.allow_special)
        return Request(ids, settings, self.config, self.tokenizer, self.generation_config.eos_token_ids)

    def create_scheduler(self, slot_count: int, capacity: int, hook: Hook | None = None) -> Scheduler:
        """Return a `Scheduler` for `slot_count` concurrent requests of up to `capacity` tokens each."""
        runner = ModelRunner(self.create_context(hook), slot_count, capacity, self.precision_config.kv_dtype)
        vocab_size = self.tokenizer.vocab_size if self.tokenizer else self.config.vocab_size
        drafter = None
        if self.speculative and hook is None:  # a hook must not see draft tokens
            cost = self._count_decode_bytes(DRAFT_PRECISION) / self.bytes_per_token
            drafter = Drafter(self._get_quantised_params(DRAFT_PRECISION), cost)
        return Scheduler(runner, self.inference_params(), vocab_size, drafter)

    def limit_slot_count(self, slot_count: int, capacity: int) -> int:
        """Clamp `slot_count` so that slots of `capacity` tokens fit in MAX_CACHE_BYTES. The minimum is 1."""
        max_count = compute_max_slot_count(capacity, self.config, self.precision_config.kv_dtype.itemsize)
        return max(min(slot_count, max_count), 1)

    @cached_property
    def _is_stock(self) -> bool:
        return get_variant(self.config) is None

    @property
    def _input_encoder(self) -> InputEncoder:
        return InputEncoder(self.config, self.tokenizer)

    def _schedule_requests(self, requests: list[Request], hook: Hook | None) -> Scheduler:
        max_length = max((len(request.window) + request.remaining_token_count for request in requests), default=1)
        capacity = min(max_length, self.config.n_positions)
        slot_count = self.limit_slot_count(min(len(requests), MAX_BATCH_SIZE), capacity)
        scheduler = self.create_scheduler(slot_count, capacity, hook)
        for request in requests:
            scheduler.add_request(request)
        return scheduler

    def _get_quantised_params(self, precision: str) -> Params:
        quantisation = get_quantisation_config(precision, self.ops, self.config)
        if quantisation is None:
            return self.weights.params
        quantise = partial(quantise_params, self.ops, self.config, self.weights, self.tokenizer, quantisation)
        return self.quantised_params.get_params(precision, quantise)

    def _count_decode_bytes(self, precision: str) -> int:
        quantisation = get_quantisation_config(precision, self.ops, self.config)
        return count_decode_bytes(self.config, self.weights.params, quantisation)

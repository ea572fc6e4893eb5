"""OpenAI's endpoints, and vLLM's three tokenizer endpoints, which lm-evaluation-harness uses."""

import base64
import functools
import logging
import time
from dataclasses import replace

from fastapi import APIRouter, Response

from minigpt.alignment.chat import get_missing_template_warning, prepare_chat_request
from minigpt.alignment.format import encode_text, get_tokenizer
from minigpt.api import Model
from minigpt.interpret.embeddings import embed_text
from minigpt.ops.arrays import Array
from minigpt.server import limits
from minigpt.server.choices import ChatCompletionChoice, CompletionChoice
from minigpt.server.engine import Engine
from minigpt.server.generation_response import GenerationResponse
from minigpt.server.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    TokenizeRequest,
    parse_prompts,
)
from minigpt.server.responses import APIError, create_json_response
from minigpt.validation import validate_token_ids

log = logging.getLogger("minigpt")


def create_openai_router(model: Model, name: str, engine: Engine) -> APIRouter:
    router, tokenizer, context_length = APIRouter(), get_tokenizer(model), model.config.n_positions
    model_card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "minigpt",
        "max_model_len": context_length,
    }

    def encode_prompt(prompt: str | list[int], field: str, truncate: bool = False) -> list[int]:
        """Return the validated token ids of `prompt`. Errors name the request's `field`."""
        ids = encode_text(tokenizer, prompt) if isinstance(prompt, str) else prompt
        if len(ids) > context_length and not truncate:
            message = f"{field} has {len(ids):,} tokens, but the model's context length is {context_length:,}"
            hint = "" if field == "input" else ': shorten it, or keep its end with "truncate": true'
            raise APIError(message + hint, field, code="context_length_exceeded")
        validate_token_ids(ids, model.config.vocab_size, dimensions=(1,))
        return ids[-context_length:]

    @functools.cache  # so that the warning is logged once
    def log_base_model_warning() -> None:
        if warning := get_missing_template_warning(model):
            log.warning(warning)

    @router.get("/v1/models")
    async def list_models() -> Response:
        return create_json_response({"object": "list", "data": [model_card]})

    @router.get("/v1/models/{model_name:path}")
    async def retrieve_model(model_name: str) -> Response:
        if model_name != name:
            message = f"model {model_name!r:.80} does not exist: this server has only the model {name!r}"
            raise APIError(message, "model", 404, "model_not_found")
        return create_json_response(model_card)

    @router.post("/v1/completions")
    async def create_completion(body: CompletionRequest) -> Response:
        prompts = parse_prompts(body.prompt, "prompt")
        if len(prompts) * body.n > limits.MAX_SEQUENCES:
            message = f"{len(prompts)} prompts times n = {body.n} exceeds the limit of {limits.MAX_SEQUENCES} sequences"
            raise APIError(message, "n")
        choices = []
        for prompt in prompts:
            ids = encode_prompt(prompt, "prompt", body.truncate)
            echo = body.echo and bool(ids)  # the BOS token that replaces an empty prompt is not echoed
            for choice_index in range(body.n):
                request = model.create_request(ids, body.create_settings(body.max_tokens, choice_index))
                request.top_logprob_count = body.logprobs
                request.needs_prompt_logprobs = echo and body.logprobs is not None
                choices.append(CompletionChoice(tokenizer, request, echo, is_prompt_empty=not ids))
        return GenerationResponse(engine, body, choices, {"model": name})

    @router.post("/v1/chat/completions")
    async def create_chat_completion(body: ChatCompletionRequest) -> Response:
        if body.top_logprobs and not body.logprobs:
            raise APIError(f'top_logprobs = {body.top_logprobs} requires "logprobs": true', "top_logprobs")
        max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        ids, chat_settings, dropped_count = prepare_chat_request(
            model, body.messages, body.create_settings(max_tokens, 0)
        )
        ids = encode_prompt(ids, "messages", body.truncate)
        choices = []
        for choice_index in range(body.n):
            settings = replace(body.create_settings(max_tokens, choice_index), stop=chat_settings.stop)
            request = model.create_request(ids, settings)
            request.top_logprob_count = body.top_logprobs if body.logprobs else None
            choices.append(ChatCompletionChoice(tokenizer, request))
        log_base_model_warning()
        return GenerationResponse(engine, body, choices, {"model": name, "dropped_messages": dropped_count})

    @router.post("/v1/embeddings")
    async def create_embedding(body: EmbeddingRequest) -> Response:
        if body.dimensions not in (None, model.config.n_embd):
            message = f"dimensions must be the model's hidden size, {model.config.n_embd}, not {body.dimensions}"
            raise APIError(message, "dimensions")
        sequences = [encode_prompt(prompt, "input") for prompt in parse_prompts(body.input, "input")]
        if [] in sequences:
            raise APIError(f"input {sequences.index([])} is empty: an embedding requires at least 1 token", "input")
        data = []
        for index, ids in enumerate(sequences):  # one task per input, so that decode steps run between them
            embedding = _encode_embedding(await engine.submit_task(embed_text, model, ids), body.encoding_format)
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], sum(map(len, sequences)))
        return create_json_response({"object": "list", "data": data, "model": name, "usage": usage})

    @router.get("/tokenizer_info")
    async def get_tokenizer_info() -> Response:
        token = (
            "\n" if tokenizer.eot_id is None else tokenizer.decode([tokenizer.eot_id])
        )  # it replaces an empty prompt
        return create_json_response({"eos_token": token, "bos_token": token, "chat_template": tokenizer.chat_template})

    @router.post("/tokenize")
    async def tokenize_prompt(body: TokenizeRequest) -> Response:
        ids = tokenizer.encode(body.prompt, allow_special=True).tolist()
        return create_json_response({"tokens": ids, "count": len(ids), "max_model_len": context_length})

    @router.post("/detokenize")
    async def detokenize_ids(body: DetokenizeRequest) -> Response:
        return create_json_response({"prompt": tokenizer.decode(body.tokens)})

    return router


def _encode_embedding(embedding: Array, encoding_format: str) -> str | list[float]:
    """Return `embedding` as little-endian float32, either in base64 or as a list."""
    values = embedding.astype("<f4")
    return base64.b64encode(values.data).decode() if encoding_format == "base64" else values.tolist()

"""The request body schemas. A field that affects the output is either supported or rejected with an error."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from minigpt.generation.settings import GenerationSettings
from minigpt.server import limits
from minigpt.server.responses import APIError

# OpenAI's fields that this server does not implement, with the values that have no effect and are accepted.
NO_OP_VALUES: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "suffix": [""],
    "best_of": [1],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}
# These do not affect the output. The server has one model, whatever the value of `model`.
IGNORED_FIELDS = {"model", "user", "metadata", "store", "service_tier", "parallel_tool_calls", "safety_identifier"}

TokenCount = Annotated[int, Field(ge=0, le=limits.MAX_OUTPUT_TOKENS)]
TopLogprobCount = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]


class RequestBody(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_no_op_fields(cls, fields: Any) -> Any:
        """Remove the entries of `fields` that are null, ignored or set to a no-op value."""
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in IGNORED_FIELDS and value not in NO_OP_VALUES.get(name, [])
        }


class StreamOptions(RequestBody):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class GenerationRequest(RequestBody):
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    n: int = Field(1, ge=1, le=limits.MAX_SEQUENCES)
    stop: Any = ()
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Extensions to OpenAI's API.
    top_k: int | None = Field(None, ge=1)
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    truncate: bool = False

    def create_settings(self, max_tokens: int, choice_index: int) -> GenerationSettings:
        """Return the settings for one of a prompt's `n` choices, whose seed is `seed + choice_index`."""
        stop = _parse_stop_strings(self.stop)
        seed = None if self.seed is None else (self.seed + choice_index) % 2**64
        top_p = max(self.top_p, 1e-12)  # OpenAI allows 0, which keeps one token
        options = self.model_dump(include={"temperature", "top_k", "repetition_penalty", "ignore_eos", "truncate"})
        return GenerationSettings(max_tokens, top_p=top_p, stop=stop, seed=seed, **options)


class CompletionRequest(GenerationRequest):
    prompt: Any
    max_tokens: TokenCount = 16
    logprobs: TopLogprobCount | None = None
    echo: bool = False


class ChatCompletionRequest(GenerationRequest):
    messages: Any
    max_tokens: TokenCount = 256
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobCount = 0


class EmbeddingRequest(RequestBody):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class TokenizeRequest(RequestBody):
    prompt: str
    add_special_tokens: bool = False  # GPT-2 adds none for either value


class DetokenizeRequest(RequestBody):
    tokens: list[int]


def parse_prompts(value: Any, field: str) -> list[str | list[int]]:
    """Normalise `value` (a string, a list of token ids, or a list of either) to a list of prompts."""
    is_single_prompt = isinstance(value, str) or (value and _is_token_id_list(value))
    prompts = [value] if is_single_prompt else value
    if not (prompts and isinstance(prompts, list) and all(isinstance(p, str) or _is_token_id_list(p) for p in prompts)):
        raise APIError(f"{field} must be a string, a list of token ids, or a list of either, not {value!r:.40}", field)
    if len(prompts) > limits.MAX_SEQUENCES:
        raise APIError(f"{field} has {len(prompts):,} items, but the limit is {limits.MAX_SEQUENCES}", field)
    return prompts


def _is_token_id_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(id) is int and abs(id) < 2**63 for id in value)


def _parse_stop_strings(value: Any) -> list[str]:
    stop_strings = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(stop, str) and stop for stop in stop_strings):
        raise APIError(f"stop must be a non-empty string or a list of them, not {value!r:.40}", "stop")
    if len(stop_strings) > limits.MAX_STOP_STRINGS:
        raise APIError(f"stop has {len(stop_strings):,} strings, but the limit is {limits.MAX_STOP_STRINGS}", "stop")
    if (length := max(map(len, stop_strings), default=0)) > limits.MAX_STOP_LENGTH:
        raise APIError(f"stop has a string of {length:,} characters, but the limit is {limits.MAX_STOP_LENGTH}", "stop")
    return stop_strings

"""The routes of the explorer, the web UI. Its endpoints are not a public API."""

import inspect
import mimetypes
import textwrap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from minigpt.alignment.format import encode_text
from minigpt.api import Model
from minigpt.errors import MiniGPTError
from minigpt.generation.settings import GenerationSettings
from minigpt.interpret.embeddings import project_pca, trajectory
from minigpt.interpret.predictions import logit_lens, unembed_top_k
from minigpt.ops.attention import attention_pattern
from minigpt.ops.bpe import merge_word
from minigpt.ops.log_probs import log_probs
from minigpt.ops.sampling import compute_probabilities
from minigpt.ops.softmax import softmax
from minigpt.server.choices import get_token_bytes
from minigpt.server.engine import Engine
from minigpt.server.panels import PanelRenderer, TokenIds
from minigpt.server.protocol import RequestBody
from minigpt.server.responses import APIError, Json, create_json_response
from minigpt.tokenizer import BPETokenizer, Tokenizer
from minigpt.validation import validate_token_ids

STATIC_DIRECTORY = Path(__file__).with_name("static")
EXAMPLE_PROMPTS = {
    "names": "When Mary and John went to the store, John gave a drink to",
    "facts": "The capital of France is Paris. The capital of Japan is",
    "copying": "Zorblat Quimby met Ulna Vextra. Later, Zorblat Quimby thanked Ulna",
    "counting": "one, two, three, four, five,",
}


class ExplorerRequest(RequestBody):
    """A request with either `text` or `ids`. `ids` preserves a tokenisation that re-encoding might not reproduce."""

    text: str | None = None
    ids: list[int] | None = None
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def create_settings(self) -> GenerationSettings:
        return GenerationSettings(temperature=self.temperature, top_k=self.top_k, top_p=self.top_p)


def add_explorer_routes(app: FastAPI, model: Model, name: str, engine: Engine) -> None:
    renderer = PanelRenderer(model)
    tokenizer = renderer.tokenizer
    metadata = _create_metadata(model, name, tokenizer)

    def parse_token_ids(body: ExplorerRequest) -> list[int]:
        if (body.text is None) == (body.ids is None):
            raise APIError("the body must have exactly one of the fields text and ids", "text")
        ids = body.ids if body.ids is not None else encode_text(tokenizer, body.text or "")
        validate_token_ids(ids, model.config.vocab_size, dimensions=(1,))
        return ids

    def get_input_ids(ids: list[int]) -> TokenIds:
        """Return `ids`, or the BOS token if `ids` is empty."""
        return tuple(ids or model.create_request("", GenerationSettings()).window)

    @app.get("/")
    async def get_index_page() -> Response:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    @app.get("/explorer/metadata")
    async def get_metadata() -> Response:
        return create_json_response(metadata)

    @app.post("/explorer/text")
    async def get_text_panels(body: ExplorerRequest) -> Response:
        ids = parse_token_ids(body)
        panels = await engine.submit_task(renderer.render_text_panels, get_input_ids(ids), body.create_settings())
        text = b"".join(get_token_bytes(tokenizer, id) for id in ids).decode(errors="replace")
        return create_json_response({"ids": ids, "text": text, **panels})

    @app.post("/explorer/next")
    async def get_next_token_panel(body: ExplorerRequest) -> Response:
        ids = get_input_ids(parse_token_ids(body))
        return create_json_response(await engine.submit_task(renderer.render_next_token, ids, body.create_settings()))

    @app.post("/explorer/lens")
    async def get_logit_lens_panel(body: ExplorerRequest) -> Response:
        ids = get_input_ids(parse_token_ids(body))
        return create_json_response(await engine.submit_task(renderer.render_logit_lens, ids))

    # The Windows registry may map .js to another MIME type, which browsers reject for modules.
    mimetypes.add_type("text/javascript", ".js")
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))


def _create_metadata(model: Model, name: str, tokenizer: Tokenizer) -> Json:
    examples = {}
    for title, text in EXAMPLE_PROMPTS.items():
        with suppress(MiniGPTError):  # a character-level vocabulary may not cover the text
            tokenizer.encode(text)
            examples[title] = text
    functions_by_panel: dict[str, list[Callable[..., Any]]] = {
        "tokens": [log_probs, merge_word] if isinstance(tokenizer, BPETokenizer) else [log_probs],
        "next": [compute_probabilities, softmax],
        "attention": [attention_pattern],
        "lens": [logit_lens, unembed_top_k],
        "map": [trajectory, project_pca],
    }
    return {
        "name": name,
        "parameterCount": model.n_parameters,
        "layerCount": model.config.n_layer,
        "headCount": model.config.n_head,
        "hiddenSize": model.config.n_embd,
        "vocabSize": tokenizer.vocab_size,
        "backend": f"{model.ops.name}, {model.precision}",
        "examples": examples,
        "code": {panel: list(map(_get_source, functions)) for panel, functions in functions_by_panel.items()},
    }


def _get_source(function: Callable[..., Any]) -> Json:
    file = function.__module__.replace(".", "/") + ".py"
    return {"name": function.__name__, "file": file, "source": textwrap.dedent(inspect.getsource(function))}

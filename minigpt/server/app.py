"""The FastAPI application: the routes, the middleware and the engine that they share."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from fastapi import FastAPI, Response

from minigpt.api import Model
from minigpt.interpret import guesses
from minigpt.server.engine import Engine
from minigpt.server.explorer import add_explorer_routes
from minigpt.server.middleware import RequestValidationMiddleware
from minigpt.server.openai_api import create_openai_router
from minigpt.server.responses import add_exception_handlers, create_json_response
from minigpt.validation import validate_integer

DEFAULT_SLOT_COUNT = 16
DEFAULT_QUEUE_SIZE = 256


def create_app(
    model: Model,
    name: str = "minigpt",
    slots: int | None = None,
    queue: int = DEFAULT_QUEUE_SIZE,
    hosts: Iterable[str] = (),
) -> FastAPI:
    """Create an application that serves `model` as `name`.

    Up to `slots` sequences run concurrently, and up to `queue` more are queued. `hosts` lists the allowed values of the
    Host header in addition to the loopback names.
    """
    if slots is None:
        slots = model.limit_slot_count(DEFAULT_SLOT_COUNT, model.config.n_positions)
    slot_count = validate_integer("slots", slots, minimum=1)
    validate_integer("queue", queue, minimum=0)
    _warm_up_model(model)
    engine = Engine(model, slot_count, queue)

    @asynccontextmanager
    async def run_engine(_: FastAPI) -> AsyncIterator[None]:
        with engine.start_thread():
            yield

    app = FastAPI(lifespan=run_engine, openapi_url=None)  # FastAPI's documentation pages load third-party scripts
    app.state.engine = engine

    @app.get("/health")
    async def get_health() -> Response:
        counts = {"running": len(engine.scheduler.running), "waiting": len(engine.scheduler.waiting)}
        return create_json_response({"status": "ok", **counts, "slots": slot_count, "queue": queue})

    app.include_router(create_openai_router(model, name, engine))
    add_explorer_routes(app, model, name, engine)
    app.add_middleware(RequestValidationMiddleware, allowed_hosts=hosts)
    add_exception_handlers(app)
    return app


def _warm_up_model(model: Model) -> None:
    """Compile the kernels of `model` at startup, to exclude compilation from the first request's latency."""
    guesses(model, [0] * min(model.config.n_positions, 16))  # raises if the logits are not finite
    model.generate([0, 0][: model.config.n_positions], 4, ignore_eos=True)
    if model.tokenizer:
        model.tokenizer.encode(model.tokenizer.decode([0]))

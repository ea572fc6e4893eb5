"""The response to a completion or chat request: one JSON object, or a stream of server-sent events."""

import secrets
import time
from collections.abc import Sequence

from fastapi import Response
from starlette.types import Receive, Scope, Send

from minigpt.generation.request import Request
from minigpt.server import limits
from minigpt.server.choices import Choice
from minigpt.server.engine import Engine
from minigpt.server.protocol import GenerationRequest
from minigpt.server.request_group import RequestGroup, SequenceUpdate
from minigpt.server.responses import APIError, Json, create_json_response, encode_json


class GenerationResponse(Response):
    """An ASGI response that submits its requests on start, and aborts unfinished ones on exit or cancellation."""

    def __init__(self, engine: Engine, body: GenerationRequest, choices: Sequence[Choice], metadata: Json) -> None:
        super().__init__()
        self.engine, self.request_body, self.choices = engine, body, choices
        self.requests = [choice.request for choice in choices]
        self.metadata = {
            "id": f"{choices[0].ID_PREFIX}-{secrets.token_hex(12)}",
            "object": choices[0].CHUNK_OBJECT_TYPE if body.stream else choices[0].OBJECT_TYPE,
            "created": int(time.time()),
            **metadata,
        }
        logprob_count = sum(map(_count_max_logprobs, self.requests))
        if logprob_count > limits.MAX_LOGPROBS:
            message = f"logprobs asks for up to {logprob_count:,} log-probabilities"
            raise APIError(f"{message}, but the limit is {limits.MAX_LOGPROBS:,}", "logprobs")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.engine.submit_requests(self.requests, self.request_body.stream) as group:
            if self.request_body.stream:
                await self._stream_updates(group, send)
                return
            all_updates = [update async for updates in group for update in updates]
        all_updates.sort(key=lambda update: update.choice_index)
        choices = [self._render_choice(update) for update in all_updates]
        response = create_json_response({**self.metadata, "choices": choices, "usage": self._compute_usage()})
        await response(scope, receive, send)

    async def _stream_updates(self, group: RequestGroup, send: Send) -> None:
        async def send_events(*events: str, more_body: bool = True) -> None:
            text = "".join(f"data: {event}\n\n" for event in events)
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more_body})

        headers = [(b"content-type", b"text/event-stream; charset=utf-8")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for updates in group:
                chunks = [{**self.metadata, "choices": [self._render_choice(update)]} for update in updates]
                await send_events(*map(encode_json, chunks))
            if self.request_body.stream_options.include_usage:
                await send_events(encode_json({**self.metadata, "choices": [], "usage": self._compute_usage()}))
        except APIError as error:  # status 200 is already sent, so the error becomes an event
            await send_events(encode_json(error.create_body()))
        await send_events("[DONE]", more_body=False)

    def _render_choice(self, update: SequenceUpdate) -> Json:
        return self.choices[update.choice_index].render_update(update, self.request_body.stream)

    def _compute_usage(self) -> dict[str, int]:
        prompt_tokens = sum(len(choice.prompt_ids) for choice in self.choices[:: self.request_body.n])
        completion_tokens = sum(len(request.output_ids) for request in self.requests)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }


def _count_max_logprobs(request: Request) -> int:
    """Return an upper bound on the number of log-probabilities that `request` produces."""
    if request.top_logprob_count is None:
        return 0
    prompt_token_count = len(request.window) if request.needs_prompt_logprobs else 0
    return (prompt_token_count + request.remaining_token_count) * (1 + request.top_logprob_count)

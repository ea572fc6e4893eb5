"""ASGI middleware that validates Host, Origin and the body, and cancels the handler if the client disconnects.

Any web page can cause a browser to send requests to localhost. Checking Origin rejects these cross-origin requests.
Checking Host rejects DNS rebinding, in which a site resolves its own name to 127.0.0.1 to become same-origin.
"""

import asyncio
import re
from collections.abc import Iterable

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from minigpt.server import limits
from minigpt.server.responses import APIError

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
CONTENT_SECURITY_POLICY = b"default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
RESPONSE_HEADERS = [
    (b"content-security-policy", CONTENT_SECURITY_POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-cache"),
]


def parse_hostname(host: str) -> str:
    """Return `host` in lower case, without the port or the brackets around an IPv6 address."""
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::\d+)?", host)
    return (match[1] or match[2] if match else host).lower()


class RequestValidationMiddleware:
    def __init__(self, app: ASGIApp, allowed_hosts: Iterable[str]) -> None:
        self.app = app
        self.allowed_hosts = {*LOOPBACK_HOSTS, *map(parse_hostname, allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            self._validate_headers(request)
            body = await _read_body(request)
        except APIError as error:
            await error.create_response()(scope, receive, send)
        except ClientDisconnect:
            pass
        else:
            await self._run_handler(scope, body, receive, send)

    def _validate_headers(self, request: Request) -> None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        hostname, server_address = parse_hostname(host), (request.scope.get("server") or [None])[0]
        if hostname not in self.allowed_hosts and hostname != server_address:
            message = f"Host {host!r:.80} is not allowed: start the server with --allow-host to allow it"
            raise APIError(message, status=403, code="host_not_allowed")
        if origin is not None and origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}"):
            message = f"Origin {origin!r:.80} is not allowed: only same-origin requests are accepted"
            raise APIError(message, status=403, code="origin_not_allowed")

    async def _run_handler(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the application on the buffered `body`, and cancel it if the client disconnects."""
        request_messages: asyncio.Queue[Message] = asyncio.Queue()
        request_messages.put_nowait({"type": "http.request", "body": body})

        async def send_message_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *RESPONSE_HEADERS]
            await send(message)

        handler = asyncio.ensure_future(self.app(scope, request_messages.get, send_message_with_headers))
        disconnect = asyncio.ensure_future(receive())  # http.disconnect is the only message that can follow the body
        try:
            await asyncio.wait([handler, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            handler.cancel()
        await asyncio.wait([handler])
        if not handler.cancelled():
            handler.result()


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.MAX_BODY_BYTES:
            raise APIError(f"the body exceeds the limit of {limits.MAX_BODY_BYTES:,} bytes", status=413)
    content_type = request.headers.get("content-type", "")
    if body and content_type.partition(";")[0].strip().lower() != "application/json":
        raise APIError(f"Content-Type must be application/json, not {content_type!r:.80}", status=415)
    return bytes(body)

"""The HTTP server: it runs in the foreground for the command line, or on a background thread for a notebook."""

import os
import socket
import threading
from typing import Self, cast

import uvicorn
from fastapi import FastAPI

from minigpt.errors import MiniGPTError


class Server:
    """Binds `port` on construction, so that a port in use fails before the model loads. Port 0 selects a free port."""

    def __init__(self, host: str = "127.0.0.1", port: int = 8000) -> None:
        try:
            family, _, _, _, address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
            self._socket = socket.create_server((address[0], port), family=family, backlog=2048)
        except (OSError, OverflowError, UnicodeError) as error:
            reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
            raise MiniGPTError(f"cannot listen on {host} port {port}: {reason}") from error
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle's algorithm adds up to 40 ms
        self.address, self.port = self._socket.getsockname()[:2]
        url_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.address, self.address)
        self.url = f"http://[{url_host}]:{self.port}" if ":" in url_host else f"http://{url_host}:{self.port}"
        self._thread: threading.Thread | None = None

    def run(self, app: FastAPI) -> None:
        """Serve `app` on the calling thread until SIGINT."""
        self._create_uvicorn_server(app).run([self._socket])

    def start(self, app: FastAPI) -> Self:
        """Serve `app` on a background thread until `close` is called."""
        server = self._create_uvicorn_server(app)
        self._thread = threading.Thread(target=server.run, args=([self._socket],), daemon=True)
        self._thread.start()
        return self

    def close(self) -> None:
        if self._thread:
            self._uvicorn_server.should_exit = True
            self._thread.join()
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create_uvicorn_server(self, app: FastAPI) -> uvicorn.Server:
        config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none", timeout_graceful_shutdown=10)
        self._uvicorn_server = _UvicornServer(config)
        return self._uvicorn_server


class _UvicornServer(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Abort all requests first, since Uvicorn waits for open responses and a stream can last minutes."""
        cast(FastAPI, self.config.app).state.engine.abort_requests()
        await super().shutdown(sockets)

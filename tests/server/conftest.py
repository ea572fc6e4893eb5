"""Fixtures that serve tiny models on free loopback ports."""

import string
import threading
import time
from contextlib import ExitStack
from typing import Any, NamedTuple

import httpx
import openai
import pytest

from minigpt import Backend
from minigpt.server import Server, create_app
from minigpt.tokenizer.bpe import train_bpe

TEXT = "the cat sat on the mat, and the dog sat on the cat. naïve café " * 3 + string.printable
TIMEOUT_SECONDS = 600  # long enough that only a deadlock reaches it


class RunningServer(NamedTuple):
    model: Any
    url: str
    engine: Any
    http: httpx.Client
    openai: openai.OpenAI

    def create_completion(self, prompt="the cat", **options):
        return self.openai.completions.create(model="tiny", prompt=prompt, **options)

    def wait_for_health(self, **expected):
        """Poll /health until it reports the `expected` values."""
        wait_until(lambda: expected.items() <= self.http.get("/health").raise_for_status().json().items())

    def wait_for_sequence_count(self, expected):
        wait_until(lambda: self.engine.sequence_count == expected)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT_SECONDS} s"
        time.sleep(0.002)


@pytest.fixture(scope="session")
def create_text_model(tiny_model):
    """Return a factory of tiny models with a byte-level BPE tokenizer."""
    tokenizer = train_bpe(TEXT, 280, Backend())

    def create_model(backend="numpy", **overrides):
        config = {"vocab_size": tokenizer.vocab_size, "n_positions": 48} | overrides
        return tiny_model(backend, tokenizer=tokenizer, **config)

    return create_model


def manage_servers():
    """Yield a function that starts a server, and close all the started servers on teardown."""
    with ExitStack() as stack:

        def start_server(model, **options):
            app = create_app(model, "tiny", **options)
            url = stack.enter_context(Server(port=0)).start(app).url
            client_options = {"trust_env": False, "verify": False}  # verify=False skips loading certificates
            http = stack.enter_context(httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, **client_options))
            http_client = openai.DefaultHttpxClient(**client_options)
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http_client)
            return RunningServer(model, url, app.state.engine, http, stack.enter_context(client))

        yield start_server


start_server = pytest.fixture(manage_servers, name="start_server")
start_module_server = pytest.fixture(manage_servers, scope="module", name="start_module_server")


@pytest.fixture(scope="module")
def server(start_module_server, create_text_model):
    return start_module_server(create_text_model())


@pytest.fixture
def start_stepped_server(start_server):
    """Return a factory of (server, semaphore, batch sizes). Each forward pass waits for a release of the semaphore."""
    step_semaphore, batch_sizes = threading.Semaphore(0), []

    def start_blocking_server(model, **options):
        server = start_server(model, **options)
        run_forward = server.engine.scheduler.runner.run_forward

        def run_forward_when_released(params, chunks):
            while not step_semaphore.acquire(timeout=0.001) and server.engine.sequence_count:
                pass
            batch_sizes.append(len(chunks))
            return run_forward(params, chunks)

        server.engine.scheduler.runner.run_forward = run_forward_when_released
        return server, step_semaphore, batch_sizes

    yield start_blocking_server
    step_semaphore.release(100_000)

"""Concurrent clients: continuous batching, the bounded queue, and cleanup after a disconnection."""

import gc
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import openai
import pytest

from minigpt.generation.request import Request

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
LONG_REQUEST = {"prompt": "a", "max_tokens": 4096, "ignore_eos": True}


def send_request(server, body, path="/v1/completions"):
    """POST `body` to `path` on `server`, and return the open socket."""
    address, content = urlsplit(server.url), json.dumps(body)
    connection = socket.create_connection((address.hostname, address.port))
    headers = f"POST {path} HTTP/1.0\r\nHost: {address.netloc}\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{headers}Content-Length: {len(content)}\r\n\r\n{content}".encode())
    return connection


def read_response(connection):
    with connection, connection.makefile("rb") as file:
        return json.loads(file.read().partition(b"\r\n\r\n")[2])


def test_new_requests_are_added_to_running_batch(start_stepped_server, create_text_model):
    server, step_semaphore, batch_sizes = start_stepped_server(create_text_model())
    bodies = [{"prompt": "the cat"[:n], "max_tokens": 8, "seed": n, "ignore_eos": True} for n in (1, 3, 5, 7)]
    connections = [send_request(server, bodies[0])]
    server.wait_for_health(running=1)
    connections += [send_request(server, body) for body in bodies[1:]]
    server.wait_for_sequence_count(4)
    step_semaphore.release(100)
    for connection, body in zip(connections, bodies, strict=True):
        expected = server.model.generate(body.pop("prompt"), temperature=1, **body)
        assert read_response(connection)["choices"][0]["text"] == expected.text
    assert batch_sizes == [1, 3] + [4] * 7


@pytest.mark.parametrize("stream", [False, True])
def test_disconnection_frees_slot_and_queue_capacity(start_stepped_server, create_text_model, stream):
    server, _, batch_sizes = start_stepped_server(create_text_model(), slots=1, queue=1)
    with (
        send_request(server, LONG_REQUEST | {"stream": stream}),
        send_request(server, LONG_REQUEST | {"stream": stream}),
    ):
        server.wait_for_sequence_count(2)
        with pytest.raises(openai.RateLimitError, match="full") as error_info:
            server.create_completion(stream=stream)
        server.wait_for_health(status="ok", running=1, slots=1, queue=1)
        assert error_info.value.response.headers["Retry-After"] == "1"
        assert server.http.post("/v1/embeddings", json={"input": "a"}).status_code == 429
    server.wait_for_health(running=0, waiting=0)
    server.wait_for_sequence_count(0)
    assert len(batch_sizes) < 10
    with pytest.raises(openai.BadRequestError, match="3 sequences, but the server's capacity is 2"):
        server.create_completion(n=3)


@pytest.mark.parametrize("stream", [False, True])
def test_server_recovers_from_a_failed_step(start_server, create_text_model, monkeypatch, stream):
    server = start_server(create_text_model())
    with monkeypatch.context() as patch:
        patch.setattr(server.engine.scheduler.runner, "run_forward", lambda *_: 1 / 0)
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(server.create_completion(stream=stream))
    assert (
        server.create_completion(seed=0).choices[0].text
        == server.model.generate("the cat", 16, temperature=1, seed=0).text
    )


def test_concurrent_requests_with_disconnections_leak_no_requests(start_server, create_text_model):
    def count_live_requests():
        gc.collect()
        return sum(type(instance) is Request for instance in gc.get_objects())

    server, initial_count = start_server(create_text_model()), count_live_requests()
    bodies = [{"prompt": f"the {n}", "max_tokens": 4, "seed": n} for n in range(200)]
    connections = [
        send_request(server, b if n % 4 else LONG_REQUEST | {"stream": n % 8 == 0}) for n, b in enumerate(bodies)
    ]
    for connection in connections[::4]:
        connection.close()
    expected = server.model.generate_batch([body["prompt"] for body in bodies], 4, temperature=1, seed=range(200))
    for n, connection in enumerate(connections):
        if n % 4:
            assert read_response(connection)["choices"][0]["text"] == expected[n].text
    server.wait_for_sequence_count(0)
    server.openai.embeddings.create(model="tiny", input="a")  # returns after the engine has drained its command queue
    assert count_live_requests() <= initial_count


def test_explorer_tasks_run_between_decode_steps(server):
    with send_request(server, LONG_REQUEST | {"n": 2}), ThreadPoolExecutor(4) as pool:
        server.wait_for_health(running=2)
        texts = pool.map(lambda text: server.http.post("/explorer/text", json={"text": text}).json()["text"], "abcd")
        assert list(texts) == list("abcd")
        server.wait_for_health(running=2)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send Ctrl-C to one process")
def test_serve_command_exits_on_sigint(tiny_directory):
    command = [sys.executable, "-m", "minigpt", "serve", "--port", "0", "--model", tiny_directory, "--backend", "numpy"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options
    ) as process:
        try:
            with httpx.Client(base_url=process.stdout.readline().split()[-1], timeout=600, trust_env=False) as http:
                assert http.get("/v1/models").json()["data"][0]["id"] == tiny_directory.name
                with http.stream("POST", "/v1/completions", json=LONG_REQUEST | {"n": 64, "stream": True}) as stream:
                    lines = stream.iter_lines()
                    next(lines)
                    process.send_signal(signal.SIGINT)
                    assert any("shutting down" in line for line in lines)
            stderr = process.communicate(timeout=600)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert "Traceback" not in stderr

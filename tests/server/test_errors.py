"""Invalid requests get errors in OpenAI's format, whose messages name the cause."""

import socket
import sys
from urllib.parse import unquote

import numpy as np
import pytest

from minigpt import MiniGPTError
from minigpt.server import Server, create_app, limits

JSON_HEADERS = {"Content-Type": "application/json"}
MESSAGES = [{"role": "user", "content": "a"}]


def get_error_message(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert len(error["message"]) < 300
    return error["message"]


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"prompt": None}, "prompt is required"),
        ({"prompt": []}, "prompt must be"),
        ({"prompt": [1, "a"]}, "prompt must be"),
        ({"prompt": [True]}, "prompt must be"),
        ({"prompt": [10**30]}, "prompt must be"),
        ({"prompt": [-1]}, "token id -1"),
        ({"prompt": [[1], [999]]}, "token id 999"),
        ({"prompt": [1] * 49, "stream": True}, "49 tokens, but the model's context length is 48"),
        ({"prompt": ["a"] * 129}, "limit is 128"),
        ({"prompt": ["a"] * 2, "n": 65}, "limit of 128"),
        ({"n": 0}, "n should be"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 4097}, "4096"),
        ({"max_tokens": "5"}, "max_tokens should be a valid integer"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logprobs": 21}, "logprobs"),
        ({"logprobs": 20, "max_tokens": 4096, "n": 8}, "log-probabilities"),
        ({"stop": ["a"] * 17}, "stop has 17 strings, but the limit is 16"),
        ({"stop": "a" * 257}, "string of 257 characters, but the limit is 256"),
        ({"stop": {"a": 1}}, "stop must be"),
        ({"stop": [""]}, "stop must be"),
        ({"frequency_penalty": 0.5}, "does not support the field frequency_penalty"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"max_token": 5}, "max_token"),
    ],
)
def test_invalid_completion_field_is_rejected(server, fields, expected_message):
    assert expected_message in get_error_message(server.http.post("/v1/completions", json={"prompt": "a"} | fields))


@pytest.mark.parametrize(
    ("path", "body", "expected_message"),
    [
        ("/v1/chat/completions", {"messages": []}, "one or more messages"),
        ("/v1/chat/completions", {"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "z" * 99}]}, "messages has 117 tokens"),
        ("/v1/chat/completions", {"messages": MESSAGES, "tools": [{"type": "function"}]}, "tools"),
        ("/v1/chat/completions", {"messages": MESSAGES, "top_logprobs": 2}, "top_logprobs = 2 requires"),
        ("/v1/embeddings", {"input": ["a", ""]}, "input 1 is empty"),
        ("/v1/embeddings", {"input": "z" * 49}, "context length is 48"),
        ("/v1/embeddings", {"input": "a", "dimensions": 3}, "hidden size, 20, not 3"),
        ("/v1/embeddings", [1], "JSON object"),
        ("/detokenize", {"tokens": [-1]}, "token id -1"),
        ("/explorer/text", {}, "exactly one of the fields text and ids"),
        ("/explorer/lens", {"ids": [999]}, "token id 999"),
        ("/explorer/next", {"text": "a", "top_k": 0}, "top_k"),
    ],
)
def test_invalid_body_is_rejected_by_other_endpoints(server, path, body, expected_message):
    assert expected_message in get_error_message(server.http.post(path, json=body))


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "JSON object"),
        (b'{"prompt": ', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid UTF-8"),
        (b"[" * 100_000, "parsing"),
        (b'{"prompt": "a", "temperature": NaN}', "finite"),
    ],
    ids=range(5),
)
def test_malformed_json_is_rejected(server, content, expected_message):
    assert expected_message in get_error_message(
        server.http.post("/v1/completions", content=content, headers=JSON_HEADERS)
    )


def test_no_op_and_ignored_fields_are_accepted(server):
    no_op_fields = {"frequency_penalty": 0.0, "logit_bias": {}, "best_of": 1, "suffix": None, "user": "me", "stop": []}
    body = {"prompt": [1] * 49, "truncate": True, "seed": -1, "top_p": 0, "temperature": 1} | no_op_fields
    text = server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    assert text == server.model.generate([1] * 48, 16, temperature=0).text


def test_lone_surrogate_and_byte_order_mark_are_accepted(server):
    content = b'\xef\xbb\xbf{"prompt": "a\\ud800", "echo": true, "max_tokens": 0}'
    assert (
        server.http.post("/v1/completions", content=content, headers=JSON_HEADERS).json()["choices"][0]["text"]
        == "a\ufffd"
    )
    assert (
        server.http.post("/explorer/text", content=b'{"text": "\\ud800"}', headers=JSON_HEADERS).json()["text"]
        == "\ufffd"
    )


def test_oversized_body_and_wrong_content_type_are_rejected(server):
    large_body = b" " * (limits.MAX_BODY_BYTES + 1)
    for content in large_body, iter([large_body]):  # with and without Content-Length
        assert "2,097,152 bytes" in get_error_message(
            server.http.post("/v1/completions", content=content, headers=JSON_HEADERS), 413
        )
    assert "Content-Type" in get_error_message(server.http.post("/v1/completions", data={"prompt": "a"}), 415)


@pytest.mark.parametrize("path", ["/docs", "/v1/files", "/static/%2e%2e/app.py"])
def test_unknown_path_returns_404(server, path):
    assert get_error_message(server.http.get(path), 404) == f"this server has no route GET {unquote(path)}"


def test_untrusted_host_and_origin_are_rejected(start_server, create_text_model):
    server = start_server(create_text_model(), hosts=["Box.test"])
    port = server.url.rpartition(":")[2]

    def post_completion(**headers):
        return server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 0}, headers=headers)

    for host in "localhost", f"localhost:{port}", f"[::1]:{port}", f"box.TEST:{port}":
        assert (
            post_completion(Host=host).status_code
            == post_completion(Host=host, Origin=f"http://{host}").status_code
            == 200
        )
    for host in "other.test", f"localhost.other.test:{port}", f"localhost:{port}@other.test":
        assert "--allow-host" in get_error_message(post_completion(Host=host, Origin=f"http://{host}"), 403)
        get_error_message(server.http.get("/", headers={"Host": host}), 403)
    for origin in "http://other.test", "null", "http://127.0.0.1:1", f"{server.url}.other.test":
        assert f"Origin {origin!r} is not allowed" in get_error_message(post_completion(Origin=origin), 403)
    assert "access-control-allow-origin" not in post_completion().headers


def test_create_app_rejects_non_finite_weights(create_text_model):
    model = create_text_model()
    with model.weights.editing() as parameters:
        parameters["ln_f.bias"][0] = np.nan
    with pytest.raises(MiniGPTError, match="not finite"):
        create_app(model)


def test_port_in_use_fails_before_the_model_loads(cli):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        code, _, err = cli("serve", "--port", occupied_socket.getsockname()[1], "--model", "./missing")
    assert code == 1
    assert err.startswith("error: cannot listen on 127.0.0.1 port")


def test_default_host_is_loopback():
    with Server(port=0) as server:
        assert server.address == "127.0.0.1"


def test_missing_fastapi_error_includes_install_hint(cli, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("minigpt.server")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert cli("serve").err == 'error: this needs fastapi: run `pip install ".[serve]"` in a clone of minigpt\n'


def test_route_error_names_method_and_path(server):
    assert (
        get_error_message(server.http.post("/completions", json={}), 404)
        == "this server has no route POST /completions"
    )
    assert get_error_message(server.http.get("/v1/completions"), 405) == "this server has no route GET /v1/completions"

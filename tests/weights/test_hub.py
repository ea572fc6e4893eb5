"""`locate` with the real hub client, against a mock hub on localhost."""

import hashlib
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import typer
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

import minigpt
from minigpt.cli import build_app
from minigpt.lessons.lesson import Lesson
from minigpt.tokenizer import train_bpe
from minigpt_weights import WeightsError, locate

COMMIT = "a" * 40
CONFIG = {"model_type": "gpt2", "vocab_size": 5, "n_positions": 4, "n_embd": 2, "n_layer": 1, "n_head": 1}
SMALL_FILES = {"config.json": json.dumps(CONFIG).encode(), "tokenizer.json": b"{}"}


class HubRequestHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        name = self.path.rsplit("/", 1)[1]
        is_known = self.path.startswith(("/owner/model/", "/openai-community/gpt2/"))
        body = self.server.files.get(name) if is_known else None
        self.send_response(403 if name in self.server.forbidden else 404 if body is None else 200)
        if body is not None or not self.server.is_mirror:
            self.send_header("X-Repo-Commit", COMMIT)
        if body is None and not self.server.is_mirror:
            self.send_header("X-Error-Code", "EntryNotFound" if is_known else "RepoNotFound")
        self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), HubRequestHandler)
    server.files = SMALL_FILES | {"model.safetensors": b"weights", "pytorch_model.bin": b"pickle"}
    server.requests, server.forbidden = [], set()
    server.is_mirror = False  # a mirror's 404 has none of the hub's headers
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


def list_file_names(directory):
    return {path.name for path in directory.iterdir()}


@pytest.mark.parametrize("is_mirror", [False, True])
def test_only_needed_files_are_fetched_and_only_once(hub, is_mirror):
    hub.is_mirror = is_mirror
    assert list_file_names(locate("gpt2", weights=False)) == set(SMALL_FILES)
    directory = locate("gpt2")
    assert list_file_names(directory) == {*SMALL_FILES, "model.safetensors"}
    hub.requests.clear()
    assert locate("GPT2") == locate("openai-community/gpt2") == directory
    assert hub.requests == []


@pytest.mark.parametrize("missing_name", ["config.json", "tokenizer.json", "two.safetensors"])
def test_interrupted_download_is_completed(hub, missing_name):
    index = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}).encode()
    hub.files = SMALL_FILES | {"model.safetensors.index.json": index, "one.safetensors": b"1", "two.safetensors": b"2"}
    directory = locate("owner/model")
    (directory / missing_name).resolve().unlink()
    assert locate("owner/model") == directory
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == hub.files


def test_unsupported_architecture_is_rejected_before_weights_download(hub):
    hub.files["config.json"] = b'{"model_type": "llama"}'
    with pytest.raises(WeightsError, match="llama"):
        locate("owner/model")
    assert not any("safetensors" in request for request in hub.requests)


def test_pickle_only_model_is_rejected(hub):
    del hub.files["model.safetensors"]
    with pytest.raises(WeightsError, match="save_pretrained"):
        locate("owner/model")


def test_unknown_repository_and_offline_mode_raise(hub, monkeypatch):
    with pytest.raises(WeightsError, match="owner/typo is neither a directory nor a model"):
        locate("owner/typo")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(WeightsError, match=r"config\.json cannot be fetched"):
        locate("gpt2")


@pytest.mark.parametrize("typo", ["", "runz", "runs/shakespear", "./gpt2", "a/b/c"])
def test_mistyped_path_makes_no_hub_request(hub, tmp_path, typo):
    (tmp_path / "runs").mkdir()
    with pytest.raises(WeightsError, match="no directory"):
        locate(typo)
    assert hub.requests == []


def test_local_model_takes_precedence_over_short_name(hub, tmp_path):
    (tmp_path / "gpt2").mkdir()
    assert locate("gpt2").name == COMMIT
    (tmp_path / "gpt2/config.json").touch()
    assert locate("gpt2").resolve() == (tmp_path / "gpt2").resolve()
    with pytest.raises(WeightsError, match="is a file"):
        locate("gpt2/config.json")


def test_cache_hit_does_not_import_hub_client(hub, monkeypatch):
    locate("gpt2")
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = "import sys, minigpt_weights; minigpt_weights.locate('gpt2'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "huggingface_hub.file_download" not in modules


def test_cache_layout_matches_hub_client(hub):
    hub.is_mirror = True
    directory = locate("owner/model")
    assert try_to_load_from_cache("owner/model", "config.json") == str(directory / "config.json")
    assert not isinstance(try_to_load_from_cache("owner/model", "added_tokens.json"), str | None)  # known to be absent


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
@pytest.mark.parametrize("seconds", [1_500_000_000, 10**30])
def test_timeout_is_clamped_to_platform_limit(hub, monkeypatch, name, seconds):
    monkeypatch.setattr(constants, name, seconds)
    assert (locate("gpt2") / "model.safetensors").read_bytes() == b"weights"


@pytest.fixture
def model_directory(hub, tiny_model, tmp_path):
    """Save a model whose tokenizer and stop tokens depend on each optional file, and serve it from the hub."""
    directory = tmp_path / "local"
    tiny_model(tokenizer=train_bpe("hi hi", 258, minigpt.Backend()), vocab_size=264, n_positions=64).save(directory)
    optional_files = {
        "tokenizer_config.json": "{}",
        "added_tokens.json": '{"<tool>": 258, "<end>": 259}',
        "special_tokens_map.json": '{"eos_token": "<end>"}',
        "chat_template.jinja": "{{ messages }}",
        "generation_config.json": '{"eos_token_id": [259, 7]}',
    }
    for name, text in optional_files.items():
        (directory / name).write_text(text)
    hub.files = {path.name: path.read_bytes() for path in directory.iterdir()}
    return directory


def describe_model(source):
    model = minigpt.load(source, "numpy")
    tokenizer = model.tokenizer
    return tokenizer.encode("<tool>").tolist(), tokenizer.eot_id, tokenizer.chat_template, model.generation_config


def test_model_is_equal_by_hub_id_by_path_and_offline(model_directory, monkeypatch, caplog):
    expected = describe_model(model_directory)
    assert expected[:3] == ([258], 259, "{{ messages }}")
    assert describe_model("owner/model") == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert describe_model("owner/model") == expected
    assert not caplog.text


@pytest.mark.parametrize("failure", ["offline mode", "connection refused", "404 for every file"])
@pytest.mark.parametrize("vocabulary", [["tokenizer.json"], ["vocab.json", "merges.txt"]])
def test_partial_cache_loads_offline_and_is_completed_online(
    hub, model_directory, monkeypatch, caplog, failure, vocabulary
):
    for name in ["config.json", "model.safetensors", "tokenizer_config.json", *vocabulary]:
        hf_hub_download("owner/model", name)
    with monkeypatch.context() as patch:
        if failure == "offline mode":
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
        elif failure == "connection refused":
            with HTTPServer(("127.0.0.1", 0), HubRequestHandler) as closed:
                patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", f"http://127.0.0.1:{closed.server_port}/")
        else:
            patch.setattr(hub, "files", {})
            patch.setattr(hub, "is_mirror", True)
        assert minigpt.load("owner/model", "numpy").tokenizer.vocab_size == 258
    assert "without checking the hub for added_tokens.json" in caplog.text
    assert describe_model("owner/model") == describe_model(model_directory)


@pytest.mark.parametrize("weights", [False, True])
def test_failed_optional_download_raises_on_every_attempt(hub, model_directory, weights):
    hub.forbidden.add("added_tokens.json")
    for _ in range(2):
        with pytest.raises(WeightsError, match=r"added_tokens\.json"):
            locate("owner/model", weights)


def test_cached_weights_without_their_tokenizer_do_not_load_offline(model_directory, monkeypatch):
    for name in ["config.json", "model.safetensors"]:
        hf_hub_download("owner/model", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(WeightsError, match=r"tokenizer.*cannot be fetched"):
        locate("owner/model")


@pytest.fixture
def local_gpt2(model_directory, tiny_directory, tmp_path):
    """Serve `model_directory` as the hub's gpt2, and copy `tiny_directory` to ./gpt2 and ./openai-community/gpt2."""
    shutil.copytree(tiny_directory, tmp_path / "gpt2")
    shutil.copytree(tiny_directory, tmp_path / "openai-community/gpt2")


def test_only_an_explicit_name_or_path_loads_a_directory_named_gpt2(local_gpt2):
    assert minigpt.load(backend="numpy").config.vocab_size == 264
    assert minigpt.load("hf://openai-community/gpt2", "numpy").config.vocab_size == 264
    assert minigpt.load("./gpt2", "numpy").config.vocab_size == 11
    assert minigpt.load("gpt2", "numpy").config.vocab_size == 11
    with pytest.raises(minigpt.MiniGPTError, match="expected owner/name"):
        minigpt.load("hf://../gpt2", "numpy")


@pytest.mark.parametrize("command", ["generate", "next", "tokenize"])
def test_command_defaults_to_hub_gpt2(local_gpt2, cli, tmp_path, command):
    result = cli(command, "XYZ", "--backend", "numpy")
    assert result.code == 0
    assert "model: openai-community/gpt2 (Hugging Face Hub)\n" in result.err
    assert f"model: {tmp_path / 'gpt2'}\n" in cli(command, "abc", "--backend", "numpy", "--model", "gpt2").err
    assert cli(command, "XYZ", "--backend", "numpy", "--model", "./gpt2").code == 1  # its vocabulary has no X


def test_no_command_defaults_to_a_name_that_a_directory_can_shadow():
    def list_defaults(command):
        yield from (parameter.default for parameter in command.params if parameter.name == "model")
        for subcommand in getattr(command, "commands", {}).values():
            yield from list_defaults(subcommand)

    assert set(list_defaults(typer.main.get_command(build_app()))) == {None, "hf://gpt2"}


@pytest.mark.parametrize("arguments", ["train train.txt --tokenizer gpt2 --width 16 --context 8", "sft sft.jsonl"])
def test_training_defaults_to_hub_gpt2(local_gpt2, cli, tmp_path, arguments):
    (tmp_path / "train.txt").write_text("hi there, " * 200)
    (tmp_path / "sft.jsonl").write_text('{"prompt": "hi", "completion": "there"}\n' * 20)
    expected = minigpt.load(backend="numpy").tokenizer
    result = cli(*arguments.split(), "--out", "run", "--steps", 1, "--backend", "numpy")
    assert result.code == 0, result.err
    assert minigpt.load("run", "numpy").tokenizer.vocab == expected.vocab


def test_lesson_defaults_to_hub_gpt2(local_gpt2):
    assert Lesson("tokens", backend="numpy").gpt.config.vocab_size == 264

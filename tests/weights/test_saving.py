"""`save` and `convert` replace only a model, and no signal or concurrent process exposes a mix of two models."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import minigpt
from minigpt.tokenizer import CharTokenizer, train_bpe

# For each line N of stdin, a child saves the model in argv[1] to argv[2], and gets the signal argv[3] before its
# file system call number N.
INTERRUPTED_SAVES = """
import os, signal, sys, minigpt
signal.signal(signal.SIGINT, signal.default_int_handler)
model = minigpt.load(sys.argv[1], "numpy")
model.save(sys.argv[1])  # the children inherit its imports

def interrupt_save(directory, signal_number, call_count):
    def count_call(event, arguments):
        nonlocal call_count
        if event in ("os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir", "os.chmod"):
            call_count -= 1
            if call_count == -1:
                signal.raise_signal(signal_number)
    sys.addaudithook(count_call)
    try:
        model.save(directory)
    except KeyboardInterrupt:
        os._exit(130)
    os._exit(0)

for line in sys.stdin:
    if os.fork() == 0:
        interrupt_save(sys.argv[2], int(sys.argv[3]), int(line))
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
# Saves the models in argv[2:] to argv[1] in turn, until it is killed.
REPEATED_SAVES = """
import itertools, sys, minigpt, minigpt.api
minigpt.api.detect_variant = lambda config: None  # it dominates the time of a small save
for model in itertools.cycle([minigpt.load(source, "numpy") for source in sys.argv[2:]]):
    model.save(sys.argv[1])
    print(flush=True)
"""


def read_tree(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def describe_model(directory):
    model = minigpt.load(directory, "numpy")
    return model.config, model.tokenizer.vocab, model.generation_config, model.weights.flat.tobytes()


@pytest.fixture
def model_versions(tiny_model, tmp_path):
    """Save two models with equal tensor shapes, so that a mix of their files would load."""
    old, new = tmp_path / "old", tmp_path / "new"
    tiny_model(tokenizer=train_bpe("hi hi", 258, minigpt.Backend()), vocab_size=258).save(old)
    (old / "generation_config.json").write_text('{"eos_token_id": 3}')
    tiny_model(tokenizer=CharTokenizer.from_text("xyz"), vocab_size=258, n_head=2, seed=1).save(new)
    return old, new


def edit_tensors(directory, changes):
    save_file(load_file(directory / "model.safetensors") | changes, directory / "model.safetensors")


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def assert_rejected_without_changes(directory, source, cli):
    before = read_tree(directory)
    with pytest.raises(minigpt.MiniGPTError, match="no model that minigpt can load"):
        minigpt.load(source, "numpy").save(directory)
    result = cli("convert", source, "--out", directory, "--force")
    assert result.code == 1
    assert "no model that minigpt can load" in result.err
    assert read_tree(directory) == before


@pytest.mark.parametrize(
    "names",
    [
        ["config.json", "vocab.json"],
        ["config.json"],
        ["vocab.json"],
        ["tokenizer.json"],
        ["generation_config.json"],
        ["model.safetensors"],
        ["model.safetensors.index.json", "model-00001-of-00001.safetensors"],
    ],
    ids=" ".join,
)
def test_save_rejects_unrelated_files_with_model_file_names(tiny_directory, tmp_path, cli, names):
    for name in names:
        (tmp_path / name).write_text('{"port": 8080}')
    assert_rejected_without_changes(tmp_path, tiny_directory, cli)


UNLOADABLE = {
    "llama": lambda directory: edit_config(directory, model_type="llama"),
    "other sizes": lambda directory: edit_config(directory, n_layer=3),
    "variant": lambda directory: edit_config(directory, model_type="minigpt-variant", variant={"parameters": "0"}),
    "classifier": lambda directory: edit_tensors(directory, {"score.weight": np.ones(3, "f4")}),
    "untied head": lambda directory: edit_tensors(directory, {"lm_head.weight": np.ones((11, 20), "f4")}),
    "pickle": lambda directory: (directory / "model.safetensors").rename(directory / "pytorch_model.bin"),
    "WordPiece": lambda directory: (directory / "tokenizer.json").write_text('{"model": {"type": "WordPiece"}}'),
}


@pytest.mark.parametrize("case", UNLOADABLE)
def test_save_rejects_directory_with_unloadable_model(tiny_directory, tmp_path, cli, case):
    directory = shutil.copytree(tiny_directory, tmp_path / "model")
    UNLOADABLE[case](directory)
    assert_rejected_without_changes(directory, tiny_directory, cli)


def test_save_preserves_other_files_and_unlisted_shards(model_versions):
    old, new = model_versions
    for directory, name in itertools.product(model_versions, ["app.py", "model-00001-of-00002.safetensors"]):
        (directory / name).write_text("user")
    minigpt.load(new, "numpy").save(old)
    assert read_tree(old) == read_tree(new)


@pytest.mark.parametrize("name", ["x.gguf", "x.GGUF", "model.safetensors", "x.pt", "x.onnx", "x.tar.gz"])
def test_output_with_file_extension_is_rejected(tiny_directory, tmp_path, cli, name):
    result = cli("convert", tiny_directory, "--out", tmp_path / name)
    assert result.code == 1
    assert f"cannot write a {(tmp_path / name).suffix} file" in result.err
    with pytest.raises(minigpt.MiniGPTError, match="Hugging Face model directory"):
        minigpt.load(tiny_directory, "numpy").save(tmp_path / name)
    assert read_tree(tmp_path) == {}


@pytest.mark.parametrize("name", ["lr-0.01", "gpt2.v2", "existing.pt"])
def test_other_dotted_names_are_directories(tiny_directory, tmp_path, cli, name):
    (tmp_path / "existing.pt").mkdir()
    assert cli("convert", tiny_directory, "--out", tmp_path / name).code == 0
    assert read_tree(tmp_path / name) == read_tree(tiny_directory)


@pytest.mark.skipif(os.name != "posix", reason="it forks and sends POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_signal_at_any_save_step_leaves_consistent_model(model_versions, tmp_path, signal_name):
    (old, new), directory, signal_number = model_versions, tmp_path / "model", signal.Signals[signal_name]
    expected, old_model, loaded_versions = list(map(describe_model, model_versions)), minigpt.load(old, "numpy"), []
    old_model.save(old)
    old_files = read_tree(old)
    shutil.copytree(old, directory)
    command = [sys.executable, "-c", INTERRUPTED_SAVES, new, directory, str(int(signal_number))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as saver:
        for call_count in itertools.count():
            print(call_count, file=saver.stdin, flush=True)
            exit_code = int(saver.stdout.readline())
            if exit_code == 0:
                break
            assert exit_code == (130 if signal_name == "SIGINT" else -9)
            after_signal = read_tree(directory)
            loaded_versions.append(expected.index(describe_model(directory)))
            assert read_tree(directory) == after_signal

            # A program that ignores the journal finds a complete version, or no weights.
            visible = {path: content for path, content in after_signal.items() if not str(path).startswith(".")}
            if signal_name == "SIGINT" or (directory / "model.safetensors").exists():
                assert visible in (old_files, read_tree(new))

            old_model.save(directory)
            assert read_tree(directory) == old_files
    assert loaded_versions == sorted(loaded_versions)
    assert set(loaded_versions) == {0, 1}
    assert read_tree(directory) == read_tree(new)


def test_loads_during_concurrent_saves_are_consistent(model_versions, tmp_path):
    expected, directory, loaded_versions = list(map(describe_model, model_versions)), tmp_path / "model", []
    with ExitStack() as stack:
        command = [sys.executable, "-c", REPEATED_SAVES, directory, *model_versions]
        savers = [stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)) for _ in range(2)]
        for saver in savers:
            stack.callback(saver.kill)
        for saver in savers:
            assert saver.stdout.readline()
        while len(loaded_versions) < 300 or len(set(loaded_versions)) < 2:
            loaded_versions.append(expected.index(describe_model(directory)))
            assert [saver.poll() for saver in savers] == [None, None]


def test_load_retries_if_save_occurs_between_tokenizer_and_weights(model_versions, monkeypatch):
    old, new = model_versions
    expected, new_model = describe_model(new), minigpt.load(new, "numpy")
    load_tokenizer = minigpt.loading.load_tokenizer

    def load_racing_tokenizer(directory, ops):
        tokenizer = load_tokenizer(directory, ops)
        new_model.save(old)
        return tokenizer

    monkeypatch.setattr(minigpt.loading, "load_tokenizer", load_racing_tokenizer)
    assert describe_model(old) == expected

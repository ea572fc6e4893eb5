"""The `check` and `bench` commands, run on incorrect user-defined backends."""

import json
import sys

import pytest

SOURCE = """
from minigpt import Backend

class Truncated(Backend):
    def layer_norm(self, x, norm, epsilon):
        out = Backend.layer_norm(x, norm, epsilon)
        out[..., 1024:] = 0
        return out

class Raising(Backend):
    def layer_norm(self, x, norm, epsilon):
        raise RuntimeError("not implemented")

class Misspelt(Backend):
    def layernorm(self, x, norm, epsilon):
        return x
"""
BENCH = "bench", "--op", "layer_norm", "--seconds", 0, "--backend", "numpy"


@pytest.fixture(autouse=True)
def incorrect_backend_module(tmp_path, monkeypatch):
    (tmp_path / "incorrect.py").write_text(SOURCE, encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("incorrect", None)


def test_check_detects_mismatch_past_1024_channels(cli):
    code, _, err = cli("check", "--backend", "incorrect:Truncated", "--op", "layer_norm")
    assert (code, err.splitlines()[-1]) == (1, "error: mismatch in layer_norm")


@pytest.mark.parametrize("command", ["check", "bench"])
def test_misspelt_backend_method_prints_one_line_error(cli, command):
    code, out, err = cli(command, "--backend", "incorrect:Misspelt")
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert "'layernorm'" in err
    assert "'layer_norm'" in err


@pytest.mark.parametrize("shape", [[], ["--shape", "2,1600"]], ids=["table", "user's shape"])
def test_bench_marks_mismatching_kernel(cli, shape):
    arguments = *BENCH, "--backend", "incorrect:Truncated", *shape
    rows = json.loads(cli(*arguments, "--json").out)
    assert {(row["backend"], row["passed"]) for row in rows} == {("numpy", True), ("Truncated", False)}
    _, out, err = cli(*arguments)
    assert {line.split()[-1] for line in out.splitlines() if "Truncated" in line} == {"MISMATCH"}
    assert "mismatch on Truncated: layer_norm at" in err


def test_bench_does_not_time_a_kernel_that_raises(cli):
    arguments = *BENCH, "--backend", "incorrect:Raising", "--shape", "2,5"
    _, row = json.loads(cli(*arguments, "--json").out)
    assert (row["passed"], row["seconds"]) == (False, None)
    _, out, err = cli(*arguments)
    assert out.splitlines()[-1].split() == ["Raising", "MISMATCH"]
    assert "RuntimeError: not implemented" in err

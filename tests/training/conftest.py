"""A small corpus, and fixtures that train a tiny model on it."""

import os
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from minigpt.training.monitor import Monitor

TINY_SETTINGS = {"layers": 1, "heads": 2, "width": 16, "context": 8, "batch": 3, "warmup": 2, "eval_tokens": 64}


@pytest.fixture
def corpus_path(tmp_path):
    words = np.random.default_rng(0).choice(["the cat ", "a dog ", "sat.\n", "ran.\n", "naïve "], 400)
    (tmp_path / "corpus.txt").write_text("".join(words), encoding="utf-8")
    return tmp_path / "corpus.txt"


@pytest.fixture
def disable_plots(monkeypatch):
    monkeypatch.setattr(Monitor, "_update_plot", lambda self: None)


@pytest.fixture
def run_training(corpus_path, tmp_path, disable_plots):
    """Return a function that trains a tiny model on `corpus_path`, with tmp_path / name as the output directory."""
    from minigpt.training.pretraining import train_on_text

    def train_tiny_model(name, files=(corpus_path,), backend="numpy", **options):
        defaults = {} if options.get("resume") or options.get("model") else TINY_SETTINGS
        return train_on_text(files, tmp_path / name, backend=backend, **defaults | options)

    return train_tiny_model


@pytest.fixture
def read_weights(tmp_path):
    """Return a function that reads the weights in tmp_path / name, concatenated in order of name."""
    return lambda name: np.concatenate(
        [array.ravel() for _, array in sorted(load_file(tmp_path / name / "model.safetensors").items())]
    )


@pytest.fixture
def build_command(corpus_path, tmp_path):
    """Return a function that builds the command line of the same run. Its process first executes `setup_code`."""

    def build_arguments(name, *flags, setup_code=""):
        setting_flags = [
            argument for key, value in TINY_SETTINGS.items() for argument in (f"--{key.replace('_', '-')}", value)
        ]
        script = f"import sys; sys.modules['matplotlib'] = None\n{setup_code}\nfrom minigpt.cli import main; main()"
        arguments = sys.executable, "-c", script, "train", corpus_path, "--out", tmp_path / name, "--backend", "numpy"
        return [str(argument) for argument in (*arguments, *setting_flags, *flags)]

    return build_arguments


@pytest.fixture
def require_posix():
    if os.name != "posix":
        pytest.skip("sends POSIX signals")

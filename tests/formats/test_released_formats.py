"""Backward compatibility: each release's models, checkpoints and rankings load, and training resumes identically.

write_fixtures.py generated each archive. Its `variant` model was saved with the edits of docs/changing-the-model.md,
and is loaded in tests/model/test_variants.py.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import minigpt
from minigpt.alignment import load_reward

RUNS = ["train", "train-bpe", "fine-tune", "sft", "reward", "dpo", "ppo"]


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*.tar.xz")), ids=lambda archive: archive.name)
def expected_results(request, tmp_path, monkeypatch):
    """Unpack a release's files into the working directory, and return the results that it computed."""
    shutil.unpack_archive(request.param, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    expected_results = json.loads(Path("expected.json").read_bytes())
    for state_path in tmp_path.glob("*/state-*.safetensors"):
        relocate_paths(state_path, expected_results["directory"], tmp_path.as_posix())
    return expected_results


def relocate_paths(state_path, old_directory, new_directory):
    with safe_open(state_path, "numpy") as file:
        metadata = file.metadata()
    metadata["state"] = metadata["state"].replace(f'"{old_directory}/', f'"{new_directory}/')
    save_file({name: array.copy() for name, array in load_file(state_path).items()}, state_path, metadata)


@pytest.mark.parametrize("name", ["model", *RUNS])
def test_model_matches_stored_logits(expected_results, name):
    logits = minigpt.load(name, "numpy").logits(expected_results["ids"])
    np.testing.assert_allclose(logits[-1, :8], expected_results["logits"][name], atol=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_resumed_run_matches_release_metrics(expected_results, cli, name):
    resumed = expected_results["resumed"][name]
    outcome = cli(resumed["subcommand"], "--out", name, "--resume", "--json", "--backend", "numpy")
    assert outcome.code == 0, outcome.err
    metrics = json.loads(outcome.out)
    assert metrics["step"] == 4
    assert {key: metrics[key] for key in resumed["metrics"]} == pytest.approx(resumed["metrics"], rel=1e-3, abs=1e-5)


def test_reward_model_matches_stored_reward(expected_results):
    assert load_reward("reward", "numpy")("a cat?", "cat") == pytest.approx(expected_results["reward"], abs=1e-4)


def test_rankings_are_read_for_training(expected_results, cli):
    outcome = cli(
        "dpo", "rankings.jsonl", "--model", "sft", "--out", "new", "--steps", 1, "--json", "--backend", "numpy"
    )
    assert outcome.code == 0, outcome.err
    assert json.loads(outcome.out)["records"] == 2

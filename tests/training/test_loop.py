"""The training loop: its output files, exact resumption, and the atomicity of checkpoints."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import minigpt
from minigpt import MiniGPTError
from minigpt.training import locking, loop, state_file
from minigpt.training.checkpoint import open_run
from minigpt.training.config import TrainingConfig
from minigpt.training.next_token import NextTokenObjective
from minigpt.training.objective import Objective, create_rng


def read_metrics(directory):
    lines = (directory / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) | {"seconds": 0} for line in lines]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_resumed_run_is_bit_identical(run_training, read_weights, tmp_path, backend, precision):
    options = {"steps": 12, "dropout": 0.2, "eval_every": 8, "precision": precision, "backend": backend}
    run_training("uninterrupted", **options)
    assert run_training("resumed", stop_at=5, **options)["step"] == 5
    run_training("resumed", files=(), resume=True, backend=backend)
    assert read_weights("resumed").tobytes() == read_weights("uninterrupted").tobytes()
    assert read_weights("resumed/best").tobytes() == read_weights("uninterrupted/best").tobytes()
    assert read_metrics(tmp_path / "resumed") == read_metrics(tmp_path / "uninterrupted")
    assert [file.name for file in (tmp_path / "resumed").glob("state-*")] == ["state-12.safetensors"]


def test_finished_run_can_be_extended(run_training, read_weights):
    run_training("uninterrupted", steps=12, warmup=20)
    run_training("resumed", steps=5, warmup=20)
    assert run_training("resumed", resume=True)["step"] == 5
    run_training("resumed", resume=True, steps=12)
    assert read_weights("resumed").tobytes() == read_weights("uninterrupted").tobytes()


def test_best_is_the_lowest_validation_loss_across_a_resume(run_training, read_weights, monkeypatch):
    losses = [9.0, 3.0, 1.0, 2.0, 1.5]
    monkeypatch.setattr(
        NextTokenObjective,
        "compute_validation_metrics",
        lambda self, trainer: {"val_loss": losses[trainer.update_count]},
    )
    run_training("run", steps=4, eval_every=1, stop_at=2)
    at_step_2 = read_weights("run")
    result = run_training("run", resume=True)
    assert (result["val_loss"], result["best_step"], result["best_val_loss"]) == (1.5, 2, 1.0)
    assert read_weights("run/best").tobytes() == at_step_2.tobytes() != read_weights("run").tobytes()


def test_sigint_completes_the_step_and_saves_a_checkpoint(run_training, read_weights, monkeypatch):
    run_training("uninterrupted", steps=6)
    update = minigpt.Trainer.apply_gradients

    def interrupt_update(trainer):
        if trainer.update_count == 2:
            signal.raise_signal(signal.SIGINT)
        update(trainer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(minigpt.Trainer, "apply_gradients", interrupt_update)
        run_training("resumed", steps=6)
    assert run_training("resumed", resume=True, stop_at=3)["step"] == 3
    run_training("resumed", resume=True)
    assert read_weights("resumed").tobytes() == read_weights("uninterrupted").tobytes()


@pytest.mark.parametrize("losses", [[9, 3, 2, 1], [9, 1, 2, 3]], ids=["new-best", "earlier-best"])
def test_kill_at_any_file_operation_leaves_a_consistent_checkpoint(
    run_training, read_weights, tmp_path, monkeypatch, losses
):
    """Snapshot the directory before each rename, link and unlink, to simulate a SIGKILL at that point."""
    monkeypatch.setattr(
        NextTokenObjective,
        "compute_validation_metrics",
        lambda self, trainer: {"val_loss": losses[trainer.update_count]},
    )
    monkeypatch.setattr(NextTokenObjective, "generate_progress_sample", lambda self: None)
    options = {"steps": 3, "eval_every": 1, "early_stopping": True}
    run_training("uninterrupted", **options)
    run_training("run", stop_at=1, **options)
    versions, snapshots = {read_weights("run").tobytes()}, {}

    def add_snapshot_hook(operation):
        def snapshot_files(*arguments, **keywords):
            paths = [path.relative_to(tmp_path).as_posix() for path in (tmp_path / "run").rglob("*") if path.is_file()]
            key = frozenset(path for path in paths if "staging" not in path and "lock" not in path)
            if key not in snapshots:
                snapshots[key] = shutil.copytree(tmp_path / "run", tmp_path / f"snapshot-{len(snapshots)}").name
            return operation(*arguments, **keywords)

        return snapshot_files

    with monkeypatch.context() as patch:
        for name in "rename", "replace", "link", "unlink":
            patch.setattr(os, name, add_snapshot_hook(getattr(os, name)))
        run_training("run", resume=True, stop_at=2)
    versions.add(read_weights("run").tobytes())
    assert len(snapshots) > 8
    for name, subdirectory in itertools.product(snapshots.values(), ["", "best"]):
        minigpt.load(tmp_path / name / subdirectory, "numpy").save(tmp_path / "loaded")
        assert read_weights("loaded").tobytes() in versions
    for name in snapshots.values():
        run_training(name, resume=True)
        assert read_weights(name).tobytes() == read_weights("uninterrupted").tobytes()
        assert read_weights(f"{name}/best").tobytes() == read_weights("uninterrupted/best").tobytes()
        assert read_metrics(tmp_path / name) == read_metrics(tmp_path / "uninterrupted")


def test_load_during_a_checkpoint_reads_one_consistent_version(run_training, read_weights, tmp_path, monkeypatch):
    run_training("run", steps=4, stop_at=1)
    versions, read_bytes = {read_weights("run").tobytes()}, Path.read_bytes

    def inject_checkpoint(path):
        if path.name == "config.json":
            monkeypatch.setattr(Path, "read_bytes", read_bytes)
            run_training("run", resume=True)
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", inject_checkpoint)
    minigpt.load(tmp_path / "run", "numpy").save(tmp_path / "loaded")
    versions.add(read_weights("run").tobytes())
    assert len(versions) == 2
    assert read_weights("loaded").tobytes() in versions


def test_second_of_two_simultaneous_runs_is_rejected(run_training, read_weights, monkeypatch):
    barrier, acquire = threading.Barrier(2), filelock.FileLock.acquire

    def acquire_lock_concurrently(lock, *arguments, **keywords):
        if str(lock.lock_file).endswith(f"run{os.sep}{locking.LOCK}"):
            barrier.wait(60)  # both runs have found the directory empty
        return acquire(lock, *arguments, **keywords)

    monkeypatch.setattr(filelock.FileLock, "acquire", acquire_lock_concurrently)
    monkeypatch.setattr(locking, "LOCK_TIMEOUT_SECONDS", 60)
    with ThreadPoolExecutor(2) as pool:
        errors = [
            future.exception() for future in [pool.submit(run_training, "run", steps=2, seed=seed) for seed in (0, 1)]
        ]
    winning_seed = errors.index(None)
    assert "already holds a run" in str(errors[1 - winning_seed])
    run_training("alone", steps=2, seed=winning_seed)
    assert read_weights("run").tobytes() == read_weights("alone").tobytes()


def test_sigkill_during_a_save_preserves_the_checkpoint(run_training, read_weights, build_command, require_posix):
    setup_code = (
        "import os, minigpt.training.state_file as state_file; write = state_file.save_file\n"
        "def write_truncated(arrays, path, header):\n"
        "    write(arrays, path, header)\n"
        "    if path.name == 'state-4.safetensors': os.truncate(path, 100); os.kill(os.getpid(), 9)\n"
        "state_file.save_file = write_truncated"
    )
    process = subprocess.run(
        build_command("run", "--steps", 6, "--eval-every", 2, setup_code=setup_code), capture_output=True
    )
    assert process.returncode == -9
    run_training("run", resume=True)
    run_training("uninterrupted", steps=6, eval_every=2)
    assert read_weights("run").tobytes() == read_weights("uninterrupted").tobytes()


def test_full_disk_is_reported_and_preserves_the_checkpoint(run_training, read_weights, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run_training("run", steps=4, stop_at=2)
    initial_weights = read_weights("run")
    with monkeypatch.context() as patch, pytest.raises(MiniGPTError, match=r"cannot save step 4.*No space left"):
        patch.setattr(state_file, "save_file", raise_disk_full)
        run_training("run", resume=True)
    assert read_weights("run").tobytes() == initial_weights.tobytes()
    assert not list((tmp_path / "run").glob(".minigpt-*"))
    assert run_training("run", resume=True)["step"] == 4


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("options", [{"eval_every": 1}, {"eval_every": 9}, {"stop_at": 3}])
def test_diverged_run_does_not_overwrite_the_checkpoint(run_training, read_weights, options):
    run_training("run", steps=9, stop_at=2)
    initial_weights = read_weights("run")
    with pytest.raises(MiniGPTError, match=r"(lower --learning-rate|reduce learning_rate) \(currently"):
        run_training("run", resume=True, learning_rate=1e39, **options)
    assert read_weights("run").tobytes() == initial_weights.tobytes()


def test_existing_or_locked_output_directory_is_rejected(
    run_training, read_weights, tmp_path, corpus_path, monkeypatch
):
    monkeypatch.setattr(locking, "LOCK_TIMEOUT_SECONDS", 0)
    run_training("run", steps=1)
    initial_weights = read_weights("run")
    for name, message in (
        ("run", "already holds a run"),
        ("run/best", "not empty"),
        (".", "not empty"),
        (corpus_path, "a file"),
    ):
        with pytest.raises(MiniGPTError, match=message):
            run_training(name, steps=1, seed=1)
    with open_run(tmp_path / "run", resume=True), pytest.raises(MiniGPTError, match="another process"):
        run_training("run", resume=True, steps=2)
    assert read_weights("run").tobytes() == initial_weights.tobytes()


def test_directory_without_a_checkpoint_can_be_reused(run_training, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(NextTokenObjective, "run_step", lambda *_: 1 / 0)
        run_training("run", steps=2)
    run_training("run", steps=2)
    assert [row["step"] for row in read_metrics(tmp_path / "run")] == [0, 1, 2]


def test_resume_rejects_an_incompatible_or_corrupt_checkpoint(run_training, corpus_path, tmp_path):
    def assert_resume_fails(message, name="run", **options):
        with pytest.raises(MiniGPTError, match=message):
            run_training(name, resume=True, **options)

    run_training("run", steps=4, stop_at=2)
    assert_resume_fails("no checkpoint", "elsewhere")
    assert_resume_fails(r"keeps its width \(16\)", width=32)
    (tmp_path / "other.txt").write_bytes(corpus_path.read_bytes()[::-1].replace(b"\xaf\xc3", b""))
    assert_resume_fails("the data is not what", files=[tmp_path / "other.txt"])
    with open_run(tmp_path / "run", resume=True) as run, pytest.raises(MiniGPTError, match="another command"):
        TrainingConfig.resolve_config({}, run.saved_config)

    model = minigpt.load(tmp_path / "run", "numpy")
    minigpt.Trainer(model).step([[1, 2]])
    model.save(tmp_path / "run")
    assert_resume_fails("has changed since it was saved")
    state = tmp_path / "run" / "state-2.safetensors"
    save_file(load_file(state), state, {"format": "3"})
    assert_resume_fails("format 3, but this minigpt reads formats 1 and 2")
    state.write_bytes(state.read_bytes()[:50])
    assert_resume_fails(r"cannot read .*state-2")


class ScalarRegression(Objective):
    """Fits one parameter outside the model to samples of N(3, 1), and keeps a running total in `state`."""

    panels = (("error",),)

    def bind_trainer(self, trainer):
        self.parameter = np.zeros(1)
        self.d_parameter = trainer.add_parameter_group("parameter", self.parameter)

    def run_step(self, trainer, number):
        self.d_parameter += self.parameter - create_rng(number).normal(3)
        self.state["total"] = self.state.get("total", 0) + float(self.parameter[0])
        trainer.apply_gradients()
        return {"error": 3 - self.parameter[0], "total": self.state["total"], "tokens": 1}


def test_custom_objective_resumes_with_its_parameters_and_state(tiny_model, tmp_path, disable_plots):
    def train_scalar(name, resume=False, **options):
        with open_run(tmp_path / name, resume) as run:
            config = TrainingConfig.resolve_config(
                {"steps": 30, "learning_rate": 0.2, "warmup": 0} | options, run.saved_config
            )
            model = minigpt.load(run.path, "numpy") if resume else tiny_model()
            return loop.run_training_loop(ScalarRegression(model, "threes"), config, run) | {"seconds": 0}

    train_scalar("resumed", stop_at=9)
    assert train_scalar("resumed", resume=True) == (expected := train_scalar("uninterrupted"))
    assert abs(expected["error"]) < 1

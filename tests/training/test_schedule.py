"""The default number of steps, the warm-up, and early stopping."""

import json

import pytest

from minigpt.training.config import TrainingConfig
from minigpt.training.next_token import NextTokenObjective
from minigpt.training.pretraining_config import PretrainingConfig

MODEL_FLAGS = "--layers", 1, "--width", 16, "--context", 8, "--backend", "numpy"


def compute_default_schedule(token_count, **options):
    config = PretrainingConfig.resolve_config({"files": ["a.txt"]} | options)
    config = config.scale_default_schedule(options, token_count / (config.batch * (config.context or 256)))
    return config.steps, config.eval_every, config.warmup, config.early_stopping


@pytest.mark.parametrize(
    ("token_count", "options", "expected"),
    [
        (1_003_854, {}, (2000, 400, 100, True)),  # Tiny Shakespeare
        (304_000, {"model": "gpt2"}, (100, 50, 20, True)),
        (18_000, {}, (528, 36, 100, True)),
        (1_800, {}, (100, 5, 20, True)),
        (500, {"model": "gpt2"}, (100, 5, 20, True)),
        (18_000, {"steps": 3000}, (3000, 400, 100, False)),
        (18_000, {"steps": 3000, "early_stopping": True}, (3000, 36, 100, True)),
        (18_000, {"holdout": 0}, (528, 400, 100, False)),
        (1_800, {"warmup": 50, "eval_every": 7}, (250, 7, 50, True)),
    ],
)
def test_default_schedule_depends_on_corpus_size(token_count, options, expected):
    assert compute_default_schedule(token_count, **options) == expected


def read_learning_rates(directory):
    lines = (directory / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["learning_rate"] for line in lines[1:]]


@pytest.mark.parametrize("steps", [1, 3, 20])
def test_default_warmup_reaches_the_peak(cli, corpus_path, tiny_directory, tmp_path, disable_plots, steps):
    pairs = tmp_path / "pairs.jsonl"
    pairs.write_text(json.dumps({"prompt": "a", "chosen": "b", "rejected": "c"}), encoding="utf-8")
    commands = {
        "new": ("train", corpus_path, *MODEL_FLAGS),
        "tuned": ("train", corpus_path, "--model", tmp_path / "new", "--backend", "numpy"),
        "dpo": ("dpo", pairs, "--model", tiny_directory, "--backend", "numpy"),
    }
    for name, arguments in commands.items():
        outcome = cli(*arguments, "--out", tmp_path / name, "--steps", steps, "--learning-rate", 0.01)
        assert outcome.code == 0, outcome.err
        assert max(read_learning_rates(tmp_path / name)) == pytest.approx(0.01)


def test_warmup_is_recomputed_for_shortened_resumed_run():
    saved_config = vars(TrainingConfig(steps=2000, warmup=100))
    assert TrainingConfig.resolve_config({"steps": 20}, saved_config).warmup == 4
    assert TrainingConfig.resolve_config({"steps": 200}, saved_config).warmup == 100
    assert TrainingConfig.resolve_config({"steps": 20, "warmup": 50}, saved_config).warmup == 50


@pytest.fixture
def mock_overfitting(monkeypatch):
    """Mock a validation loss that, with `eval_every=2`, rises once at step 4 and is lowest at step 6."""
    losses = {0: 9.0, 2: 3.0, 4: 3.5, 6: 1.0}
    monkeypatch.setattr(
        NextTokenObjective,
        "compute_validation_metrics",
        lambda self, trainer: {"val_loss": losses.get(trainer.update_count, 2.0)},
    )
    monkeypatch.setattr(NextTokenObjective, "generate_progress_sample", lambda self: None)


def test_early_stopping_saves_best_model_to_output_directory(run_training, read_weights, mock_overfitting):
    metrics = run_training("run", eval_every=2)
    assert (metrics["step"], metrics["best_step"], metrics["model_step"]) == (12, 6, 6)
    run_training("step-6", eval_every=2, stop_at=6)
    assert read_weights("run").tobytes() == read_weights("step-6").tobytes()
    assert read_weights("run/best").tobytes() == read_weights("step-6").tobytes()
    assert run_training("run", resume=True) == metrics


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("stop_at", [4, 7, 9, 10])
def test_resumed_early_stopping_is_bit_identical(
    run_training, read_weights, tmp_path, mock_overfitting, backend, precision, stop_at
):
    options = {"eval_every": 2, "dropout": 0.1, "backend": backend, "precision": precision}
    expected = run_training("uninterrupted", **options)
    run_training("resumed", stop_at=stop_at, **options)
    assert run_training("resumed", resume=True, backend=backend) | {"seconds": 0} == expected | {"seconds": 0}
    assert read_weights("resumed").tobytes() == read_weights("uninterrupted").tobytes()
    for name in "uninterrupted", "resumed":  # exposes the latest weights
        assert run_training(name, resume=True, steps=14, backend=backend)["model_step"] == 14
    assert read_weights("resumed").tobytes() == read_weights("uninterrupted").tobytes()


def test_explicit_steps_continue_an_early_stopped_run_from_its_latest_weights(
    run_training, read_weights, mock_overfitting
):
    options = {"eval_every": 2, "learning_rate": 0.01, "final_rate": 0.01}
    assert run_training("uninterrupted", steps=16, **options)["step"] == 16
    assert run_training("resumed", **options)["step"] == 12
    run_training("resumed", resume=True, steps=16)
    assert read_weights("resumed").tobytes() == read_weights("uninterrupted").tobytes()
    assert read_weights("resumed").tobytes() != read_weights("resumed/best").tobytes()


def test_warning_is_logged_when_validation_loss_never_improves(run_training, monkeypatch, caplog):
    monkeypatch.setattr(
        NextTokenObjective, "compute_validation_metrics", lambda self, trainer: {"val_loss": 1.0 + trainer.update_count}
    )
    run_training("run", eval_every=1, stop_at=2)
    run_training("run", resume=True)
    assert "was 1.000 before training, and at best 2.000 after it" in caplog.text


def test_report_names_the_step_of_each_saved_model(cli, corpus_path, tmp_path, disable_plots, mock_overfitting):
    arguments = "train", corpus_path, *MODEL_FLAGS, "--eval-every", 2, "--out"
    assert cli(*arguments, tmp_path / "a").out == f"{tmp_path / 'a'}: step 6, val_loss 1.000\n"
    assert cli(*arguments, tmp_path / "b", "--steps", 14).out.splitlines() == [
        f"{tmp_path / 'b'}: step 14, val_loss 2.000",
        f"{tmp_path / 'b' / 'best'}: step 6, val_loss 1.000",
    ]

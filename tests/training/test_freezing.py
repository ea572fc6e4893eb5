"""Frozen parameters: `Trainer(freeze=...)` and `--freeze`."""

import json
from fnmatch import fnmatch

import numpy as np
import pytest
from safetensors.numpy import load_file

import minigpt
from minigpt import MiniGPTError, Trainer
from minigpt.training import memory
from minigpt.training.next_token import NextTokenObjective

BATCH = np.random.default_rng(0).integers(11, size=(3, 9))
PATTERNS = [
    ["wte.weight"],  # tied to the LM head, and first in the parameter buffer
    ["wpe.*", "h.0.*"],
    ["*.bias"],
    ["*.weight"],
    ["*.ln_1.weight", "h.1.mlp.c_fc.weight", "ln_f.*"],
]


def is_frozen(name, patterns):
    return any(fnmatch(name, pattern) for pattern in patterns)


def copy_parameters(model):
    return {name: model.ops.to_numpy(array).copy() for name, array in model.weights.named.items()}


def get_first_moments(trainer):
    """Overwrite the trainable parameters with AdamW's first moments, and return them by name."""
    for group in trainer.parameter_groups.values():
        group.values[...] = group.mean
    return copy_parameters(trainer.model)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("patterns", PATTERNS, ids=" ".join)
def test_only_trainable_parameters_change(tiny_model, backend, precision, patterns):
    model = tiny_model(backend, precision)
    initial = copy_parameters(model)
    trainer = Trainer(model, 0.01, weight_decay=0.5, freeze=patterns)
    for _ in range(3):
        trainer.step(BATCH)
    unchanged = [name for name, array in copy_parameters(model).items() if array.tobytes() == initial[name].tobytes()]
    assert unchanged == [name for name in initial if is_frozen(name, patterns)]


@pytest.mark.parametrize("patterns", PATTERNS, ids=" ".join)
def test_frozen_parameters_have_no_gradient_or_optimiser_state(tiny_model, backend, patterns):
    model = tiny_model(backend)
    groups = Trainer(model, freeze=patterns).parameter_groups.values()
    expected = sum(
        span.stop - span.start for name, span in model.weights.spans.items() if not is_frozen(name, patterns)
    )
    for attribute in "values", "grads", "mean", "mean_square":
        assert sum(getattr(group, attribute).size for group in groups) == expected


@pytest.mark.parametrize("patterns", PATTERNS, ids=" ".join)
def test_trainable_gradients_and_update_match_unfrozen_run(tiny_model, backend, patterns):
    trainers = [  # with β₁ = 0, the first moment is the gradient
        Trainer(tiny_model(backend), 0.01, betas=(0, 0), weight_decay=0.5, clip=None, freeze=freeze)
        for freeze in (patterns, ())
    ]
    for trainer in trainers:
        trainer.step(BATCH)
    parameters, expected_parameters = (copy_parameters(trainer.model) for trainer in trainers)
    grads, expected_grads = map(get_first_moments, trainers)
    trainable_names = [name for name in parameters if not is_frozen(name, patterns)]
    for name in trainable_names:
        np.testing.assert_array_equal(grads[name], expected_grads[name], err_msg=name)
        np.testing.assert_allclose(parameters[name], expected_parameters[name], atol=1e-7, err_msg=name)
    expected_norm = np.sqrt(sum(np.square(expected_grads[name]).sum() for name in trainable_names))
    assert trainers[0].grad_norm == pytest.approx(expected_norm, rel=1e-5)


@pytest.mark.parametrize(
    ("freeze", "message"),
    [("h.2.*", r"'h\.2\.\*' matches no parameter.*h\.\*\.ln_1\.weight"), ([3], "pattern 3"), ("*", "every parameter")],
)
def test_invalid_pattern_is_rejected(tiny_model, freeze, message):
    with pytest.raises(MiniGPTError, match=message):
        Trainer(tiny_model(), freeze=freeze)


@pytest.mark.parametrize("early_stopping", [False, True])
@pytest.mark.parametrize("patterns", PATTERNS[:3], ids=" ".join)
def test_resumed_run_is_bit_identical(run_training, read_weights, monkeypatch, backend, patterns, early_stopping):
    """With early stopping, step 3 is not the best, so its weights are restored from the state file."""
    losses = [9, 1, 2, 3, 0.5]
    monkeypatch.setattr(
        NextTokenObjective,
        "compute_validation_metrics",
        lambda self, trainer: {"val_loss": losses[trainer.update_count]},
    )
    monkeypatch.setattr(NextTokenObjective, "generate_progress_sample", lambda self: None)
    options = {"steps": 4, "eval_every": 1, "early_stopping": early_stopping, "freeze": patterns, "backend": backend}
    run_training("uninterrupted", **options)
    run_training("resumed", stop_at=3, **options)
    assert run_training("resumed", resume=True, backend=backend)["model_step"] == 4
    assert read_weights("resumed").tobytes() == read_weights("uninterrupted").tobytes()


def test_resume_rejects_different_patterns(run_training):
    run_training("run", steps=3, stop_at=1, freeze=["wte.*", "wpe.*"])
    with pytest.raises(MiniGPTError, match=r"keeps its freeze .*wpe.*wte"):
        run_training("run", resume=True, freeze="wte.*")
    assert run_training("run", resume=True, freeze=["wpe.*", "wte.*"])["step"] == 3


@pytest.mark.parametrize(
    ("flags", "toml"),
    [(["--freeze", "w?e.*", "--freeze", "h.0.*"], ""), ([], "freeze = ['w?e.*', 'h.0.*']")],
    ids=["flags", "toml"],
)
def test_command_freezes_parameters(cli, tiny_directory, tmp_path, disable_plots, flags, toml):
    (tmp_path / "text.txt").write_text("abc def " * 20, encoding="utf-8")
    (tmp_path / "run.toml").write_text(f"steps = 2\nbackend = 'numpy'\n{toml}", encoding="utf-8")
    arguments = "--model", tiny_directory, "--out", tmp_path / "run", "--config", tmp_path / "run.toml", "--json"
    outcome = cli("train", tmp_path / "text.txt", *arguments, *flags)
    assert json.loads(outcome.out)["step"] == 2
    initial, trained = (copy_parameters(minigpt.load(path, "numpy")) for path in (tiny_directory, tmp_path / "run"))
    unchanged = [name for name in initial if trained[name].tobytes() == initial[name].tobytes()]
    assert unchanged == [name for name in initial if name.startswith(("wte.", "wpe.", "h.0."))]
    spans = minigpt.load(tiny_directory, "numpy").weights.spans
    trainable_size = sum(span.stop - span.start for name, span in spans.items() if name not in unchanged)
    moments = load_file(tmp_path / "run" / "state-2.safetensors")
    assert sum(array.size for array in moments.values()) == 2 * trainable_size


@pytest.mark.parametrize(("backend_name", "copy_count"), [("numpy", 7), ("numba", 3)])
def test_memory_estimate_omits_the_optimiser_state_of_frozen_parameters(backend_name, copy_count):
    arguments = minigpt.get_backend(backend_name), minigpt.Config(300, 128, 64, 3, 4), "float32", 2, 16
    unfrozen = memory.estimate_memory(*arguments)["parameters"]
    frozen = memory.estimate_memory(*arguments, freeze=["w?e.weight"])["parameters"]
    scratch_size = 300 * 64
    assert unfrozen - frozen == 4 * (copy_count * (300 + 128) * 64 - scratch_size)


def test_freezing_reduces_memory_estimate_below_limit(run_training, monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 20_000_000)
    with pytest.raises(MiniGPTError, match="--freeze"):
        run_training("run", steps=1, width=256)
    assert run_training("run", steps=1, width=256, freeze="h.0.*")["step"] == 1

"""End-to-end use of a model on the GPU backend, compared with the NumPy reference."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigpt
from minigpt import interpret
from minigpt.testing import check_model
from minigpt.training.monitor import Monitor
from minigpt.training.objective import create_unquantised_view

PRECISIONS = ["float32", "bfloat16"]
CONFIG = minigpt.Config(vocab_size=37, n_positions=12, n_embd=16, n_layer=2, n_head=2)  # head size 8: tensor cores
BATCH = np.random.default_rng(0).integers(11, size=(3, 10))


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def copy_weights(model):
    return model.ops.to_numpy(model.weights.flat).copy()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_model_matches_reference(gpu, precision):
    assert [str(result) for result in check_model(gpu, precision, CONFIG) if not result.passed] == []


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 2**-7)])
def test_training_matches_reference_and_is_deterministic(gpu, tiny_model, precision, tolerance):
    """Compare logits, not weights: the key biases have zero gradient, so Adam amplifies their rounding errors."""

    def train_model(backend):
        model = tiny_model(backend, precision, dropout=0.1, n_embd=16, n_head=2)
        trainer = minigpt.Trainer(model, learning_rate=3e-3, clip=0.5)
        return [trainer.step(BATCH) for _ in range(4)], create_unquantised_view(model).logits(BATCH)

    (losses, actual), (expected_losses, expected) = train_model(gpu), train_model("numpy")
    np.testing.assert_allclose(losses, expected_losses, rtol=tolerance)
    assert losses[-1] < losses[0]
    assert compute_relative_error(actual, expected) < tolerance
    np.testing.assert_array_equal(train_model(gpu)[1], actual)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_batched_generation_matches_single_requests(gpu, tiny_model, precision):
    """Six rows use cuBLAS inside the graph, and a single row uses the fused GEMV kernel."""
    model, prompts = tiny_model(gpu, precision, n_head=2, n_layer=1), [list(range(1, n)) for n in range(2, 8)]
    batched = model.generate_batch(prompts, 5, seed=range(6))
    for seed, prompt in enumerate(prompts):
        np.testing.assert_array_equal(model.generate(prompt, 5, seed=seed).ids, batched[seed].ids)


def test_hooks_read_and_modify_numpy_arrays(gpu, tiny_model):
    def scale_activation(name, x):
        assert type(x) is np.ndarray
        x *= 0.9

    model, reference = tiny_model(gpu, n_head=2), tiny_model(n_head=2)
    activations = model.activations(BATCH)
    assert (
        max(
            compute_relative_error(activations[name], expected)
            for name, expected in reference.activations(BATCH).items()
        )
        < 1e-5
    )
    assert (
        compute_relative_error(model.logits(BATCH, scale_activation), reference.logits(BATCH, scale_activation)) < 1e-5
    )
    for hook in scale_activation, {"blocks.1.attn.pattern": scale_activation}:
        np.testing.assert_array_equal(*(m.generate([1, 2], 5, seed=0, hook=hook).ids for m in (model, reference)))


def test_attention_pattern_hook_uses_kernels_for_long_sequences(gpu, tiny_model):
    """70 tokens exceed MAX_NUMPY_SCORES, so `gather`, `linear` and `softmax` compute the pattern on the GPU."""
    ids = np.random.default_rng(0).integers(11, size=(2, 70))
    actual, expected = (
        tiny_model(backend, n_positions=70, n_head=2, n_layer=1).activations(ids) for backend in (gpu, "numpy")
    )
    assert compute_relative_error(actual["blocks.0.attn.pattern"], expected["blocks.0.attn.pattern"]) < 1e-5
    assert compute_relative_error(actual["blocks.0.attn.z"], expected["blocks.0.attn.z"]) < 1e-5


def test_interpretability_matches_reference(gpu, tiny_directory):
    model, reference = (minigpt.load(tiny_directory, backend) for backend in (gpu, "numpy"))
    for actual, expected in zip(*(interpret.logit_lens(m, "a bad", top=2) for m in (model, reference)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4)
    np.testing.assert_array_equal(interpret.embed_word(model, "a"), interpret.embed_word(reference, "a"))


def test_concurrent_calls_match_sequential_calls(gpu, tiny_model):
    model = tiny_model(gpu, n_head=1, n_layer=1)

    def run_request(seed):
        return model.generate([seed], 4, seed=seed).ids, model.gradients(BATCH[seed % 3][None])[1]["wte.weight"]

    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_equal(list(pool.map(run_request, range(6))), list(map(run_request, range(6))))


@pytest.fixture
def run_training(gpu, cli, tmp_path, monkeypatch):
    """Return a function of (backend, directory, *arguments) that runs a training command and returns its weights."""
    monkeypatch.setattr(Monitor, "_update_plot", lambda self: None)
    monkeypatch.setattr("minigpt.training.next_token.SAMPLE_CHARACTERS", 8)

    def run_command(backend, directory, *arguments):
        result = cli(*arguments, "--out", tmp_path / directory, "--backend", backend)
        assert result.code == 0, result.err
        return copy_weights(minigpt.load(tmp_path / directory, "numpy"))

    return run_command


@pytest.mark.parametrize("precision", PRECISIONS)
def test_resumed_training_matches_uninterrupted_training(run_training, tmp_path, precision):
    (text := tmp_path / "text.txt").write_text("the cat sat on the mat. " * 4, encoding="utf-8")
    sizes = "--layers", 1, "--width", 16, "--heads", 2, "--context", 8, "--batch", 2, "--dropout", 0.1
    command = "train", text, *sizes, "--steps", 3, "--precision", precision
    run_training("cupy", "resumed", *command, "--stop-at", 2)
    actual = run_training("cupy", "resumed", "train", text, "--resume")
    np.testing.assert_array_equal(actual, run_training("cupy", "uninterrupted", *command))


def test_alignment_matches_reference(run_training, tiny_directory, tmp_path):
    (data := tmp_path / "data.json").write_text(
        json.dumps(
            [{"prompt": "a", "chosen": "bc", "rejected": "d"}, {"prompt": "ef", "chosen": "g", "rejected": "hi"}]
        ),
        encoding="utf-8",
    )
    common = data, "--model", tiny_directory, "--steps", 2, "--holdout", 0, "--batch", 2, "--lr", 1e-3
    ppo = "--reward", tmp_path / "reward-numpy", "--max-tokens", 3, "--minibatch", 2
    for stage, options in {"reward": (), "dpo": (), "ppo": ppo}.items():
        expected, actual = (
            run_training(backend, f"{stage}-{backend}", stage, *common, *options) for backend in ("numpy", "cupy")
        )
        assert compute_relative_error(actual, expected) < 1e-3, stage

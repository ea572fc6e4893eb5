"""One optimisation step: accumulation, clipping, AdamW and the learning-rate schedule."""

import numpy as np
import pytest

import minigpt
from minigpt import MiniGPTError, Trainer
from minigpt.training.config import TrainingConfig


def create_ids(*shape, seed=0):
    return np.random.default_rng(seed).integers(11, size=shape)


def copy_weights(model):
    return model.ops.to_numpy(model.weights.flat).copy()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_losses_match_the_reference_and_decrease(tiny_model, backend, precision):
    models = tiny_model("numpy", "float64", dropout=0.1), tiny_model(backend, precision, dropout=0.1)
    trainers = [Trainer(model, 1e-2) for model in models]
    expected, actual = ([trainer.step(create_ids(3, 9)) for _ in range(8)] for trainer in trainers)
    np.testing.assert_allclose(actual, expected, atol=1e-4 if precision == "float32" else 3e-2)
    assert actual[-1] < 0.7 * actual[0]


def test_step_returns_the_previous_loss_and_generation_uses_the_new_weights(tiny_model, backend):
    model, batch = tiny_model(backend), np.tile([1, 2, 3], (2, 4))
    before = -model.score(batch).mean()
    model.generate([1], 3, temperature=0)
    trainer = Trainer(model, 3e-2)
    assert trainer.step(batch) == pytest.approx(before, abs=1e-5)
    for _ in range(30):
        trainer.step(batch)
    assert model.generate([1], 5, temperature=0).ids.tolist() == [2, 3, 1, 2, 3]


def test_unequal_micro_batches_weight_every_target_equally(tiny_model):
    model, short, long = tiny_model(precision="float64"), create_ids(1, 3), create_ids(2, 16, seed=1)
    (loss_2, grads_2), (loss_30, grads_30) = model.gradients(short), model.gradients(long)
    trainer = Trainer(model, betas=(0, 0), clip=None)  # Adam's mean is then the gradient itself
    assert trainer.step(short, long) == pytest.approx((2 * loss_2 + 30 * loss_30) / 32)
    model.weights.flat[:] = trainer.parameter_groups["model"].mean
    for name, grad in model.weights.named.items():
        np.testing.assert_allclose(grad, (2 * grads_2[name] + 30 * grads_30[name]) / 32, atol=1e-14)


def test_split_batch_preserves_update_with_dropout(tiny_model):
    unsplit, split, batch = *(tiny_model(precision="float64", dropout=0.3) for _ in range(2)), create_ids(5, 9)
    assert Trainer(unsplit, 1e-2).step(batch) == pytest.approx(Trainer(split, 1e-2).step(batch[:1], batch[1:]))
    np.testing.assert_allclose(copy_weights(split), copy_weights(unsplit), atol=1e-9)


def test_dropout_differs_between_steps(tiny_model):
    trainer = Trainer(tiny_model(dropout=0.3), learning_rate=0)
    assert trainer.step(create_ids(2, 9)) != trainer.step(create_ids(2, 9))


def test_non_finite_gradient_skips_the_update(tiny_model, backend):
    model, reference = tiny_model(backend), tiny_model(backend)
    trainer, before = Trainer(model), copy_weights(model)
    trainer.grads.tokens[0, 0] = np.inf
    with pytest.raises(MiniGPTError, match="not finite at step 1"):
        trainer.step(create_ids(2, 9))
    np.testing.assert_array_equal(copy_weights(model), before)
    trainer.step(create_ids(2, 9))
    Trainer(reference).step(create_ids(2, 9))
    np.testing.assert_array_equal(copy_weights(model), copy_weights(reference))


def test_clipping_includes_extra_parameters_and_only_matrices_decay(tiny_model):
    model = tiny_model(precision="float64")
    trainer = Trainer(model, 0.5, weight_decay=0.2, clip=1)
    weight, bias = np.ones((4, 1)), np.ones(1)
    trainer.add_parameter_group("weight", weight)
    trainer.add_parameter_group("bias", bias)[:] = 3
    trainer.grads.norm.bias[0] = 4
    before = {name: array.copy() for name, array in model.weights.named.items()}
    trainer.apply_gradients()
    assert trainer.grad_norm == 5
    assert trainer.parameter_groups["bias"].mean == pytest.approx(0.1 * 3 / 5)
    assert weight == pytest.approx(0.9)
    assert bias == pytest.approx(0.5)
    for name, array in model.weights.named.items():
        if name != "ln_f.bias":
            np.testing.assert_allclose(array, before[name] * (0.9 if array.ndim == 2 else 1))


def test_token_id_70000_does_not_overflow(backend):
    model = minigpt.create(minigpt.Config(70_001, 4, 8, 1, 1), backend)
    trainer = Trainer(model, 0.1)
    for _ in range(5):
        trainer.step([[70_000] * 5])
    assert model.logits([70_000]).argmax() == 70_000


def test_more_than_2_to_the_31_logits_do_not_overflow():
    model = minigpt.create(minigpt.Config(50_257, 1024, 4, 1, 1), "numba")
    batch = np.random.default_rng(0).integers(50_257, size=(42, 1025))
    np.testing.assert_array_equal(model.score(batch)[-1], model.score(batch[-1]))


@pytest.mark.parametrize(
    "options", [{"learning_rate": -1}, {"learning_rate": np.nan}, {"betas": (0.9, 1)}, {"betas": 0.9}, {"clip": -1}]
)
def test_invalid_option_is_rejected_by_name(tiny_model, options):
    with pytest.raises(MiniGPTError, match=next(iter(options))):
        Trainer(tiny_model(), **options)


def test_invalid_batch_or_precision_is_rejected(tiny_model):
    trainer = Trainer(tiny_model())
    for batch, message in (
        ([[1, 11]], "outside the vocabulary"),
        ([[1]], "2 or more"),
        (create_ids(1, 18), "context holds 16"),
    ):
        with pytest.raises(MiniGPTError, match=message):
            trainer.step(batch)
    with pytest.raises(MiniGPTError, match="int8 cannot be trained"):
        Trainer(tiny_model(precision="int8"))


def test_learning_rate_has_linear_warmup_and_cosine_decay():
    config = TrainingConfig(steps=110, warmup=10, learning_rate=1.0)
    assert [config.get_learning_rate(step) for step in (1, 10, 60, 110)] == pytest.approx([0.1, 1, 0.55, 0.1])
    assert config.get_learning_rate(35) == pytest.approx(0.1 + 0.9 * np.cos(np.pi / 8) ** 2)

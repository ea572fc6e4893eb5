"""Invocations of the loss and the optimiser."""

import numpy as np

from minigpt.ops.adam import AdamStep
from minigpt.ops.arrays import Array
from minigpt.parity.inputs import Access, InputFactory, Invocation
from minigpt.parity.invocations import create_in_place_invocation

# By `values`: the mean and the standard deviation of the logits. Near GPT-2's -100, an unshifted exp underflows.
LOGIT_DISTRIBUTIONS = {"normal": (0, 3), "low": (-100, 3), "high": (100, 3), "peaked": (0, 60), "flat": (0, 0)}


def prepare_log_probs(factory: InputFactory, rows: int, vocabulary: int, *, values: str = "normal") -> Invocation:
    logits, targets, magnitude = _create_loss_inputs(factory, rows, vocabulary, values, "read")
    return Invocation(
        lambda: dict(zip(["out", "logsumexp"], factory.ops.log_probs(logits, targets), strict=True)),
        {"out": magnitude, "logsumexp": magnitude},
    )


def prepare_log_probs_backward(
    factory: InputFactory, rows: int, vocabulary: int, *, values: str = "normal"
) -> Invocation:
    logits, targets, magnitude = _create_loss_inputs(factory, rows, vocabulary, values, "scratch")
    d_out = factory.sample_normal("d_out", rows)
    d_out[2::3] = 0  # masked targets
    backend_d_out, (_, logsumexp) = factory.add_input("d_out", d_out), factory.ops.log_probs(logits, targets)
    # Rounding the exponent gives a relative error, so each tolerance is relative to its probability.
    probs = np.exp(factory.ops.to_numpy(logits) - factory.ops.to_numpy(logsumexp)[:, None])
    probs[np.arange(rows), factory.ops.to_numpy(targets)] = 1
    scales = {"d_logits": np.abs(d_out)[:, None] * magnitude[:, None] * (probs + 1e-20)}
    return Invocation(
        lambda: {"d_logits": factory.ops.log_probs_backward(backend_d_out, logits, targets, logsumexp)}, scales
    )


def _create_loss_inputs(
    factory: InputFactory, rows: int, vocabulary: int, values: str, access: Access
) -> tuple[Array, Array, Array]:
    """Return the logits, the targets, and the magnitude of each row's largest intermediate value."""
    mean, std = LOGIT_DISTRIBUTIONS[values]
    logits = mean + factory.sample_normal("logits", (rows, vocabulary), std)
    targets = factory.create_rng("targets").integers(vocabulary, size=rows)
    targets[0], targets[-1] = logits[0].argmax(), vocabulary - 1
    magnitude = 1 + np.log(vocabulary) + np.abs(logits).max(axis=-1)
    return factory.add_input("logits", logits, access), factory.add_input("targets", targets), magnitude


def prepare_squared_norm(factory: InputFactory, size: int, *, std: float = 1, last: float | None = None) -> Invocation:
    """Prepare gradients ending in `last`. Infinity and NaN must propagate, since the trainer rejects such an update."""
    grads = factory.sample_normal("grads", size, std)
    if last is not None:
        grads[-1] = last
    backend_grads = factory.add_input("grads", grads)
    return Invocation(lambda: {"out": float(factory.ops.squared_norm(backend_grads))}, {"out": 0}, on_host=True)


def prepare_adamw(
    factory: InputFactory,
    size: int,
    *,
    step: int = 5,
    std: float = 1,
    beta2: float = 0.95,
    decay: float = 0.1,
    clip: float = 1,
) -> Invocation:
    """Prepare a step with a large learning rate, so that the parameters' rounding does not mask an update error."""
    params = factory.add_normal("params", size, access="updated")
    grads = factory.add_normal("grads", size, std, access="updated")
    moment_scale = std * (step > 1)
    mean = factory.add_normal("mean", size, 0.3 * moment_scale, access="updated")
    mean_square = factory.add_input(
        "mean_square", moment_scale**2 * factory.create_rng("mean_square").uniform(0.1, 1, size), "updated"
    )
    settings = AdamStep(step, 0.5, 0.9, beta2, 1e-8, decay, clip)
    scales = {"grads": 0, "mean": 0.3 * std, "mean_square": 0}
    return create_in_place_invocation(lambda: factory.ops.adamw(params, grads, mean, mean_square, settings), scales)

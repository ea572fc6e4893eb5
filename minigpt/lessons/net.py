"""Small neural networks built from the GPT's operations: weights, an MLP, two losses and a training loop."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from minigpt.ops.adam import AdamStep, adamw
from minigpt.ops.arrays import Array, Linear
from minigpt.ops.gelu import gelu, gelu_backward
from minigpt.ops.linear import linear, linear_backward
from minigpt.ops.log_probs import log_probs, log_probs_backward

Backward = Callable[[Array, list[Linear]], Array]  # (d_output, grads) -> d_input; adds to `grads`
Network = Callable[[list[Linear], Array], tuple[Array, Backward]]
Loss = Callable[[Array, Array], tuple[float, Array]]


class Weights:
    """Linear layers of shapes (inputs, outputs), as views into one flat array of values and one of gradients."""

    def __init__(self, shapes: Sequence[tuple[int, int]], seed: int = 0, dtype: type = np.float32) -> None:
        size = sum((inputs + 1) * outputs for inputs, outputs in shapes)
        self.values: Array = np.zeros(size, dtype)
        self.gradient: Array = np.zeros(size, dtype)
        self.layers = _create_layer_views(self.values, shapes)
        self.grads = _create_layer_views(self.gradient, shapes)
        rng = np.random.default_rng(seed)
        for weight, _ in self.layers:  # std = 1 / √fan_in preserves the variance of the activations
            weight[:] = rng.normal(0, len(weight) ** -0.5, weight.shape)


def _create_layer_views(flat: Array, shapes: Sequence[tuple[int, int]]) -> list[Linear]:
    parts = np.split(flat, np.cumsum([(inputs + 1) * outputs for inputs, outputs in shapes])[:-1])
    tables = [part.reshape(-1, outputs) for part, (_, outputs) in zip(parts, shapes, strict=True)]
    return [Linear(table[:-1], table[-1]) for table in tables]


def create_mlp_weights(*widths: int, seed: int = 0, dtype: type = np.float32) -> Weights:
    """Create an MLP's weights: the `widths` 2, 8, 1 give 2 inputs, 8 hidden neurons and 1 output."""
    return Weights(list(pairwise(widths)), seed, dtype)


def mlp(layers: list[Linear], x: Array) -> tuple[Array, Backward]:
    """Multi-layer perceptron: linear layers with GELU between them.  (..., inputs) -> (..., outputs)"""
    inputs, pre_activations = [x], []
    for layer in layers[:-1]:
        pre_activations.append(linear(inputs[-1], layer))
        inputs.append(gelu(pre_activations[-1]))
    out = linear(inputs[-1], layers[-1])

    def backward(d_out: Array, grads: list[Linear]) -> Array:
        d_x = linear_backward(d_out, inputs[-1], layers[-1], grads[-1])
        for i in reversed(range(len(pre_activations))):
            d_x = linear_backward(gelu_backward(d_x, pre_activations[i]), inputs[i], layers[i], grads[i])
        return d_x

    return out, backward


def squared_error(out: Array, targets: Array) -> tuple[float, Array]:
    """Return the regression loss mean((out - targets)²), and its gradient 2 (out - targets) / N."""
    errors = out - targets
    return float(np.mean(errors * errors)), 2 * errors / errors.size


def cross_entropy(logits: Array, targets: Array) -> tuple[float, Array]:
    """Return the classification loss mean(-log p(target)), and its gradient.  (..., V), (...)"""
    scores, targets = logits.reshape(targets.size, -1), targets.ravel()
    log_p, logsumexp = log_probs(scores, targets)
    d_scores = log_probs_backward(np.full_like(log_p, -1 / targets.size), scores, targets, logsumexp)
    return -float(log_p.mean()), d_scores.reshape(logits.shape)


def backpropagate_loss(network: Network, weights: Weights, loss: Loss, x: Array, targets: Array) -> float:
    """Return `loss` of `network` on the batch (`x`, `targets`), and add its gradient to `weights.gradient`."""
    out, backward = network(weights.layers, x)
    loss_value, d_out = loss(out, targets)
    backward(d_out, weights.grads)
    return loss_value


def apply_sgd_step(
    network: Network, weights: Weights, loss: Loss, x: Array, targets: Array, learning_rate: float
) -> float:
    """Apply one SGD step of `learning_rate` to `weights`, and return the loss before the update."""
    loss_value = backpropagate_loss(network, weights, loss, x, targets)
    weights.values -= learning_rate * weights.gradient
    weights.gradient[:] = 0
    return loss_value


def train_network(
    network: Network,
    weights: Weights,
    loss: Loss,
    get_batch: Callable[[int], tuple[Array, Array]],
    steps: int,
    learning_rate: float,
    weight_decay: float = 0.0,
) -> list[float]:
    """Run AdamW on the batches `get_batch(step)`, with linear learning-rate decay. Return each step's loss."""
    mean = np.zeros_like(weights.values)
    mean_square = np.zeros_like(weights.values)
    losses = []
    for step in range(steps):
        losses.append(backpropagate_loss(network, weights, loss, *get_batch(step)))
        settings = AdamStep(step + 1, learning_rate * (1 - step / steps), 0.9, 0.99, 1e-8, weight_decay, grad_scale=1)
        adamw(weights.values, weights.gradient, mean, mean_square, settings)
    return losses

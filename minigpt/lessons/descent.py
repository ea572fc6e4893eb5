"""Gradient descent: local minima, a gradient check, SGD against Adam, overfitting and extrapolation."""

import numpy as np

from minigpt.lessons.lesson import Findings, Lesson
from minigpt.lessons.net import (
    Backward,
    Weights,
    apply_sgd_step,
    backpropagate_loss,
    create_mlp_weights,
    mlp,
    squared_error,
    train_network,
)
from minigpt.ops.arrays import Array, Linear
from minigpt.ops.gelu import gelu, gelu_backward
from minigpt.ops.linear import linear, linear_backward
from minigpt.testing.finite_differences import compute_directional_derivative

WIDTHS = (1, 24, 24, 1)
X = np.linspace(-2, 2, 100)[:, None]


def target_function(x: Array) -> Array:
    """y = sin(3x) + x / 2. The training inputs lie between -2 and 2."""
    return np.sin(3 * x) + x / 2


def run(lesson: Lesson) -> Findings:
    return {
        "valleys": find_local_minima(lesson),
        "gradient": check_gradient(lesson),
        "race": compare_optimisers(lesson),
        "curves": plot_learning_curves(lesson),
        "beyond": measure_extrapolation(lesson),
    }


def neuron(layers: list[Linear], x: Array) -> tuple[Array, Backward]:
    """y = gelu(w x + b). With two parameters, its loss surface can be plotted."""
    pre_activation = linear(x, layers[0])
    return gelu(pre_activation), lambda d_out, grads: linear_backward(
        gelu_backward(d_out, pre_activation), x, layers[0], grads[0]
    )


def find_local_minima(lesson: Lesson) -> list[Findings]:
    """Fit one neuron to an asymmetric U-shaped target from three initialisations. Each branch is a local minimum."""
    targets = np.maximum(2 * X - 2, -1.5 * X - 1.5).clip(0)
    weights = Weights([(1, 1)], dtype=np.float64)
    runs: list[Findings] = []
    w, b = np.meshgrid(np.linspace(-3, 3, 80), np.linspace(-3.5, 1.5, 80))
    surface = np.mean((gelu(w[..., None] * X.T + b[..., None]) - targets.T) ** 2, axis=-1)
    with lesson.figure("surface", size=(5.6, 3.8)) as axes:
        levels = np.geomspace(surface.min(), surface.max(), 20)
        contours = axes.contourf(w, b, surface, levels, norm="log", cmap="Greys", alpha=0.7)
        axes.figure.colorbar(contours, label="loss", ticks=[0.25, 0.5, 1, 2, 4, 8], format="%g").minorticks_off()
        for start in (2.0, 1.0), (-2.5, 0.5), (-0.8, -1.5):
            weights.values[:], trajectory = start, []
            for _ in range(500):
                trajectory.append(weights.values.copy())
                loss = apply_sgd_step(neuron, weights, squared_error, X, targets, learning_rate=0.3)
            (line,) = axes.plot(*np.transpose(trajectory), ".-", markersize=4, linewidth=1)
            axes.plot(*start, "o", color=line.get_color())
            runs.append({"start": start, "end": trajectory[-1], "loss": loss})
        axes.set(title="Three walks downhill, each from its large dot", xlabel="weight w", ylabel="bias b")
    lesson.say("One neuron descends from three starts:")
    lesson.table(
        ["from w", "b", "to w", "b", "loss"],
        [[*descent["start"], *descent["end"], descent["loss"]] for descent in runs],
    )
    return runs


def check_gradient(lesson: Lesson) -> Findings:
    """Compare backpropagation with a finite difference for every weight."""
    weights = create_mlp_weights(*WIDTHS, dtype=np.float64)
    backpropagate_loss(mlp, weights, squared_error, X, target_function(X))
    initial_values = weights.values.copy()

    def compute_loss(perturbation: Array) -> float:
        weights.values[:] = initial_values + perturbation
        return squared_error(mlp(weights.layers, X)[0], target_function(X))[0]

    numerical_gradient = np.array(
        [compute_directional_derivative(compute_loss, direction) for direction in np.eye(len(initial_values))]
    )
    difference = np.abs(numerical_gradient - weights.gradient).max()
    max_derivative = np.abs(numerical_gradient).max()
    lesson.say(
        f"Backprop computed {len(initial_values)} derivatives in one pass. "
        f"Finite differences took {2 * len(initial_values):,} passes."
    )
    lesson.say(f"They differ by at most {difference:.0e}, where the largest derivative is {max_derivative:.2f}.\n")
    return {"weights": len(initial_values), "difference": difference, "largest": max_derivative}


def compare_optimisers(lesson: Lesson) -> Findings:
    """Train SGD and Adam from the same weights on the same batches, and compare them at their best learning rates."""
    steps = lesson.pick(2000, quick=250)
    batches = np.random.default_rng(0).uniform(-2, 2, (steps, 32, 1))
    runs: dict[str, dict[float, Array]] = {"SGD": {}, "Adam": {}}
    for rate in lesson.pick([0.003, 0.01, 0.03, 0.1, 0.3, 1.0], quick=[0.03, 0.1, 0.3]):
        sgd_weights, adam_weights = (create_mlp_weights(*WIDTHS, dtype=np.float64) for _ in runs)
        with np.errstate(all="ignore"):  # SGD diverges to NaN if the learning rate is too large
            rates = np.linspace(rate, 0, steps, endpoint=False)  # the schedule of `train_network`
            losses = [
                apply_sgd_step(mlp, sgd_weights, squared_error, x, target_function(x), r)
                for x, r in zip(batches, rates, strict=True)
            ]
        runs["SGD"][rate] = np.nan_to_num(losses, nan=np.inf, posinf=np.inf)
        losses = train_network(
            mlp, adam_weights, squared_error, lambda step: (batches[step], target_function(batches[step])), steps, rate
        )
        runs["Adam"][rate] = np.array(losses)
    final_losses = {
        name: {rate: losses[-25:].mean() for rate, losses in losses_by_rate.items()}
        for name, losses_by_rate in runs.items()
    }
    lesson.say(f"The loss after {steps:,} steps:")
    lesson.table(
        ["rate", *final_losses],
        [[rate, *(f"{final_losses[name][rate]:.1e}" for name in final_losses)] for rate in final_losses["SGD"]],
    )
    best_rates = {name: min(final_losses[name], key=final_losses[name].__getitem__) for name in final_losses}
    with lesson.figure("race", size=(5.6, 2.8)) as axes:
        for name, rate in best_rates.items():
            axes.plot(
                range(25, steps + 1, 25), runs[name][rate].reshape(-1, 25).mean(axis=1), label=f"{name}, rate {rate}"
            )
        axes.set(title="Each at its best rate", xlabel="step", ylabel="loss, mean of 25 steps", yscale="log")
        axes.legend()
    return {name: {"rate": rate, "loss": final_losses[name][rate]} for name, rate in best_rates.items()}


def plot_learning_curves(lesson: Lesson) -> Findings:
    """Train on 20 noisy examples until the network overfits, and plot the training and validation losses."""
    rng, steps = np.random.default_rng(0), lesson.pick(6000, quick=1500)
    x = np.linspace(-2, 2, 20)[:, None]
    y, validation_y = (target_function(points) + rng.normal(0, 0.3, points.shape) for points in (x, X))
    weights, outputs = create_mlp_weights(*WIDTHS, dtype=np.float64), []

    def get_batch(step: int) -> tuple[Array, Array]:
        outputs.append(mlp(weights.layers, X)[0])
        return x, y

    losses = train_network(mlp, weights, squared_error, get_batch, steps, learning_rate=0.02)
    validation_losses = [squared_error(out, validation_y)[0] for out in outputs]
    best_step = int(np.argmin(validation_losses))
    with lesson.figure("curves", columns=2, size=(7, 2.9)) as (left, right):
        left.plot(range(1, steps + 1), losses, "k", linewidth=1, label="on its examples")
        left.plot(range(1, steps + 1), validation_losses, "C3", linewidth=1, label="on held-out points")
        left.set(title="Learning curves", xlabel="step", ylabel="loss", xscale="log", ylim=(0, None))
        left.legend()
        for step in 9, best_step, steps - 1:
            right.plot(X, outputs[step], label=f"step {step + 1:,}")
        right.plot(x, y, "k.", label="examples")
        right.set(title="What the net has learned", xlabel="input", ylabel="output", ylim=(-2, 3.2))
        right.legend(loc="upper left", ncols=2)
    lesson.say(f"Learning from {len(x)} noisy examples:")
    lesson.table(
        ["step", "loss", "held out"], [[i + 1, losses[i], validation_losses[i]] for i in (0, best_step, steps - 1)]
    )
    return {
        name: {"step": i + 1, "loss": losses[i], "held_out": validation_losses[i]}
        for name, i in {"first": 0, "best": best_step, "last": steps - 1}.items()
    }


def measure_extrapolation(lesson: Lesson) -> Findings:
    """Compare networks that differ only in their seed, inside and outside the range of the training inputs."""
    test_x, outputs, losses = np.linspace(-5, 5, 201)[:, None], [], []
    for seed in range(lesson.pick(5, quick=3)):
        weights = create_mlp_weights(*WIDTHS, seed=seed, dtype=np.float64)
        losses.append(
            train_network(mlp, weights, squared_error, lambda _: (X, target_function(X)), lesson.pick(2000, 400), 0.03)[
                -1
            ]
        )
        outputs.append(mlp(weights.layers, test_x)[0][:, 0])
    output_range = np.ptp(outputs, axis=0)
    in_training_range = np.abs(test_x[:, 0]) <= 2
    with lesson.figure("beyond", size=(5.6, 3)) as axes:
        axes.axvspan(-2, 2, color="0.93", label="where the examples were")
        axes.plot(test_x, np.transpose(outputs), linewidth=1.2)
        axes.plot(test_x, target_function(test_x), "k:", label="the truth")
        axes.set(title=f"{len(outputs)} equally good nets", xlabel="input", ylabel="output")
        axes.legend()
    lesson.say(f"{len(outputs)} nets from different starts all reach a loss of {max(losses):.0e} or less.")
    lesson.say(
        f"They differ by up to {output_range[in_training_range].max():.3f} among the examples, "
        f"and {output_range.max():.1f} beyond them."
    )
    return {
        "losses": losses,
        "inside": output_range[in_training_range].max(),
        "outside": output_range[~in_training_range].max(),
    }

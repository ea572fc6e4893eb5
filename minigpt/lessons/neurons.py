"""Plot one neuron, then train MLPs of increasing size to predict which of four points is nearest to their input."""

import numpy as np

from minigpt.lessons.lesson import Findings, Lesson
from minigpt.lessons.net import create_mlp_weights, mlp, squared_error, train_network
from minigpt.ops.arrays import Array, Linear
from minigpt.ops.gelu import gelu
from minigpt.ops.linear import linear

POINTS = np.array([[-0.6, -0.5], [0.6, -0.4], [-0.4, 0.6], [0.5, 0.5]], np.float32)
HIDDEN_WIDTHS = [(), (2,), (4,), (16,), (16, 16)]  # the widths of each net's hidden layers
GRID_AXIS = np.linspace(-1, 1, 101, dtype=np.float32)
GRID = np.stack(np.meshgrid(GRID_AXIS, GRID_AXIS), axis=-1)  # (101, 101, 2): the inputs that are plotted
IMAGE_STYLE = {"origin": "lower", "extent": (-1, 1, -1, 1), "aspect": "equal"}


def find_nearest_point(positions: Array) -> Array:
    """Return the index of the nearest of POINTS to each of `positions`.  (..., 2) -> (..., 1)"""
    distances = np.linalg.norm(positions[..., None, :] - POINTS, axis=-1)
    return distances.argmin(axis=-1, keepdims=True).astype(np.float32)


def run(lesson: Lesson) -> Findings:
    plot_single_neuron(lesson)
    rng = np.random.default_rng(0)
    outputs = {"the truth": find_nearest_point(GRID)}
    results = []

    def sample_batch(step: int) -> tuple[Array, Array]:
        positions = rng.uniform(-1, 1, (128, 2)).astype(np.float32)
        return positions, find_nearest_point(positions)

    for hidden_widths in HIDDEN_WIDTHS:
        weights = create_mlp_weights(2, *hidden_widths, 1)
        train_network(mlp, weights, squared_error, sample_batch, steps=lesson.pick(4000, quick=400), learning_rate=0.03)
        out, _ = mlp(weights.layers, GRID)
        name = f"{' + '.join(map(str, hidden_widths)) or 'no'} hidden neurons"
        outputs[name] = out
        error = squared_error(out, find_nearest_point(GRID))[0]
        accuracy = np.mean(out.round() == find_nearest_point(GRID))
        results.append({"net": name, "weights": weights.values.size, "loss": error, "right": accuracy})
    lesson.say(
        f"Given a position in a square, each network should output the index of the nearest of {len(POINTS)} points.\n"
    )
    lesson.table(
        ["net", "weights", "squared error", "accuracy after rounding"],
        [[result["net"], result["weights"], result["loss"], f"{result['right']:.1%}"] for result in results],
    )

    with lesson.figure("basins", 2, 3, size=(7, 4.5)) as grid:
        for axes, (name, out) in zip(grid.flat, outputs.items(), strict=True):
            image = axes.imshow(out[..., 0], vmin=-0.5, vmax=len(POINTS), **IMAGE_STYLE)
            for index, point in enumerate(POINTS):
                axes.text(*point, index, ha="center", va="center", bbox={"boxstyle": "circle", "fc": "white"})
            axes.set(title=name, xlabel="x₁", ylabel="x₂", xticks=[-1, 0, 1], yticks=[-1, 0, 1])
            axes.label_outer()
        axes.figure.colorbar(image, ax=grid, label="the answer", ticks=range(len(POINTS)), shrink=0.6)
    return {"nets": results}


def plot_single_neuron(lesson: Lesson) -> None:
    """Plot gelu(w · x + b): `w` sets the direction and slope of the ramp, and `b` its offset."""
    with lesson.figure("one", columns=3, size=(7, 2.5)) as panels:
        for axes, (w1, w2, b) in zip(panels, [(3, 0, 0), (2, 2, 0), (2, 2, 2)], strict=True):
            out = gelu(linear(GRID, Linear(np.array([[w1], [w2]]), np.array([b]))))
            image = axes.imshow(out[..., 0], vmin=0, vmax=4, **IMAGE_STYLE)
            axes.set(title=f"gelu({w1} x₁ + {w2} x₂ + {b})", xlabel="x₁", ylabel="x₂")
            axes.set(xticks=[-1, 0, 1], yticks=[-1, 0, 1])
            axes.label_outer()
        axes.figure.colorbar(image, ax=panels, label="output", shrink=0.8, extend="max")

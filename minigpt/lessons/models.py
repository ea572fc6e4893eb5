"""Fit four models to the same data by least squares. Only the correctly specified model extrapolates."""

from collections.abc import Callable

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.lessons.lesson import Findings, Lesson
from minigpt.lessons.table import read_table
from minigpt.ops.arrays import Array
from minigpt.plotting import escape_label

DATA = "a table of two columns, x and y"
GRAVITY, NOISE_STD = 9.81, 0.4  # m/s², and metres
MIN_POINTS = 12

# Each model is a linear combination of basis functions. The coefficients are its parameters.
MODELS: dict[str, Callable[[Array], list[Array]]] = {
    "line": lambda x: [x**0, x],
    "parabola": lambda x: [x**0, x, x**2],
    "wave": lambda x: [x**0, np.sin(5 * x), np.cos(5 * x)],
    "degree 8": lambda x: [x**power for power in range(9)],
}


def fit_least_squares(basis: Callable[[Array], list[Array]], x: Array, y: Array) -> Callable[[Array], Array]:
    """Return the linear combination of the `basis` functions that minimises the squared error on (x, y)."""
    coefficients = np.linalg.lstsq(np.transpose(basis(x)), y)[0]
    return lambda new_x: np.transpose(basis(new_x)) @ coefficients


def run(lesson: Lesson) -> Findings:
    names, points = load_measurements(lesson)
    x, y = points[np.lexsort(points.T[::-1])].T
    training = slice(len(x) * 3 // 4)
    held_out = slice(len(x) * 3 // 4, None)
    if len(set(x[training])) < 3:
        raise MiniGPTError(
            f"the first three quarters of --data must have 3 distinct x values, not {len(set(x[training]))}"
        )
    half_range = np.ptp(x[training]) / 2
    u = (x - x[0]) / half_range - 1  # normalised to [-1, 1] on the training points
    lesson.say(f"From {names[0]} to {names[1]}: we fit the first {len(x[training])} points, and predict the rest.\n")

    findings: Findings = {}
    fits = {name: fit_least_squares(basis, u[training], y[training]) for name, basis in MODELS.items()}
    for name, predict in fits.items():
        errors = predict(u) - y
        findings[name] = {
            "knobs": len(MODELS[name](u)),
            "fitted": root_mean_square(errors[training]),
            "predicted": root_mean_square(errors[held_out]),
        }
    lesson.table(
        ["model", "parameters", "training RMS error", "held-out RMS error"],
        [
            [name, result["knobs"], f"{result['fitted']:.3g}", f"{result['predicted']:.3g}"]
            for name, result in findings.items()
        ],
    )
    findings["best"] = min(MODELS, key=lambda name: findings[name]["predicted"])
    lesson.say(f"The best predictions come from the model called {findings['best']}.")
    if not lesson.files:
        findings["gravity"] = np.diff(fits["parabola"](np.array([-1, 0, 1])), 2)[0] / half_range**2
        lesson.say(f"The parabola's curvature gives g = {findings['gravity']:.2f} m/s². The ball fell with {GRAVITY}.")

    with lesson.figure("fits", 2, 2, size=(7, 4.6)) as grid:
        plot_x, margin = np.linspace(x[0], x[-1], 200), np.ptp(y) / 5 or 1
        for axes, (name, predict) in zip(grid.flat, fits.items(), strict=True):
            axes.plot(plot_x, predict((plot_x - x[0]) / half_range - 1), label="the model")
            axes.plot(x[training], y[training], "k.", label="fitted")
            axes.plot(x[held_out], y[held_out], "C1x", label="held out")
            axes.set(title=f"{name}: {findings[name]['knobs']} knobs", ylim=(y.min() - margin, y.max() + margin))
            axes.set(xlabel=escape_label(names[0]), ylabel=escape_label(names[1]))
        grid[0, 0].legend()
    return findings


def load_measurements(lesson: Lesson) -> tuple[list[str], Array]:
    """Return the table in `lesson.files`, or simulated noisy free-fall measurements.  -> 2 names, (N, 2)"""
    if not lesson.files:
        time = np.linspace(0.25, 4, 16)
        distance = GRAVITY * time**2 / 2 + np.random.default_rng(0).normal(0, NOISE_STD, len(time))
        return ["time (s)", "distance fallen (m)"], np.transpose([time, distance])
    if len(lesson.files) > 1:
        raise MiniGPTError(f"--data must be one table, not {len(lesson.files)} files")
    names, points = read_table(lesson.files[0])
    if len(points) < MIN_POINTS:
        raise MiniGPTError(f"{lesson.files[0]} has {len(points)} rows of two numbers, but needs at least {MIN_POINTS}")
    return names, points


def root_mean_square(errors: Array) -> float:
    return float(np.sqrt(np.mean(errors**2)))

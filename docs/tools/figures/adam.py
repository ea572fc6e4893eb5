"""Chapter 12: gradient descent and Adam on an ill-conditioned quadratic, and the learning-rate schedule."""

import numpy as np

from minigpt.ops.adam import AdamStep, adamw
from minigpt.plotting import figure
from minigpt.training.config import TrainingConfig

CURVATURE = np.array([1.0, 200.0])
START = np.array([-4.0, 0.8])
STEPS = 40


def draw_optimiser_trajectories(path):
    sgd = [START]
    adam = [START]
    mean = np.zeros(2)
    mean_square = np.zeros(2)
    for step in range(1, STEPS + 1):
        sgd.append(sgd[-1] - 0.0095 * CURVATURE * sgd[-1])
        adam.append(adam[-1].copy())
        adamw(adam[-1], CURVATURE * adam[-1], mean, mean_square, AdamStep(step, 0.13, 0.9, 0.95, 1e-8, 0, 1))
    x, y = np.meshgrid(np.linspace(-4.4, 1, 200), np.linspace(-1, 1, 200))
    with figure(path, size=(6.5, 3)) as axes:
        axes.contour(x, y, np.sqrt(CURVATURE[0] * x**2 + CURVATURE[1] * y**2), 12, colors="0.88", linewidths=0.8)
        for points, name in (sgd, "gradient descent"), (adam, "Adam"):
            axes.plot(*np.transpose(points), "o-", markersize=2.5, linewidth=1, label=name)
        axes.plot(0, 0, "k*", label="lowest loss")
        axes.set(title=f"{STEPS} steps down a narrow valley", xlabel="a weight with a gentle slope")
        axes.set(ylabel="one with a steep slope")
        axes.legend(loc="lower right")


def draw_schedule(path):
    config = TrainingConfig(steps=2000, warmup=100, learning_rate=1e-3)
    steps = range(1, 2001)
    with figure(path, size=(5, 2.4)) as axes:
        axes.plot(steps, [config.get_learning_rate(step) for step in steps])
        axes.set(title="Warm-up, then half a cosine", xlabel="step", ylabel="learning rate", ylim=(0, None))

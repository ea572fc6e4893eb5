"""Chapter 11: the error of a finite-difference gradient, against its step size."""

import numpy as np

import minigpt
from minigpt.plotting import figure


def draw_finite_differences(path):
    batch = np.random.default_rng(0).integers(20, size=(2, 9))
    step_sizes = np.logspace(-10, -1, 37)
    config = minigpt.Config(vocab_size=20, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    exact = minigpt.create(config, "numpy", "float64").gradients(batch)[1]["wpe.weight"][0, 0]
    with figure(path, size=(5.5, 3)) as axes:
        for precision in ("float64", "float32"):
            model = minigpt.create(config, "numpy", precision)
            initial_value = model.weights.named["wpe.weight"][0, 0]

            def compute_loss(perturbation, model=model, initial_value=initial_value):
                with model.weights.editing() as named:
                    named["wpe.weight"][0, 0] = initial_value + perturbation
                return -float(model.score(batch).mean())

            errors = [abs((compute_loss(h) - compute_loss(-h)) / (2 * h) / exact - 1) for h in step_sizes]
            axes.loglog(step_sizes, errors, "o-", markersize=3, label=precision)
        axes.set(title="Nudging a weight, against backprop", xlabel="nudge h", ylabel="relative difference")
        axes.legend()

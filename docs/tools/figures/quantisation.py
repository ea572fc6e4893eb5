"""Chapter 19: the outlier channels in the inputs of GPT-2's LM head, and the error after each quantisation step."""

import functools
from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np

from figures import load_gpt2
from minigpt.ops.precision import QuantisedWeight
from minigpt.plotting import figure
from minigpt.quantisation.matrix import quantise_matrix
from minigpt.quantisation.rounding import round_to_codes


@functools.cache
def _collect_lm_head_inputs():
    """Return every 25th column of the LM head, its calibration inputs, and its inputs on another text."""
    model = load_gpt2()
    texts = (" ".join(topics[name].split()) for name in ("types", "execmodel"))
    sequences = [model.tokenizer.encode(text)[:length] for text, length in zip(texts, (1024, 128), strict=True)]
    calibration_inputs, test_inputs = (model.activations(ids, "ln_final")["ln_final"] for ids in sequences)
    return model.weights.named["wte.weight"][::25].T, calibration_inputs[None], test_inputs[1:]


def draw_outliers(path):
    weight, calibration_inputs, x = _collect_lm_head_inputs()
    quantised = quantise_matrix(weight, calibration_inputs, 8)
    inputs = {
        "x: a few channels are huge": x,
        "z = (x − centre) · stretch": (x - quantised.input_mean) * quantised.smoothing_scale,
    }
    with figure(path, columns=2, size=(7.6, 2.8)) as panels:
        for axes, (title, values) in zip(panels, inputs.items(), strict=True):
            axes.vlines(range(values.shape[1]), values.min(axis=0), values.max(axis=0), linewidth=0.8)
            axes.set(title=title, xlabel="channel", ylabel="range over 127 tokens")


def draw_error_by_method(path):
    weight, calibration_inputs, x = _collect_lm_head_inputs()
    zeros = np.zeros(len(weight), np.float32)
    ones = np.ones(len(weight), np.float32)
    weight_mean = weight.mean(axis=1)

    def round_matrix_to_nearest(matrix, bits):
        codes, scales = round_to_codes(matrix, np.diag(ones), bits)  # an identity Hessian disables error feedback
        return {"bits": bits, "codes": codes, "scales": scales}

    def compute_logit_error(matrix):
        return (x @ matrix - x @ weight).std(axis=1).mean()  # softmax is invariant to a constant shift

    with figure(path, columns=2, size=(7.6, 2.4)) as panels:
        for axes, (bits, smoothing) in zip(panels, [(8, 0.5), (4, 0.3)], strict=True):
            quantised = quantise_matrix(weight, calibration_inputs, bits, smoothing)
            residual = weight - weight_mean[:, None]
            steps = {
                "just round": QuantisedWeight(
                    **round_matrix_to_nearest(weight, bits),
                    input_mean=zeros,
                    smoothing_scale=ones,
                    weight_mean=zeros,
                    offset=0,
                ),
                "and centre": replace(
                    quantised, **round_matrix_to_nearest(residual, bits), smoothing_scale=ones, weight_mean=weight_mean
                ),
                "and stretch": replace(
                    quantised, **round_matrix_to_nearest(residual / quantised.smoothing_scale[:, None], bits)
                ),
                "and feed back": quantised,
            }
            errors = [compute_logit_error(matrix) for matrix in steps.values()]
            axes.bar_label(axes.barh(list(steps), errors), fmt="%.2g", padding=3)
            axes.set(title=f"{bits}-bit weights", xlabel="typical error in a logit")
            axes.margins(x=0.15)
            axes.invert_yaxis()

"""Chapter 9: GELU, and the residual stream's norm and predictions after each block."""

import numpy as np

from figures import load_gpt2
from minigpt.model.context import ForwardContext
from minigpt.model.gpt2 import lm_head, normalise
from minigpt.ops import gelu
from minigpt.ops.softmax import softmax
from minigpt.plotting import escape_label, figure

PROMPT = "Rome is the capital of Italy. Paris is the capital of"


def draw_bend(path):
    x = np.linspace(-4, 3, 300)
    with figure(path, size=(5, 2.8)) as axes:
        axes.axhline(0, color="0.85", linewidth=1)
        axes.plot(x, gelu.gelu(x), label="gelu(x) = x · g(x)")
        axes.plot(x, gelu.gate(x), "--", label="the gate g(x)")
        axes.set(title="GELU lets large inputs through, and shuts on negative ones", xlabel="input x", ylabel="output")
        axes.legend()


def draw_residual_stream(path):
    model = load_gpt2()
    ctx = ForwardContext(model.ops, model.config)
    params = model.weights.params
    streams = model.activations(PROMPT, ["blocks.0.resid_pre", "blocks.*.resid_post"])
    last_token_states = np.array([x[-1] for x in streams.values()])
    probs = softmax(lm_head(ctx, params, normalise(ctx, params.norm, last_token_states)[0])[0])
    with figure(path, columns=2, size=(7.6, 3)) as (norm_axes, probability_axes):
        norm_axes.plot(np.linalg.norm(last_token_states, axis=1), "o-")
        norm_axes.set(title="The stream grows", xlabel="blocks passed", ylabel="length of the last token's vector")
        for token_id in model.tokenizer.encode(" France Italy the"):
            probability_axes.plot(probs[:, token_id], "o-", label=escape_label(model.tokenizer.decode([token_id])))
        probability_axes.set(
            title="and the answer takes shape", xlabel="blocks passed", ylabel="probability as the next token"
        )
        probability_axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))

"""Chapter 10: the effect of temperature and top-p on one next-token distribution."""

import numpy as np

from figures import load_gpt2
from minigpt.lessons.temperature import PROMPT
from minigpt.ops.sampling import compute_probabilities
from minigpt.plotting import escape_label, figure

LESSON_FIGURES = {"temperature": ["laws"]}


def draw_temperature(path):
    model = load_gpt2()
    logits = model.logits(model.tokenizer.encode(PROMPT))[-1]
    ranking = np.argsort(-logits)
    indices, ranks = np.arange(8), np.arange(1, len(logits) + 1)
    with figure(path, columns=2, size=(8, 3.2)) as (head, tail):
        for n, temperature_value in enumerate([0.4, 0.8, 1.0, 1.5]):
            probs = compute_probabilities(logits, temperature_value, len(logits), 1)[ranking]
            head.bar(indices + (n - 1.5) * 0.21, probs[indices], 0.21, label=f"{temperature_value}")
            tail.semilogx(ranks, probs.cumsum())
        head.set_xticks(
            indices,
            [escape_label(model.tokenizer.decode([token_id])) for token_id in ranking[indices]],
            rotation=45,
            ha="right",
        )
        head.set(title=f"{PROMPT} ...", ylabel="probability")
        head.legend(title="temperature")
        tail.axhline(0.9, color="C6", linestyle=":", label="top-p 0.9")
        tail.set(title="The long tail", xlabel="number of likeliest tokens", ylabel="probability that they hold")
        tail.legend(loc="lower right")

"""Chapter 13: overfitting on a small corpus."""

from pydoc_data.topics import topics

import numpy as np

import minigpt
from minigpt.plotting import figure
from minigpt.tokenizer import CharTokenizer


def draw_overfitting(path):
    text = " ".join(" ".join(topics[name] for name in ("assignment", "calls")).split())[:10_000]
    tokenizer = CharTokenizer.from_text(text)
    rng = np.random.default_rng(0)
    ids = tokenizer.encode(text)
    train_windows, validation_windows = (
        np.lib.stride_tricks.sliding_window_view(part, 33) for part in (ids[:8000], ids[8000:])
    )
    model = minigpt.create(minigpt.Config(tokenizer.vocab_size, n_positions=32, n_embd=64, n_layer=2, n_head=4))
    trainer, losses = minigpt.Trainer(model, 3e-3), {}
    for step in range(1001):
        if step % 25 == 0:
            losses[step] = [
                -model.score(windows[:: len(windows) // 60]).mean() for windows in (train_windows, validation_windows)
            ]
        trainer.step(rng.choice(train_windows, 16))
    frequencies = np.bincount(ids) / len(ids)
    with figure(path, size=(6, 3)) as axes:
        axes.plot(list(losses), list(losses.values()), label=["text that it trains on", "held-out text"])
        axes.axhline(
            -(frequencies * np.log(frequencies)).sum(), color="0.6", linestyle=":", label="letter frequencies alone"
        )
        axes.set(title="Training on only 8,000 characters", xlabel="step", ylabel="loss (nats per character)")
        axes.set(ylim=(0, None))
        axes.legend(loc="lower left")

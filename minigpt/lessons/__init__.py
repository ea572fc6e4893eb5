"""The book's experiments. `minigpt lesson NAME` runs the module NAME.py of this package.

Each module has a function `run(lesson)` that prints a report, saves figures and returns its findings. lesson.py
defines that argument, and docs/contributing.md shows how to add a lesson.
"""

import importlib
from typing import Any

from minigpt.errors import MiniGPTError

TITLES = {
    "ngrams": "Character and word n-gram models, and data sparsity",
    "temperature": "GPT-2's next word: loops at temperature 0, variety at 0.8, and two power laws",
    "tokens": "Byte-pair encoding, merge by merge",
    "models": "A falling ball, fitted by a line, a parabola and a bad model",
    "neurons": "One neuron, then MLPs of growing size that learn which point is nearest",
    "descent": "Gradient descent, backpropagation and overfitting",
    "digits": "A convolutional network classifies handwritten digits",
    "embeddings": "Meaning as geometry, in word2vec and in GPT-2",
    "recurrent": "Recurrent networks: Jordan's, Elman's and the LSTM",
    "attention": "What GPT-2's heads attend to",
    "parentheses": "A tiny GPT learns to balance parentheses",
    "in-context": "A frozen GPT-2 learns from its prompt",
    "irreducible": "What one pass cannot compute: the rule 30 automaton",
    "scaling": "Loss against model size, and prediction as compression",
    "sentiment": "The sentiment neuron, and steering",
    "rlhf": "From text predictor to assistant: SFT, a reward model, PPO and a tool",
}


def run_lesson(name: str, **options: Any) -> dict[str, Any]:
    """Run the lesson `name`, and return its results as JSON types. The options are the fields of `Lesson`."""
    if name not in TITLES:
        raise MiniGPTError(f"unknown lesson {name!r}: choose from {', '.join(TITLES)}")
    from minigpt.lessons.lesson import Lesson  # deferred, so that listing the lessons does not import NumPy

    return Lesson(name, **options).run_module(importlib.import_module(f"{__name__}.{name.replace('-', '_')}"))

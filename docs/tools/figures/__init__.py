"""Plot functions for the book's figures, with one module per chapter. ../draw.py calls them."""

import functools

import minigpt


@functools.cache
def load_gpt2() -> minigpt.Model:
    """Load GPT-2 once for all figures. Do not modify its weights."""
    return minigpt.load("gpt2", backend="numpy")

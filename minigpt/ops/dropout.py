"""Dropout: zero a random fraction of the activations in training, as a regulariser."""

from minigpt.ops.arrays import Array
from minigpt.ops.randomness import uniform


def dropout(x: Array, rate: float, key: int, start: int) -> Array:
    """y = x / (1 - rate) or 0, so that E[y] = x. `start` is the offset of x in the whole batch.  (...) -> (...)

    It is its own backward: the same key applies the same mask and scale to the gradient.
    """
    mask = uniform(key, x.size, start).reshape(x.shape) >= rate
    return x * mask / (1 - rate)

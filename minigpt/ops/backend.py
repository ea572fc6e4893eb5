"""The backend interface, through which the model executes all its operations."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigpt.ops.adam import adamw, squared_norm
from minigpt.ops.arrays import Array, Matrix
from minigpt.ops.attention import attention, attention_backward, cached_attention, new_cache
from minigpt.ops.bpe import bpe_encoder, bpe_train
from minigpt.ops.dropout import dropout
from minigpt.ops.embedding import embedding, embedding_backward
from minigpt.ops.gather import gather, gather_backward
from minigpt.ops.gelu import gelu, gelu_backward
from minigpt.ops.layer_norm import layer_norm, layer_norm_backward
from minigpt.ops.linear import linear, linear_backward
from minigpt.ops.log_probs import log_probs, log_probs_backward
from minigpt.ops.residual import add
from minigpt.ops.sampling import penalise, sample
from minigpt.ops.softmax import softmax


class Backend:
    """The NumPy reference. Every other backend is a subclass that overrides operations, with the same signatures."""

    name = "numpy"
    precisions: tuple[str, ...] = ("float64", "float32", "bfloat16", "int8", "int4")
    tokens_per_pass = 1024  # a larger batch is split into several forward passes, which bounds the memory
    capturable: tuple[Callable[..., Array], ...] = ()  # the implementations whose calls `capture` can record

    bpe_encoder = staticmethod(bpe_encoder)
    bpe_train = staticmethod(bpe_train)
    embedding = staticmethod(embedding)
    embedding_backward = staticmethod(embedding_backward)
    gather = staticmethod(gather)
    gather_backward = staticmethod(gather_backward)
    layer_norm = staticmethod(layer_norm)
    layer_norm_backward = staticmethod(layer_norm_backward)
    linear = staticmethod(linear)
    linear_backward = staticmethod(linear_backward)
    gelu = staticmethod(gelu)
    gelu_backward = staticmethod(gelu_backward)
    softmax = staticmethod(softmax)
    attention = staticmethod(attention)
    attention_backward = staticmethod(attention_backward)
    new_cache = staticmethod(new_cache)
    cached_attention = staticmethod(cached_attention)
    add = staticmethod(add)
    dropout = staticmethod(dropout)
    log_probs = staticmethod(log_probs)
    log_probs_backward = staticmethod(log_probs_backward)
    squared_norm = staticmethod(squared_norm)
    adamw = staticmethod(adamw)
    penalise = staticmethod(penalise)
    sample = staticmethod(sample)

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        """Allocate an array of zeros in this backend's memory."""
        return np.zeros(shape, dtype)

    def from_numpy(self, x: Array) -> Array:
        """Move `x` to this backend's memory. The result may be `x` itself."""
        return x

    def to_numpy(self, x: Array) -> Array:
        """Move `x` to host memory. The result may be `x` itself."""
        return x

    def pack(self, matrix: Matrix) -> Matrix:
        """Convert `matrix`, a type from ops/precision.py, to the memory layout that this backend's `linear` reads."""
        return matrix

    def capture(self, step: Callable[..., Array], *inputs: Array) -> Callable[[], Array]:
        """Record `step(*inputs)`, and return a function that replays it on the current contents of `inputs`.

        The step must call only the operations in `capturable`. A replay's result is valid until the next replay.
        """
        return partial(step, *inputs)

    def set_threads(self, count: int) -> None:
        """Limit this process to `count` CPU threads."""
        from threadpoolctl import threadpool_limits

        threadpool_limits(min(count, os.cpu_count() or 1), user_api="blas")

    def describe(self) -> dict[str, Any]:
        """Return the fields that `minigpt info` prints."""
        from threadpoolctl import threadpool_info

        pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
        return {
            "library": " with ".join([f"NumPy {np.__version__}", *{pool["internal_api"] for pool in pools}]),
            "instructions": next((pool.get("architecture") for pool in pools), None),
            "threads": next((pool["num_threads"] for pool in pools), None),
        }


OPERATIONS = tuple(name for name, member in vars(Backend).items() if isinstance(member, staticmethod))


def list_inherited_operations(ops: Backend, base: type = Backend) -> list[str]:
    """Return the names of the operations that `ops` inherits from `base` without overriding them."""
    return [name for name in OPERATIONS if getattr(ops, name) is getattr(base, name, None)]


def is_builtin_backend(ops: Backend) -> bool:
    """Return whether `ops` is the NumPy reference or a built-in kernel backend, rather than a user-defined one."""
    return type(ops) is Backend or type(ops).__module__.startswith("minigpt_kernels.")

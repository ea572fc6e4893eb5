"""The CuPy backend: the GPU kernels, as overrides of the reference operations."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigpt.ops.arrays import Matrix
from minigpt.ops.backend import Backend
from minigpt_kernels.cuda import device
from minigpt_kernels.cuda.adam import adamw, squared_norm
from minigpt_kernels.cuda.attention import attention, attention_backward, cached_attention, new_cache
from minigpt_kernels.cuda.bpe import bpe_encoder, bpe_train
from minigpt_kernels.cuda.device import Array
from minigpt_kernels.cuda.dropout import dropout
from minigpt_kernels.cuda.embedding import embedding, embedding_backward, gather, gather_backward
from minigpt_kernels.cuda.gelu import gelu, gelu_backward
from minigpt_kernels.cuda.graph import CapturedGraph
from minigpt_kernels.cuda.layer_norm import layer_norm, layer_norm_backward
from minigpt_kernels.cuda.linear import linear, linear_backward
from minigpt_kernels.cuda.log_probs import log_probs, log_probs_backward
from minigpt_kernels.cuda.precision import pack_weight
from minigpt_kernels.cuda.residual import add
from minigpt_kernels.cuda.sampling import penalise, sample
from minigpt_kernels.cuda.softmax import softmax

BYTES_PER_TOKEN = 4 << 20  # of GPU memory. Activations take 0.6 MB per token in GPT-2, and 3 MB in GPT-2 large.


def initialise_gpu() -> None:
    """Select a GPU, and verify it by launching a test kernel, since importing CuPy succeeds without a GPU."""
    device.select_device()
    ones = device.copy_to_device(np.ones(4, np.float32))[::2]  # strided, so CuPy's own copy kernel must compile too
    actual = device.copy_to_host(add(ones, ones)).tolist()
    if actual != [2, 2]:
        raise RuntimeError(f"the test kernel returned {actual} instead of [2.0, 2.0]")


class CupyBackend(Backend):
    name = "cupy"
    precisions: tuple[str, ...] = ("float32", "bfloat16")
    capturable = (embedding, gather, layer_norm, linear, gelu, cached_attention, add)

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

    def __init__(self) -> None:
        token_budget = min(max(device.get_total_memory() // BYTES_PER_TOKEN, 1024), 16384)
        self.tokens_per_pass = 1 << token_budget.bit_length() - 1

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        return device.zeros(shape, dtype)

    def from_numpy(self, x: Array) -> Array:
        return device.copy_to_device(x)

    def to_numpy(self, x: Array) -> Array:
        return device.copy_to_host(x)

    def pack(self, matrix: Matrix) -> Matrix:
        return pack_weight(matrix)

    def capture(self, step: Callable[..., Array], *inputs: Array) -> Callable[[], Array]:
        return CapturedGraph(step, *inputs)

    def set_threads(self, count: int) -> None:
        """Limit the CPU threads, which this backend uses for tokenization, to `count`."""
        from minigpt_kernels.cpu import threads

        threads.set_thread_count(count)

    def describe(self) -> dict[str, Any]:
        return {
            "library": f"CuPy {device.get_cupy_version()}",
            "device": f"{device.get_device_name()}, {device.get_total_memory() / 2**30:.0f} GiB",
            "instructions": f"compute capability {device.get_compute_capability()}",
        }

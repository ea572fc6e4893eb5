"""The Numba backend: the CPU kernels, as overrides of the reference operations."""

from collections.abc import Callable
from typing import Any

import numba
from numpy.typing import DTypeLike

from minigpt.ops.arrays import Array, Matrix
from minigpt.ops.backend import Backend
from minigpt_kernels.cpu import threads
from minigpt_kernels.cpu.adam import adamw, squared_norm
from minigpt_kernels.cpu.attention import attention, attention_backward, cached_attention, new_cache
from minigpt_kernels.cpu.bpe import bpe_encoder, bpe_train
from minigpt_kernels.cpu.dropout import dropout
from minigpt_kernels.cpu.embedding import embedding, embedding_backward, gather, gather_backward
from minigpt_kernels.cpu.gelu import gelu, gelu_backward
from minigpt_kernels.cpu.launch import CapturedStep
from minigpt_kernels.cpu.layer_norm import layer_norm, layer_norm_backward
from minigpt_kernels.cpu.linear import linear, linear_backward
from minigpt_kernels.cpu.log_probs import log_probs, log_probs_backward
from minigpt_kernels.cpu.memory import zeros
from minigpt_kernels.cpu.residual import add
from minigpt_kernels.cpu.sampling import penalise, sample
from minigpt_kernels.cpu.softmax import softmax
from minigpt_kernels.cpu.target import TARGET
from minigpt_kernels.cpu.weight_packing import pack_weight


class NumbaBackend(Backend):
    name = "numba"
    precisions: tuple[str, ...] = ("float32", "bfloat16", "int8", "int4")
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

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
        return zeros(shape, dtype)

    def pack(self, matrix: Matrix) -> Matrix:
        return pack_weight(matrix)

    def capture(self, step: Callable[..., Array], *inputs: Array) -> Callable[[], Array]:
        return CapturedStep(step, *inputs)

    def set_threads(self, count: int) -> None:
        threads.set_thread_count(count)
        super().set_threads(count)  # for NumPy's BLAS, which calibration uses

    def describe(self) -> dict[str, Any]:
        intrinsics = {"bfloat16": TARGET.bfloat16_dot, "int8": TARGET.int8_dot}
        dots = [f"{precision} dot" for precision, intrinsic in intrinsics.items() if intrinsic]
        instructions = ", ".join([TARGET.name, *dots])
        return {
            "library": f"Numba {numba.__version__}",
            "instructions": instructions,
            "threads": threads.get_thread_count(),
        }

"""Launch the kernels of sampling.cu."""

from collections.abc import Sequence

import numpy as np

from minigpt.ops.sampling import MIN_TEMPERATURE, TOP_P_TOLERANCE, SamplingParams
from minigpt_kernels.cuda.device import Array, copy_to_device, copy_to_host, empty
from minigpt_kernels.cuda.launch import BLOCK_SIZE, Kernel, ceil_div, get_row_block_size

_sample = Kernel("sampling.cu", "sample")
_apply_repetition_penalty = Kernel("sampling.cu", "apply_repetition_penalty")


def penalise(logits: Array, seen: Array, penalty: float) -> None:
    _apply_repetition_penalty(
        ceil_div(seen.size, BLOCK_SIZE), BLOCK_SIZE, logits=logits, seen=seen, seen_count=seen.size, penalty=penalty
    )


def sample(logits: Array, params: Sequence[SamplingParams]) -> list[int]:
    rows = [  # float64 represents each of these exactly
        (temperature * (temperature >= MIN_TEMPERATURE), top_k, top_p - TOP_P_TOLERANCE * (top_p < 1),
         key % 2**32, key >> 32)
        for temperature, top_k, top_p, key in params
    ]
    tokens, V = empty(len(params), np.int32), logits.shape[1]
    device_rows = copy_to_device(np.array(rows, np.float64))
    _sample(len(params), get_row_block_size(V), tokens=tokens, logits=logits, sampling_params=device_rows, vocab_size=V)
    return list(copy_to_host(tokens).tolist())

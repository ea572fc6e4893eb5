"""Launch the kernel of softmax.cu."""

from minigpt_kernels.cuda.device import Array, empty
from minigpt_kernels.cuda.launch import Kernel, get_row_block_size

_softmax = Kernel("softmax.cu", "softmax")


def softmax(scores: Array) -> Array:
    out, width = empty(scores.shape), scores.shape[-1]
    _softmax(scores.size // width, get_row_block_size(width), out=out, scores=scores, width=width)
    return out

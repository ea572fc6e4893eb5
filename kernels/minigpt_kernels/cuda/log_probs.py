"""Launch the kernels of log_probs.cu."""

from minigpt_kernels.cuda.device import Array, empty
from minigpt_kernels.cuda.launch import Kernel, get_row_block_size

_log_probs = Kernel("log_probs.cu", "log_probs")
_log_probs_backward = Kernel("log_probs.cu", "log_probs_backward")


def log_probs(logits: Array, targets: Array) -> tuple[Array, Array]:
    N, V = logits.shape
    out, logsumexp = empty(N), empty(N)
    _log_probs(N, get_row_block_size(V), out=out, logsumexp=logsumexp, logits=logits, targets=targets, vocab_size=V)
    return out, logsumexp


def log_probs_backward(d_out: Array, logits: Array, targets: Array, logsumexp: Array) -> Array:
    N, V = logits.shape
    _log_probs_backward(
        N, get_row_block_size(V), logits=logits, d_out=d_out, targets=targets, logsumexp=logsumexp, vocab_size=V
    )
    return logits

"""Launch the kernels of attention.cu and cached_attention.cu."""

from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from minigpt.ops import precision
from minigpt_kernels.cuda.device import BFLOAT16, Array, empty, zeros
from minigpt_kernels.cuda.launch import BLOCK_SIZE, Kernel, ceil_div, check_same_shape, get_elementwise_grid

TILE_WIDTH = 64  # must match tiles.cuh and cached_attention.cu
CACHED_ATTENTION_THREADS = 512  # must match cached_attention.cu


class FlashAttentionKernels:
    """The instantiations of attention.cu's templates for one element type."""

    def __init__(self, c_type: str, tile_rows: int) -> None:
        self.tile_rows = tile_rows
        self.forward = Kernel("attention.cu", f"attention<{c_type}>")
        self.delta = Kernel("attention.cu", f"compute_delta<{c_type}>")
        self.q_backward = Kernel("attention.cu", f"attention_backward<{c_type}, false>")
        self.kv_backward = Kernel("attention.cu", f"attention_backward<{c_type}, true>")

    def launch_kernel(
        self, kernel: Kernel, qkv: Array, n_head: int, sequence_offsets: Array, max_length: int, **arrays: Array
    ) -> None:
        B, D = len(sequence_offsets) - 1, qkv.shape[1] // 3 // n_head
        grid = B * n_head * ceil_div(max_length, self.tile_rows), ceil_div(D, TILE_WIDTH)
        kernel(
            grid, 2 * self.tile_rows,
            qkv=qkv, sequence_offsets=sequence_offsets, sequence_count=B, max_length=max_length,
            head_count=n_head, head_size=D, scale=D**-0.5, **arrays,
        )


class SavedForBackward(NamedTuple):
    kernels: FlashAttentionKernels
    qkv: Array  # in the kernels' element type
    out: Array
    logsumexp: Array  # (H, N), in base 2
    sequence_offsets: Array
    max_length: int


FLOAT32_KERNELS = FlashAttentionKernels("float", tile_rows=32)
BFLOAT16_KERNELS = FlashAttentionKernels("bf16", tile_rows=64)
_convert_to_bf16 = Kernel("attention.cu", "convert_to_bf16")
_cached_attention = Kernel("cached_attention.cu", "cached_attention")


def attention(
    qkv: Array, n_head: int, sequence_offsets: Array, max_length: int, operand_dtype: DTypeLike
) -> tuple[Array, Any]:
    N, C = len(qkv), qkv.shape[1] // 3
    is_aligned = C // n_head % 8 == 0  # bfloat16 tiles are copied 16 bytes at a time
    kernels = FLOAT32_KERNELS
    if is_aligned and operand_dtype == precision.BFLOAT16:
        kernels, qkv = BFLOAT16_KERNELS, _convert_to_bfloat16(qkv)
    out, logsumexp = empty((N, C)), empty((n_head, N))
    kernels.launch_kernel(kernels.forward, qkv, n_head, sequence_offsets, max_length, out=out, logsumexp=logsumexp)
    return out, SavedForBackward(kernels, qkv, out, logsumexp, sequence_offsets, max_length)


def attention_backward(d_out: Array, qkv: Array, n_head: int, saved: Any) -> Array:
    kernels, qkv, out, logsumexp, sequence_offsets, max_length = saved
    check_same_shape(d_out, out)
    if kernels is BFLOAT16_KERNELS:
        d_out = _convert_to_bfloat16(d_out)
    d_qkv, delta = empty(qkv.shape), empty(logsumexp.shape)
    kernels.delta(
        ceil_div(8 * delta.size, BLOCK_SIZE), BLOCK_SIZE,
        delta=delta, d_out=d_out, out=out,
        row_count=delta.size, token_count=len(qkv), head_count=n_head, head_size=out.shape[1] // n_head,
    )
    for kernel in kernels.q_backward, kernels.kv_backward:
        kernels.launch_kernel(
            kernel, qkv, n_head, sequence_offsets, max_length,
            d_qkv=d_qkv, d_out=d_out, logsumexp=logsumexp, delta=delta,
        )
    return d_qkv


def _convert_to_bfloat16(x: Array) -> Array:
    out = empty(x.shape, BFLOAT16)
    _convert_to_bf16(*get_elementwise_grid(x.size), out=out, x=x, size=x.size)
    return out


def new_cache(n_slots: int, n_head: int, capacity: int, head_size: int, dtype: DTypeLike) -> Array:
    """Allocate one layer's KV cache, with each position's keys and values adjacent, as they are in `qkv`."""
    return zeros((n_slots, capacity, 2, n_head, head_size), dtype)


def cached_attention(qkv: Array, cache: Array, slots: Array, positions: Array) -> Array:
    _, capacity, _, H, D = cache.shape
    out = empty((len(qkv), H * D))
    _cached_attention(
        (len(qkv) * H, ceil_div(D, TILE_WIDTH)), CACHED_ATTENTION_THREADS,
        out=out, cache=cache, qkv=qkv, slots=slots, positions=positions,
        capacity=capacity, head_count=H, head_size=D, scale=D**-0.5,
    )
    return out

"""Launch the kernels of embedding.cu."""

import numpy as np

from minigpt_kernels.cuda.device import Array, empty, zeros
from minigpt_kernels.cuda.launch import BLOCK_SIZE, Kernel, ceil_div, get_row_block_size

_embedding = Kernel("embedding.cu", "embedding")
_link_duplicate_ids = Kernel("embedding.cu", "link_duplicate_ids")
_embedding_backward = Kernel("embedding.cu", "embedding_backward")


def embedding(ids: Array, table: Array) -> Array:
    width = table.shape[1]
    out = empty((*ids.shape, width))
    _embedding(ids.size, get_row_block_size(width), out=out, ids=ids, table=table, width=width)
    return out


def embedding_backward(d_out: Array, ids: Array, d_table: Array) -> None:
    width = d_table.shape[1]
    linked_lists = {"ids": ids, "next": empty(ids.size, np.int32), "has_previous": zeros(ids.size, np.uint8)}
    _link_duplicate_ids(ceil_div(32 * ids.size, BLOCK_SIZE), BLOCK_SIZE, token_count=ids.size, **linked_lists)
    _embedding_backward(ids.size, get_row_block_size(width), d_table=d_table, d_out=d_out, width=width, **linked_lists)


def gather(x: Array, indices: Array) -> Array:
    """Run the embedding kernel, with the activation `x` as its table."""
    return embedding(indices, x)


def gather_backward(d_out: Array, x: Array, indices: Array) -> Array:
    d_x = zeros(x.shape)
    embedding_backward(d_out, indices, d_x)
    return d_x

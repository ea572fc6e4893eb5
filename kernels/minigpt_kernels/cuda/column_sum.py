"""Launch the kernel of column_sum.cu."""

from minigpt_kernels.cuda.device import Array
from minigpt_kernels.cuda.launch import Kernel, ceil_div

ROWS_PER_BLOCK = 32  # in the first stage: each partial sum covers this many rows

_accumulate = Kernel("column_sum.cu", "accumulate_partial_sums")


def accumulate_partial_sums(total: Array, partial_sums: Array) -> None:
    """Add partial_sums.sum(axis=0) to `total`."""
    row_count, width = partial_sums.shape
    _accumulate(ceil_div(width, 32), 8 * 32, total=total, partial_sums=partial_sums, row_count=row_count, width=width)

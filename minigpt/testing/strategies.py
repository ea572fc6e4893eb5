"""Hypothesis strategies, for shapes that the case table does not list."""

from hypothesis import strategies as st

from minigpt.model.config import Config
from minigpt.parity.cases import Case
from minigpt.parity.table import get_operation_spec

BLOCK_SIZES = (6, 16, 48, 64, 128)  # of vectors, tiles and groups
# The maximum of each size that multiplies a case's cost or needs a wider range. The default is 140.
MAX_SIZES = {"batch": 3, "slots": 4, "heads": 5, "head_size": 70, "rows": 70, "size": 5000, "characters": 1000}


def create_size_strategy(maximum: int = 140) -> st.SearchStrategy[int]:
    """Create a strategy for sizes from 1 to `maximum`, biased towards values adjacent to BLOCK_SIZES."""
    boundary_sizes = [size for block in BLOCK_SIZES for size in (block - 1, block, block + 1) if size <= maximum]
    return st.integers(1, maximum) | st.sampled_from(boundary_sizes or [maximum])


def cases(name: str, smooth: bool = False) -> st.SearchStrategy[Case]:
    """Generate table cases of the operation `name` with random sizes and seed. Set `smooth` for finite differences."""
    spec = get_operation_spec(name)
    options = {repr(case.options): case.options for case in spec.cases if case.is_smooth or not smooth}
    shapes = st.tuples(*(create_size_strategy(MAX_SIZES.get(size, 140)) for size in spec.size_names))
    return st.builds(Case, shapes, st.sampled_from(list(options.values())), st.integers(0, 2**32 - 1))


@st.composite
def draw_config(draw: st.DrawFn) -> Config:
    """Generate a small Config with arbitrary dimensions, using Hypothesis's `draw`."""
    n_head = draw(st.integers(1, 5))
    return Config(
        vocab_size=draw(st.integers(2, 70)),
        n_positions=draw(st.integers(2, 40)),
        n_embd=n_head * draw(st.integers(4 if n_head == 1 else 2, 18)),
        n_layer=draw(st.integers(1, 2)),
        n_head=n_head,
        n_inner=draw(st.none() | create_size_strategy(70)),
        layer_norm_epsilon=draw(st.sampled_from([1e-5, 1e-2])),
    )

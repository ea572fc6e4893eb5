"""Invocation builders: `prepare_NAME` takes an InputFactory, the sizes, and options by keyword.

Inputs are scaled so that results are of order 1. A backward names each gradient after its input: `d_x` for `x`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from minigpt.parity.inputs import Invocation


def create_in_place_invocation(
    run: Callable[[], None], scales: Mapping[str, Any], bytes: int | None = None
) -> Invocation:
    """Create an Invocation for `run`, an in-place operation whose only results are its mutated inputs."""

    def run_operation() -> dict[str, Any]:
        run()
        return {}

    return Invocation(run_operation, scales, bytes=bytes)


def get_leading_shape(rows: int, batch: int | None) -> tuple[int, ...]:
    """Return the shape before the channel axis: (rows,), or (batch, rows) if `batch` is set."""
    return (rows,) if batch is None else (batch, rows)

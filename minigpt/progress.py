"""Progress bars for long-running operations."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


def create_progress_bar(label: str, enabled: bool = True) -> "Progress":
    """Create a progress bar on stderr, if `enabled` and stderr is a TTY. A task's `description` shows its metrics."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    columns = label, MofNCompleteColumn(), BarColumn(20), TextColumn("{task.description}"), TimeRemainingColumn(True)
    is_disabled = not (enabled and console.is_terminal)
    return Progress(
        *columns,
        "left",
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=is_disabled,
    )

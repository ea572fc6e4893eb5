"""The shared style of all figures. This module neither uses pyplot nor modifies matplotlib's global settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from minigpt.errors import MiniGPTError, reraise_as_minigpt_error

# Okabe and Ito's palette, which stays distinct for colour-blind readers. "C0", "C1", ... name these in order.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
DIVERGING_COLORMAP = "RdBu_r"  # the diverging colormap, for signed values; the default is sequential

STYLE: dict[Any, Any] = {
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "image.aspect": "auto",
    "image.cmap": "Blues",
    "image.interpolation": "nearest",
    "legend.frameon": False,
    "savefig.dpi": 120,
    "svg.hashsalt": "minigpt",  # makes SVG element ids deterministic
}


def require_matplotlib() -> None:
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise MiniGPTError('figures need matplotlib: run `pip install ".[plots]"` in a clone of minigpt') from error


def validate_figure_path(path: str | Path) -> None:
    """Raise MiniGPTError unless matplotlib is installed and supports the file extension of `path`."""
    require_matplotlib()
    from matplotlib.backend_bases import FigureCanvasBase

    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        name = Path(path).name
        raise MiniGPTError(f"unsupported figure format in {name!r}: use the extension .png, .svg or .pdf")


@contextmanager
def figure(path: str | Path, rows: int = 1, columns: int = 1, size: tuple[float, float] = (7, 3.2)) -> Iterator[Any]:
    """Yield the axes of a `rows` × `columns` figure, and save it to `path` when the `with` block exits."""
    validate_figure_path(path)
    from matplotlib import style
    from matplotlib.figure import Figure

    path = Path(path)
    with style.context(["default", STYLE]):
        canvas = Figure(figsize=size)
        yield canvas.subplots(rows, columns)
        with reraise_as_minigpt_error(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            canvas.savefig(path)


def escape_unprintable_text(text: str) -> str:
    r"""Escape control characters in `text`: a newline becomes \n."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def escape_label(text: str) -> str:
    """Escape `text` for matplotlib, in which "$" would start mathtext."""
    return escape_unprintable_text(text).replace("$", r"\$")

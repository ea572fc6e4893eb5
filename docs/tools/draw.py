"""Redraw the book's figures: python docs/tools/draw.py [CHAPTER | CHAPTER.FIGURE ...]

Each function draw_NAME of figures/<chapter>.py takes a path and saves one figure there, with minigpt.plotting.figure.
For example, `draw_heads` of figures/attention.py draws book/figures/attention-heads.png.
A chapter's LESSON_FIGURES, such as {"ngrams": ["pairs"]}, names figures that a lesson draws: ngrams-pairs.png.
"""

import argparse
import functools
import importlib
import inspect
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from minigpt.lessons import run_lesson
from pages import ROOT

FIGURE_DIRECTORY = ROOT / "docs" / "book" / "figures"
CHAPTERS = sorted(path.stem for path in (Path(__file__).parent / "figures").glob("[!_]*.py"))
MAX_FIGURE_BYTES = 60_000


def collect_figures(chapter: str, lesson_directory: Path | None = None) -> dict[Path, Callable[[Path], None]]:
    """Map the path of each figure in `chapter` to its plot function. `lesson_directory` contains lesson output."""
    module = importlib.import_module(f"figures.{chapter}")
    figures = {
        FIGURE_DIRECTORY / f"{chapter}-{name.removeprefix('draw_')}.png".replace("_", "-"): function
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and name.startswith("draw_")
    }
    for lesson, names in getattr(module, "LESSON_FIGURES", {}).items():
        for path in (FIGURE_DIRECTORY / f"{lesson}-{name}.png" for name in names):
            assert path not in figures, f"both a function and the lesson {lesson} draw {path.name}"
            figures[path] = functools.partial(copy_from_lesson, lesson, lesson_directory)
    return figures


def copy_from_lesson(lesson: str, lesson_directory: Path | None, path: Path) -> None:
    shutil.copyfile(Path(lesson_directory or run_full_lesson(lesson).name, path.name), path)


@functools.cache
def run_full_lesson(lesson: str) -> tempfile.TemporaryDirectory:
    directory = tempfile.TemporaryDirectory()
    run_lesson(lesson, out=directory.name)
    return directory


def compress_image(path: Path) -> None:
    """Quantise the PNG at `path` to 256 colours, which reduces a plot to about a third of its size."""
    from PIL import Image

    with Image.open(path) as image:
        palette_image = image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    palette_image.save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Redraw the book's figures.")
    parser.add_argument("names", nargs="*", help=f"CHAPTER or CHAPTER.FIGURE, from {', '.join(CHAPTERS)}; or all")
    parser.add_argument(
        "--from", dest="lesson_directory", type=Path, help="the --out directory of earlier full lesson runs"
    )
    arguments = parser.parse_args()
    for name in arguments.names or CHAPTERS:
        chapter, _, figure_name = name.partition(".")
        figures = collect_figures(chapter, arguments.lesson_directory) if chapter in CHAPTERS else {}
        suffix = f"-{figure_name}".replace("_", "-") if figure_name else ""
        selected = {path: function for path, function in figures.items() if path.stem.endswith(suffix)}
        if not selected:
            parser.error(f"no figure is named {name}: the chapters are {', '.join(CHAPTERS)}")
        for path, function in selected.items():
            function(path)
            compress_image(path)
            size = path.stat().st_size
            print(f"{path.relative_to(ROOT)}: {size // 1000} kB{', too large' if size > MAX_FIGURE_BYTES else ''}")


if __name__ == "__main__":
    main()

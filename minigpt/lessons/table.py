"""Read two numeric columns from a delimited text file."""

import csv
import math
import re
from pathlib import Path

import numpy as np

from minigpt.errors import MiniGPTError, reraise_as_minigpt_error
from minigpt.ops.arrays import Array
from minigpt.training.corpus import read_text_chunks

NUMBER = re.compile(r"[-+]?(\d+\.?|\d*[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 and 1.234 are ambiguous: a decimal or a thousands separator


def read_table(file: Path) -> tuple[list[str], Array]:
    """Return the two column names and the values in `file`.  -> 2 names, (N, 2)"""
    lines = "".join(read_text_chunks(file)).replace("−", "-").split("\n")
    with reraise_as_minigpt_error(csv.Error):
        rows_by_delimiter = {
            delimiter: [_parse_cells(line_number, delimiter) for line_number in lines] for delimiter in ";\t ,"
        }
    delimiter = max(
        rows_by_delimiter,
        key=lambda delimiter: sum(bool(NUMBER.fullmatch(cell)) for row in rows_by_delimiter[delimiter] for cell in row),
    )
    names, cells = ["x", "y"], list[tuple[int, str]]()
    for line_number, row in enumerate(rows_by_delimiter[delimiter], start=1):
        if not cells and not any(map(NUMBER.fullmatch, row)):  # a title, or the columns' names
            names = row if len(row) == 2 else names
        elif len(row) == 2 and all(map(NUMBER.fullmatch, row)):
            cells += [(line_number, cell) for cell in row]
        elif row:
            raise MiniGPTError(
                f"{file}, line {line_number}: expected two numbers, x and y, but found {lines[line_number - 1][:60]!r}"
            )

    decimal_comma = delimiter != "," and any("," in cell and not GROUPED.fullmatch(cell) for _, cell in cells)
    numbers = []
    for line_number, cell in cells:
        if ("." if decimal_comma else ",") in cell:
            raise MiniGPTError(
                f"{file}, line {line_number}: {cell} is ambiguous: use decimal points, and do not group digits"
            )
        numbers.append(float(cell.replace(",", ".")))
        if math.isinf(numbers[-1] * numbers[-1]):
            raise MiniGPTError(f"{file}, line {line_number}: {cell} is too large: its square must be finite")
    return names, np.array(numbers).reshape(-1, 2)


def _parse_cells(line: str, delimiter: str) -> list[str]:
    """Return the non-empty cells of `line`. A line that starts with "# " is a comment, but a cell #N/A is not."""
    if line.startswith("# "):
        return []
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "))
    return [cell.strip() for cell in row if cell.strip()]

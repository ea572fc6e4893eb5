"""Parses CSV and TSV files of sentences with binary labels, including spreadsheet exports."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.ops.arrays import Array
from minigpt.validation import validate_integer

# The accepted column names, in order of precedence.
LABEL_COLUMNS = ("label", "labels", "sentiment", "class")
SENTENCE_COLUMNS = ("sentence", "sentences", "text", "review")
SEPARATORS = ",;\t|"
MAX_HEADER_LINE = 50  # titles and notes may precede the header
NEGATIVE_LABELS = ("negative", "neg", "bad", "false", "no")
POSITIVE_LABELS = ("positive", "pos", "good", "true", "yes")
TSV_CELL = r' *+(?:"(?:[^"]|"")*+"|(?!")[^\t]*+)'
QUOTED_TSV_ROW = re.compile(rf"{TSV_CELL}(?:\t{TSV_CELL})*+")


class Table(NamedTuple):
    sentences: list[str]
    labels: Array  # (N,): 0 or 1
    classes: tuple[str, str] = ("0", "1")  # the labels in the file

    def select_rows(self, rows: Sequence[int] | Array) -> "Table":
        return Table([self.sentences[row] for row in rows], np.asarray(self.labels)[rows], self.classes)

    def split(self, count: int, seed: int = 0) -> tuple["Table", "Table"]:
        """Return a stratified random sample of `count` rows, and the remaining rows."""
        labels, rng = np.asarray(self.labels), np.random.default_rng(seed)
        sort_keys = np.empty(len(labels))
        for class_mask in (labels == 0, labels == 1):  # distribute each class uniformly over (0, 1)
            sort_keys[class_mask] = (rng.permutation(class_mask.sum()) + 0.5) / max(class_mask.sum(), 1)
        count = validate_integer("the number of rows", count, minimum=1)
        sample, remainder = np.split(np.argsort(sort_keys, kind="stable"), [count])
        return self.select_rows(np.sort(sample)), self.select_rows(np.sort(remainder))

    def hold_out(self) -> tuple["Table", "Table"]:
        """Return a test split with 20% of the rows, and a training split with the remainder."""
        counts = np.bincount(self.labels, minlength=2)
        if counts.min() < 2:
            raise MiniGPTError(f"a test split requires at least 2 rows per label, not {counts[0]} and {counts[1]}")
        return self.split(max(len(self.labels) // 5, 2))


def read_table(path: str | Path, classes: tuple[str, str] | None = None) -> Table:
    """Read a CSV file with the columns `label` and `sentence`. For a test set, pass the training set's `classes`."""
    path = Path(path).expanduser()
    rows = list(_parse_rows(path))
    if not rows:
        raise MiniGPTError(f"{path} has no rows under its header")
    counts = Counter(label for _, label, _ in rows)
    if classes is None and len(counts) == 1:
        raise MiniGPTError(f"{path} needs two different labels, but every row has {rows[0][1]!r:.40}")
    if classes is None:
        negative, positive = sorted((label for label, _ in counts.most_common(2)), key=_get_label_sort_key)
        classes = negative, positive
    for line_number, label, _ in rows:
        if label not in classes:
            expected = " or ".join(f"{name!r:.40}" for name in classes)
            raise MiniGPTError(
                f"{path}, line {line_number}: label must be one of two classes, {expected}, not {label!r:.40}"
            )
    return Table([sentence for *_, sentence in rows], np.array([classes.index(row[1]) for row in rows]), classes)


def _parse_rows(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, label and sentence of each non-empty row in `path`."""
    lines = _read_lines(path)
    header_line, separator, header = _find_header(lines, path)
    columns = [_find_column(header, LABEL_COLUMNS), _find_column(header, SENTENCE_COLUMNS)]
    if duplicates := [header[column] for column in columns if header.count(header[column]) > 1]:
        raise MiniGPTError(f"{path}, line {header_line}: two columns are named {duplicates[0]}")
    quote = None if separator == "\t" and _has_literal_quotes(lines[header_line:], max(columns)) else '"'
    reader = csv.reader(lines[header_line:], delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True)
    line_number = header_line + 1
    column_count = max(index for index, name in enumerate(header) if name) + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row] + [""] * (len(header) - len(row))
            is_header = _normalise_column_names(cells)[: len(header)] == header  # concatenated files repeat it
            label, sentence = (cells[column] for column in columns)
            if any(cells) and not is_header:
                if any(cells[column_count:]):
                    hint = f"enclose a sentence that contains {separator!r} in double quotes"
                    raise MiniGPTError(f"{path}, line {line_number}: more cells than header columns: {hint}")
                if not label or not sentence:
                    missing_column = "sentence" if label else "label"
                    raise MiniGPTError(f"{path}, line {line_number}: the {missing_column} is missing")
                yield line_number, _normalise_label(label), sentence
            line_number = header_line + reader.line_num + 1
    except csv.Error as error:
        hint = 'a cell that starts with " must end with one, and any inside it must be doubled'
        raise MiniGPTError(f"{path}, line {line_number}: {error}: {hint}") from None


def _has_literal_quotes(lines: list[str], tab_count: int) -> bool:
    """Return whether all `lines` are complete TSV rows and some cell starts with a non-enclosing quote."""
    rows = [line.rstrip("\n") for line in lines if line.strip()]
    return all(row.count("\t") >= tab_count for row in rows) and not all(map(QUOTED_TSV_ROW.fullmatch, rows))


def _read_lines(path: Path) -> list[str]:
    hint = 'save it as "CSV UTF-8"'
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = list(file)
    except OSError as error:
        raise MiniGPTError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise MiniGPTError(f"{path} is not UTF-8 text: {hint}") from None
    if any("\0" in line for line in lines):
        raise MiniGPTError(f"{path} is not UTF-8 text (it contains NUL bytes): {hint}")
    return lines


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """Return the 1-based line number, delimiter and column names of the header in `lines`."""
    for line_number, line in enumerate(lines[:MAX_HEADER_LINE], start=1):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            names = _normalise_column_names(cells)
            if set(names) & set(LABEL_COLUMNS) and set(names) & set(SENTENCE_COLUMNS):
                return line_number, separator, names
    description = next((f"starts with {line.strip()!r:.60}" for line in lines if line.strip()), "is empty")
    raise MiniGPTError(f"{path} needs a header row with the columns label and sentence, but it {description}")


def _find_column(header: list[str], accepted_names: Sequence[str]) -> int:
    return next(header.index(name) for name in accepted_names if name in header)


def _normalise_column_names(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _parse_number(label: str) -> float | None:
    try:
        number = float(label.replace(",", ".").replace("−", "-"))
    except ValueError:
        return None
    return number + 0 if np.isfinite(number) else None  # + 0 turns -0 into 0


def _normalise_label(label: str) -> str:
    """Return the canonical form of `label`: 1, 1.0 and +1 are equal, and so are Good and GOOD."""
    return label.casefold() if (number := _parse_number(label)) is None else f"{number:.15g}"


def _get_label_sort_key(label: str) -> tuple[float, str]:
    """Return a sort key for `label` that orders class 1 last: by numeric value, by polarity, or else alphabetically."""
    return _parse_number(label) or (label in POSITIVE_LABELS) - (label in NEGATIVE_LABELS), label

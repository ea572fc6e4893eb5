"""The `Lesson` context passed to every lesson: options, a model, a corpus, and printing and plotting methods."""

import json
import logging
import re
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

import numpy as np

from minigpt import loading, plotting
from minigpt.api import Model
from minigpt.backend import Backend, get_backend
from minigpt.defaults import DEFAULT_MODEL
from minigpt.errors import MiniGPTError
from minigpt.lessons.english import english
from minigpt.model.config import Config
from minigpt.plotting import escape_unprintable_text
from minigpt.tokenizer import Tokenizer
from minigpt.training.corpus import Corpus
from minigpt.validation import validate_integer

log = logging.getLogger("minigpt")

Findings = dict[str, Any]


@dataclass
class Lesson:
    name: str
    out: str | Path = "lesson-figures"
    quick: bool = False
    data: Sequence[str | Path] = ()  # the paths passed to --data
    model: str | Path | Model = DEFAULT_MODEL
    backend: str | Backend = "auto"
    precision: str = "float32"
    threads: int | None = None
    stream: TextIO | None = None  # the destination of `say`: standard output by default

    def pick[Size](self, full: Size, quick: Size) -> Size:
        """Return `quick` if `self.quick`, and otherwise `full`: `steps = lesson.pick(2000, quick=100)`."""
        return quick if self.quick else full

    def say(self, text: str = "") -> None:
        """Print `text` to `stream`, with control characters other than newlines escaped."""
        print("\n".join(map(escape_unprintable_text, text.split("\n"))), file=self.stream or sys.stdout, flush=True)

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Print `rows` under `headings`, with numeric columns right-aligned, and then an empty line."""
        columns = []
        for heading, *values in zip(headings, *rows, strict=True):
            cells = [
                escape_unprintable_text(f"{value:.3f}" if isinstance(value, float | np.floating) else str(value))
                for value in values
            ]
            align = str.rjust if all(re.match(r"[-+]?(\d|inf$|nan$|$)", cell) for cell in cells) else str.ljust
            width = max(map(len, [heading, *cells]))
            columns.append([align(cell, width) for cell in [heading, *cells]])
        self.say("".join("  ".join(row).rstrip() + "\n" for row in zip(*columns, strict=True)))

    def progress(self, text: str) -> None:
        log.info("%s", text)

    def figure(
        self, name: str, rows: int = 1, columns: int = 1, size: tuple[float, float] = (7, 3.2)
    ) -> AbstractContextManager[Any]:
        """Yield a `rows` × `columns` grid of axes, then save the figure as LESSON-`name`.png in the directory `out`."""
        path = Path(self.out).expanduser() / f"{self.name}-{name}.png"
        self.progress(f"drawing {path}")
        return plotting.figure(path, rows, columns, size)

    @property
    def files(self) -> list[Path]:
        return [Path(file).expanduser() for file in ([self.data] if isinstance(self.data, str | Path) else self.data)]

    @cached_property
    def text(self) -> str:
        """The concatenated text of `files`, or the default corpus."""
        return "".join(Corpus(self.files).iter_text_chunks()) if self.files else english()

    @cached_property
    def ops(self) -> Backend:
        return get_backend(self.backend, self.precision)

    @cached_property
    def gpt(self) -> Model:
        """The model specified by `model`, loaded on first use. It is shared: do not modify its weights."""
        return self.model if isinstance(self.model, Model) else self.load(self.model)

    def load(self, source: str | Path, precision: str | None = None) -> Model:
        """Load the model `source` in `precision` for inference, with this lesson's backend and thread count."""
        return loading.load(source, self.backend, precision or self.precision, speculative=False, threads=self.threads)

    def create(self, config: Config, tokenizer: Tokenizer | None = None, seed: int = 0) -> Model:
        """Create an untrained model from `config`, with this lesson's backend, precision and thread count."""
        return loading.create(config, self.backend, self.precision, seed, tokenizer, threads=self.threads)

    def run_module(self, module: ModuleType) -> Findings:
        """Validate the options and the output directory, call `module.run`, and return its findings as JSON types."""
        if self.files and not hasattr(module, "DATA"):
            raise MiniGPTError(f"--data is not accepted by the lesson {self.name}, which generates its own data")
        if self.threads is not None:
            self.ops.set_threads(validate_integer("threads", self.threads, minimum=1))
        plotting.require_matplotlib()
        output_directory = Path(self.out).expanduser()
        try:
            output_directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=output_directory).close()
        except OSError as error:
            raise MiniGPTError(f"cannot save figures in the --out directory {self.out}: {error.strerror}") from None
        findings: Findings = json.loads(json.dumps(module.run(self), default=lambda array: array.tolist()))
        return findings

"""Run a page's Python blocks and `minigpt` commands, in this process and in the working directory.

docs/contributing.md describes the <!-- test: ... --> comments that change how a block is treated.
"""

import contextlib
import copy
import io
import itertools
import os
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import typer.main

from minigpt import cli
from minigpt.defaults import DEFAULT_MODEL
from minigpt.loading import load
from pages import Block, parse_blocks

SHELLS = ("sh", "bash", "shell", "console")
OPERATORS = ("|", "||", "&", "&&", ";", "<", ">", ">>", "2>")
MODEL_CACHE = {}  # at most one model, keyed by its load options


def extract_commands(block: Block) -> Iterator[list[str]]:
    """Yield the argv of each line in `block` that invokes minigpt, directly or through a launcher."""
    for line in block.code.replace("\\\n", " ").splitlines():
        if block.language == "console" and not line.startswith("$ "):
            continue  # output
        if re.search(r"\bminigpt ", line):
            words = shlex.split(line.removeprefix("$ "), comments=True)
            if "minigpt" in words and extract_arguments(words):
                yield words[2:] if words[:2] == ["python", "-m"] else words


def extract_arguments(words: list[str]) -> list[str]:
    return list(itertools.takewhile(lambda word: word not in OPERATORS, words[words.index("minigpt") + 1 :]))


def parse_command(argv: list[str]) -> None:
    """Raise an error unless the command in `argv` exists and accepts its options. Do not run it."""
    command = typer.main.get_command(cli.build_app())
    context = command.context_class(command)
    while hasattr(command, "list_commands") and argv and not argv[0].startswith("-"):
        name, *argv = argv
        command = command.get_command(context, name)
        assert command is not None, f"unknown command {name}"
    if "--help" not in argv:
        command.make_context("minigpt", list(argv))


@contextlib.contextmanager
def cache_gpt2() -> Iterator[None]:
    """Patch `load` to reuse GPT-2 across commands, unless a command has modified its weights."""
    loaded_models = []

    def load_cached_model(source=DEFAULT_MODEL, *options, **keyword_options):
        if source not in ("gpt2", DEFAULT_MODEL):
            return load(source, *options, **keyword_options)
        key = repr((options, keyword_options))
        model = MODEL_CACHE.pop(key, None) or load(source, *options, **keyword_options)
        loaded_models.append((key, copy.copy(model), model.weights.version))
        return model

    with mock.patch("minigpt.loading.load", load_cached_model):
        yield
    for key, model, version in loaded_models:
        MODEL_CACHE.clear()
        if model.weights.version == version:
            MODEL_CACHE[key] = model
    loaded_models.clear()


def run_command(argv: list[str]) -> None:
    with mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(), encoding="utf-8")), cache_gpt2():
        try:
            cli.main(argv)
        except SystemExit as system_exit:
            assert not system_exit.code, f"minigpt {shlex.join(argv)} exited with status {system_exit.code}"


def parse_test_mode(block: Block) -> tuple[str, list[str]]:
    """Return the test mode of `block`, and that mode's arguments."""
    if block.directive != "test":
        return "skip" if block.directive == "excerpt" else "run", []
    test_mode, _, rest = block.arguments.partition(" ")
    assert test_mode in ("skip", "parse", "with", "file", "output"), (
        f"line {block.start}: unknown test comment {block.arguments!r}"
    )
    return test_mode, shlex.split(rest) if test_mode in ("with", "file") else []


def needs_weights(text: str) -> bool:
    """Return whether the page `text` loads GPT-2, which is the default model of every command and of load()."""
    executed_blocks = [block for block in parse_blocks(text) if parse_test_mode(block)[0] in ("run", "with")]
    return any(
        re.search(r"gpt2|load\(", block.code) if block.language == "python" else any(extract_commands(block))
        for block in executed_blocks
        if block.language in ("python", *SHELLS)
    )


def run_block(block: Block, page: Path, namespace: dict) -> None:
    test_mode, mode_arguments = parse_test_mode(block)
    if test_mode == "file":
        Path(mode_arguments[0]).write_text(block.code, encoding="utf-8")
    elif test_mode != "skip" and block.language == "python":
        code = compile("\n" * block.start + block.code, str(page), "exec")  # tracebacks show the page's own lines
        if test_mode != "parse":
            exec(code, namespace)
    elif test_mode != "skip" and block.language in SHELLS:
        for words in extract_commands(block):
            is_runnable = (
                words == ["minigpt", *extract_arguments(words)] and words[1] != "serve"
            )  # a server does not exit
            (run_command if is_runnable and test_mode != "parse" else parse_command)(
                extract_arguments(words) + mode_arguments
            )


def run_page(page: Path, directory: Path) -> None:
    """Run the code blocks of `page` in order, in one namespace. Run in `directory`, with an English input.txt."""
    prose = "\n".join(topics.values())[:40_000]
    (directory / "input.txt").write_text(prose, encoding="utf-8")
    namespace, stdout = {"__name__": "__main__"}, io.StringIO()
    with (
        contextlib.chdir(directory),
        mock.patch.object(sys, "path", [str(directory), *sys.path]),
        mock.patch.dict(os.environ),
    ):
        for block in parse_blocks(page.read_text(encoding="utf-8")):
            if parse_test_mode(block)[0] == "output":
                expected, actual = block.code.split(), stdout.getvalue().split()
                assert expected == actual, f"line {block.start}: the block above prints\n{stdout.getvalue()}"
            else:
                with contextlib.redirect_stdout(stdout := io.StringIO()):
                    run_block(block, page, namespace)
    namespace.clear()  # its functions refer to it, which would keep its models in memory

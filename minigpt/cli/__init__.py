"""The `minigpt` command. Each subcommand is a submodule that defines `run_command`, or a Typer named `app`.

The submodules import NumPy and the model lazily, to minimise the startup time of `--help`.
"""

import importlib
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import typer

from minigpt.cli.output import escape_control_characters
from minigpt.errors import MiniGPTError

# Subcommands by their heading in --help. The subcommand `x` is defined in x.py.
COMMANDS = {
    "Inference": [
        "generate",
        "chat",
        "serve",
    ],
    "Training": [
        "train",
        "eval",
    ],
    "Alignment": [
        "sft",
        "rank",
        "reward",
        "ppo",
        "dpo",
    ],
    "Interpretability": [
        "next",
        "tokenize",
        "inspect",
    ],
    "Lessons": [
        "lesson",
    ],
    "Files and backends": [
        "convert",
        "info",
        "check",
        "bench",
    ],
}
# The extra that installs each optional library.
EXTRAS = {
    "fastapi": "serve",
    "matplotlib": "plots",
    "mlxtend": "lessons",
    "numba": "cpu",
    "starlette": "serve",
    "uvicorn": "serve",
    "scipy": "lessons",
}


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="GPT-2 in explicit NumPy, with kernels that match it.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    for heading, names in COMMANDS.items():
        for name in names:
            module = importlib.import_module(f"minigpt.cli.{name}")
            if hasattr(module, "app"):
                app.add_typer(module.app, name=name, rich_help_panel=heading)
            else:
                app.command(name, rich_help_panel=heading)(module.run_command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the subcommand in `arguments`, and raise SystemExit with its exit status."""
    _prepare_streams()
    try:
        with _configure_stderr_logging():
            try:
                # Pass the arguments explicitly, or on Windows Typer would expand * and ~ in a prompt.
                arguments = sys.argv[1:] if arguments is None else arguments
                sys.exit(build_app()(args=arguments, prog_name="minigpt", standalone_mode=False))
            finally:
                sys.stdout.flush()
    except typer.TyperException as error:  # a usage error, or no subcommand, for which Typer has printed the help
        if message := error.format_message().strip():
            _exit_with_error(f"{message.removesuffix('.')} (see --help)", error.exit_code)
        sys.exit(error.exit_code)
    except MiniGPTError as error:
        _exit_with_error(str(error))
    except ModuleNotFoundError as error:
        library = (error.name or "").partition(".")[0]
        if library not in EXTRAS:
            raise
        _exit_with_error(f'this needs {library}: run `pip install ".[{EXTRAS[library]}]"` in a clone of minigpt')
    except MemoryError as error:
        _exit_with_error(f"out of memory. {error}")
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except OSError as error:
        _discard_buffered_output()
        if isinstance(error, BrokenPipeError):  # the pipe's consumer has exited
            sys.exit(1)
        _exit_with_error(str(error))


def _exit_with_error(message: str, exit_status: int = 1) -> NoReturn:
    print("error:", escape_control_characters(" ".join(message.strip().splitlines())), file=sys.stderr)
    sys.exit(exit_status)


def _prepare_streams() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # the stream was closed at startup
            setattr(sys, name, open(os.devnull, "r+", encoding="utf-8"))  # noqa: PTH123, SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a model can generate any character, regardless of the locale
            stream.reconfigure(encoding="utf-8", errors="replace")


def _discard_buffered_output() -> None:
    """Redirect an unwritable stdout to the null device, so that the flush at exit does not fail again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _configure_stderr_logging() -> Iterator[None]:
    class StderrHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            # Look up sys.stderr for each record, since a progress bar replaces it.
            print(escape_control_characters(self.format(record)), file=sys.stderr)

    log, handler = logging.getLogger("minigpt"), StderrHandler()
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)

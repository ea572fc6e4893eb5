"""The command-line options that the benchmarks share."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.paths import REPOSITORY_ROOT
from minigpt_weights import WeightsError, locate, read_config


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1, not {text!r}")
    return int(text)


def create_parser(
    name: str, description: str, engines: Sequence[str], workloads: Sequence[str]
) -> argparse.ArgumentParser:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    add = parser.add_argument
    add("--engines", nargs="+", default=[""], metavar="PART", help=f"a substring of any of: {', '.join(engines)}")
    add("--workloads", nargs="+", default=list(workloads), choices=workloads, metavar="NAME", help=", ".join(workloads))
    add("--model", default="gpt2", help="a model name or directory (default: gpt2)")
    add("--threads", type=parse_positive_integer, default=core_count, help="for every engine (default: %(default)s)")
    add("--rounds", type=parse_positive_integer, default=5, help="(default: %(default)s)")
    add(
        "--out",
        type=Path,
        default=REPOSITORY_ROOT / "benchmarks/results",
        help="the output directory for JSON and charts",
    )
    return parser


def resolve_options(options: argparse.Namespace, engines: Sequence[str]) -> Path:
    """Validate `options`, expand `options.engines` to full names, and return the model's directory."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # unwind, which kills the suspended workers
    for pattern in options.engines:
        if not any(pattern.lower() in name.lower() for name in engines):
            sys.exit(f"--engines {pattern!r} is not a substring of any of {', '.join(engines)}")
    options.engines = [name for name in engines if any(pattern.lower() in name.lower() for pattern in options.engines)]
    try:
        model_directory = locate(options.model).resolve()
        context_length = read_config(model_directory)["n_positions"]
        if context_length < 1024:
            sys.exit(f"--model {options.model} has n_positions={context_length}; the workloads need at least 1024")
        options.out.mkdir(parents=True, exist_ok=True)
    except (WeightsError, OSError) as error:
        sys.exit(str(error))
    return model_directory

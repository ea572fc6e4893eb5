"""Time the tokenizer against the installed peers: python -m benchmarks.tokenizer FILE

Every round reloads each tokenizer, so its caches start empty. An engine whose ids differ is skipped.
"""

import argparse
import json
import os
import sys
import timeit
from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import minigpt
from benchmarks.arguments import parse_positive_integer
from benchmarks.processes import EngineError
from benchmarks.report import format_number, get_cpu_name
from benchmarks.rounds import Measurements, run_round, time_call
from minigpt.tokenizer import load_tokenizer, train_bpe
from minigpt_weights import WeightsError, locate

MINIGPT = "minigpt"
SENTENCE = "The best thing about AI is its ability to"
PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
UNITS = {
    "unseen text": "MB/s",
    "the same again": "MB/s",
    "a sentence": "µs",
    "decode": "MB/s",
    "decode a sentence": "µs",
    "train": "s",
}
Codec = tuple[Callable[[str], Any], Callable[[Any], Any] | None]


def load_minigpt(model_directory: Path) -> Codec:
    tokenizer = load_tokenizer(model_directory, minigpt.get_backend("numba"))
    return tokenizer.encode, tokenizer.decode


def load_tiktoken(model_directory: Path) -> Codec:
    import tiktoken

    reference = load_tokenizer(model_directory, minigpt.get_backend("numpy"))
    ranks = {reference.token_bytes(token_id): token_id for token_id in range(reference.eot_id)}
    encoding = tiktoken.Encoding("gpt2", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
    return encoding.encode_ordinary, encoding.decode


def load_gigatoken(model_directory: Path) -> Codec:
    import gigatoken

    tokenizer = gigatoken.Tokenizer(str(model_directory / "tokenizer.json"))
    return tokenizer.encode, lambda ids: tokenizer.decode(ids).decode("utf-8", "replace")


def load_gigatoken_batch(model_directory: Path) -> Codec:
    """Load gigatoken for `encode_batch`, its only multithreaded entry point."""
    import gigatoken

    tokenizer = gigatoken.Tokenizer(str(model_directory / "tokenizer.json"))
    return lambda text: tokenizer.encode_batch([text])[0], None


def load_tokenizers(model_directory: Path) -> Codec:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(model_directory / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids, tokenizer.decode


def train_minigpt(chunks: list[str], vocab_size: int) -> None:
    train_bpe(chunks, vocab_size, minigpt.get_backend("numba"))


def train_rustbpe(chunks: list[str], vocab_size: int) -> None:
    import rustbpe

    rustbpe.Tokenizer().train_from_iterator(iter(chunks), vocab_size, pattern=PATTERN)


def train_tokenizers(chunks: list[str], vocab_size: int) -> None:
    from tokenizers import ByteLevelBPETokenizer

    ByteLevelBPETokenizer().train_from_iterator(chunks, vocab_size, min_frequency=1, show_progress=False)


LOADERS = {
    MINIGPT: load_minigpt,
    "tiktoken": load_tiktoken,
    "gigatoken": load_gigatoken,
    "gigatoken batch": load_gigatoken_batch,
    "tokenizers": load_tokenizers,
}
TRAINERS = {MINIGPT: train_minigpt, "rustbpe": train_rustbpe, "tokenizers": train_tokenizers}


def measure_microseconds(function: Callable[[Any], Any], argument: Any) -> float:
    return min(timeit.repeat("f(x)", globals={"f": function, "x": argument}, number=500, repeat=3)) / 500 * 1e6


def measure_codec(codec: Codec, data: bytes, expected: np.ndarray) -> dict[str, float | None]:
    """Time `codec` on `data` and SENTENCE. Decoding uses the engine's id type for `data`, and a list for SENTENCE."""
    encode, decode = codec
    sentence_ids = [int(token_id) for token_id in encode(SENTENCE)]
    cold_seconds, ids = time_call(encode, data.decode())  # a new str each time, since a str caches its UTF-8 encoding
    warm_seconds, _ = time_call(encode, data.decode())
    if not np.array_equal(np.asarray(ids), expected):
        raise EngineError("its ids differ from the reference's")
    values = {"unseen text": len(data) / 1e6 / cold_seconds, "the same again": len(data) / 1e6 / warm_seconds}
    if decode:
        decode(ids[:1000])
        values["a sentence"] = measure_microseconds(encode, SENTENCE)
        values["decode a sentence"] = measure_microseconds(decode, sentence_ids)
        values["decode"] = len(data) / 1e6 / time_call(decode, ids)[0]
    return values


def run_benchmark(text: str, model_directory: Path, engines: list[str], vocab_size: int, rounds: int) -> Measurements:
    results, data = Measurements(), text.encode()
    expected = load_tokenizer(model_directory, minigpt.get_backend("numpy")).encode(text)
    chunks = [text[start : start + 16_384] for start in range(0, len(text), 16_384)]  # for the peers' threads
    loaders, trainers = ([name for name in engines if name in functions] for functions in (LOADERS, TRAINERS))

    def measure_encoding(name: str) -> dict[str, float | None]:
        return measure_codec(LOADERS[name](model_directory), data, expected)

    def measure_training(name: str) -> dict[str, float | None]:
        return {"train": time_call(TRAINERS[name], chunks, vocab_size)[0]}

    for name in trainers:
        TRAINERS[name]([SENTENCE], 260)
    for round_index in range(rounds):
        run_round(results, "encode", loaders, round_index, measure_encoding)
        run_round(results, "train", trainers, round_index, measure_training)
    return results


def compute_speedup(results: Measurements, quantity: str, peer: str) -> float | None:
    """Return minigpt's speedup over `peer` in `quantity`."""
    minigpt_key, peer_key = (quantity, MINIGPT), (quantity, peer)
    if UNITS[quantity] == "MB/s":
        return results.compute_ratio(minigpt_key, peer_key)
    return results.compute_ratio(peer_key, minigpt_key)


def build_table(results: Measurements, engines: list[str]) -> Table:
    def format_cell(quantity: str, engine: str) -> str:
        median, ratio = results.compute_median(quantity, engine), compute_speedup(results, quantity, engine)
        if median is None:
            return ""
        return format_number(median) + ("" if engine == MINIGPT or not ratio else f" ({ratio:.3g}×)")

    table = Table("", *engines, box=box.SIMPLE_HEAD)
    for quantity, unit in UNITS.items():
        table.add_row(f"{quantity}, {unit}", *(format_cell(quantity, engine) for engine in engines))
    return table


def main() -> None:
    peers = [name for name in LOADERS | TRAINERS if name != MINIGPT]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tokenizer", description=__doc__)
    add = parser.add_argument
    add("files", type=Path, nargs="+", metavar="FILE", help="UTF-8 text, best 1 MB or more; several are joined")
    add("--peers", nargs="*", default=peers, choices=peers, metavar="NAME", help=", ".join(peers))
    add(
        "--vocab-size",
        type=parse_positive_integer,
        default=8192,
        help="of the tokenizer to train (default: %(default)s)",
    )
    add("--threads", type=parse_positive_integer, help="for every engine that uses several (default: all cores)")
    add("--rounds", type=parse_positive_integer, default=5, help="(default: %(default)s)")
    add("--json", action="store_true", help="print every measurement as JSON")
    options = parser.parse_args()

    engines = [MINIGPT, *(name for name in options.peers if find_spec(name.split()[0]))]
    try:
        text = "".join(read_text(path) for path in options.files)
        ops = minigpt.get_backend("numba")
        if options.threads:
            ops.set_threads(options.threads)
        threads = ops.describe()["threads"]
        os.environ["RAYON_NUM_THREADS"] = str(threads)
        results = run_benchmark(text, locate("gpt2"), engines, options.vocab_size, options.rounds)
    except (minigpt.MiniGPTError, WeightsError) as error:
        sys.exit(str(error))
    results.skipped |= {name: "not installed" for name in options.peers if name not in engines}

    if options.json:
        medians = results.compute_medians()
        speedups = {
            quantity: {peer: compute_speedup(results, quantity, peer) for peer in row if peer != MINIGPT}
            for quantity, row in medians.items()
        }
        metadata = {"processor": get_cpu_name(), "threads": threads, "bytes": len(text.encode()), "units": UNITS}
        print(json.dumps({**metadata, "medians": medians, "times_as_fast": speedups, **asdict(results)}, indent=1))
        return
    console = Console(markup=False, highlight=False, emoji=False, width=max(120, Console().width))
    console.print(f"{len(text.encode()) / 1e6:.2f} MB, {get_cpu_name()}, threads: {threads}.")
    console.print("Medians, and in brackets how many times as fast minigpt is.", build_table(results, engines))
    for engine, reason in results.skipped.items():
        console.print(f"skipped {engine} ({reason})")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig") or sys.exit(f"{path} is empty")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {path}: {error}")


if __name__ == "__main__":
    main()

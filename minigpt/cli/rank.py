"""`minigpt rank`: collect an annotator's rankings of sampled completions as preference data."""

import sys
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from minigpt.cli.generate import Seed, Temperature
from minigpt.cli.options import BackendOption, ModelOption, PrecisionOption, ThreadsOption, load_model, log
from minigpt.cli.output import escape_text
from minigpt.defaults import DEFAULT_MODEL
from minigpt.errors import MiniGPTError


def run_command(
    prompts: Annotated[Path, typer.Argument(help="Prompts: lines of text, JSON or JSON Lines.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The JSON Lines file to append each ranking to.")],
    answers: Annotated[int, typer.Option(metavar="K", help="Completions per prompt, from 2 to 9.")] = 4,
    max_tokens: Annotated[int, typer.Option("--max-tokens", "-n", metavar="N", help="Tokens per completion.")] = 64,
    temperature: Temperature = 1.0,
    seed: Seed = None,
    model: ModelOption = DEFAULT_MODEL,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "float32",
    threads: ThreadsOption = None,
) -> None:
    """Rank a model's completions, to create preference data for `reward` or `dpo`."""
    from minigpt.alignment.rank import RankingFile, encode_record_prompt, generate_candidates
    from minigpt.alignment.records import parse_prompt_record, read_records, to_text
    from minigpt.generation.settings import GenerationSettings

    if not 2 <= answers <= 9:
        raise MiniGPTError(f"--answers must be from 2 to 9, not {answers}")
    settings = GenerationSettings(max_tokens, temperature, seed=seed)
    if not (max_tokens and temperature):
        raise MiniGPTError(f"--max-tokens and --temperature must be above 0, not {max_tokens} and {temperature}")
    records = read_records(prompts, parse_prompt_record)
    ranking_file, added_count = RankingFile(out, prompts), 0
    policy = load_model(model, backend, precision, threads)
    pending = [
        (record_number, record, encode_record_prompt(policy, record, settings))
        for record_number, record in ranking_file.iterate_unranked_records(records)
    ]
    if len(pending) < len(records):
        log.info("%d of the prompts are ranked already", len(records) - len(pending))
    try:
        for record_number, record, ids in pending:
            completions = generate_candidates(policy, ids, answers, settings, record_number)
            if len(completions) < 2:
                log.warning("skipped prompt %d, whose completions are identical: raise --temperature", record_number)
                continue
            typer.secho(
                "\n" + _format_labelled_text(f"[{record_number}/{len(records)}] ", to_text(record.prompt)), bold=True
            )
            for label, completion in enumerate(completions, start=1):
                print(_format_labelled_text(f"  {label}. ", completion))
            if order := _read_order(len(completions)):
                ranking_file.append_ranking(record.prompt, [completions[index] for index in order])
                added_count += 1
    except EOFError:
        pass
    finally:
        print(
            f"\n{escape_text(str(out))}: {added_count} added, {len(ranking_file.existing_records) + added_count} in all"
        )


def _format_labelled_text(label: str, text: str) -> str:
    lines = "\n".join(map(escape_text, text.strip().split("\n"))) or "(empty)"
    return label + textwrap.indent(lines, " " * len(label)).lstrip()


def _read_order(count: int) -> list[int] | None:
    """Read a ranking of `count` completions from standard input. Return None to skip; raise EOFError to quit."""
    from minigpt.alignment.rank import parse_order

    while True:
        print("Best to worst, such as", *range(count, 0, -1), "(s skips, q quits): ", end="", file=sys.stderr)
        line = input().strip().lower()
        if line in ("q", "quit"):
            raise EOFError
        if line in ("s", "skip"):
            return None
        try:
            return parse_order(line, count)
        except MiniGPTError as error:
            log.warning(str(error))

"""`minigpt inspect probe`, `colour` and `steer`: fit linear probes, score tokens and steer generation."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from minigpt.cli.generate import Seed, SpecialOption, Temperature, TopK, TopP
from minigpt.cli.inspect.common import (
    InspectContext,
    OutOption,
    TextArgument,
    compute_figure_size,
    quote_token,
    track_progress,
)
from minigpt.cli.options import log, read_text_argument
from minigpt.cli.output import create_console, escape_text, print_json
from minigpt.errors import MiniGPTError

if TYPE_CHECKING:
    from minigpt.interpret import Probe, Table

SourceArgument = Annotated[
    Path, typer.Argument(help="A .json file from `inspect probe --save`, or a table to fit a probe to first.")
]
LayerOption = Annotated[int | None, typer.Option(metavar="N", help="The layer to fit the probe at; 7 in GPT-2.")]
RowsOption = Annotated[int | None, typer.Option(metavar="N", help="Use a stratified random sample of N rows.")]


def evaluate_probe(
    context: InspectContext,
    table: Annotated[Path, typer.Argument(help="A CSV file with the columns label and sentence, and two labels.")],
    test: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The test set. By default 20% of the rows are held out.")
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE.json", help="Save the probe for colour and steer.")] = None,
    layer: LayerOption = None,
    rows: RowsOption = None,
    out: OutOption = None,
) -> None:
    """Fit a linear probe to labelled sentences, and report its test accuracy and that of its best unit."""
    from minigpt.interpret import fit_probe, plots, read_table, sentence_vectors
    from minigpt.plotting import figure

    if save:
        _validate_save_path(save.expanduser())
    train_set = _read_table_sample(table, rows)
    if test:
        test_set = read_table(test, train_set.classes)
    else:
        test_set, train_set = train_set.hold_out()
    probe = fit_probe(context.gpt, train_set, layer, track_progress)
    if save:
        probe.save(save)
    [vectors] = sentence_vectors(context.gpt, test_set.sentences, [probe.layer], track_progress)
    accuracy, unit_accuracy = (probe.accuracy(vectors, test_set.labels, by_unit) for by_unit in (False, True))
    baseline = max(test_set.labels.mean(), 1 - test_set.labels.mean())
    log.info("fitted to %s rows and tested on %s", f"{len(train_set.labels):,}", f"{len(test_set.labels):,}")
    context.print_result(
        {
            "accuracy": accuracy,
            "unit": probe.unit,
            "unit_accuracy": unit_accuracy,
            "baseline": baseline,
            "layer": probe.layer,
            "classes": probe.classes,
            "fitted": len(train_set.labels),
            "tested": len(test_set.labels),
        },
        [f"after layer {probe.layer}", "accuracy"],
        [
            (f"a probe on all {len(probe.weights)} units", f"{accuracy:.1%}"),
            (f"unit {probe.unit} alone", f"{unit_accuracy:.1%}"),
            ("majority-class baseline", f"{baseline:.1%}"),
        ],
    )
    if out:
        with figure(out, columns=2, size=(8, 3)) as panels:
            plots.draw_score_histograms(panels, probe, vectors, test_set.labels)


def _validate_save_path(path: Path) -> None:
    """Raise unless `path` is a new .json file in an existing directory, or a saved probe to overwrite."""
    from minigpt.interpret import load_probe

    if path.suffix.lower() != ".json" or not path.parent.is_dir():
        raise MiniGPTError(f"--save must be a .json file in an existing directory, not {path}")
    if path.exists():
        try:
            load_probe(path)
        except MiniGPTError:
            raise MiniGPTError(f"--save {path} exists and is not a probe: choose another path") from None


def show_token_scores(
    context: InspectContext,
    probe: SourceArgument,
    text: TextArgument,
    all_units: Annotated[bool, typer.Option("--all-units", help="Use the full probe, not its best unit.")] = False,
    layer: LayerOption = None,
    rows: RowsOption = None,
    out: OutOption = None,
    special: SpecialOption = False,
) -> None:
    """Colour each token by the score of the probe's best unit: red for class 0, blue for class 1."""
    from rich.text import Text

    from minigpt.interpret import plots, token_scores
    from minigpt.plotting import figure

    ids, tokens = context.tokenize_text(text, special)
    fitted_probe = _load_or_fit_probe(context, probe, layer, rows)
    scores = token_scores(context.gpt, fitted_probe, ids, by_unit=not all_units)
    terminal = create_console()
    if context.as_json or terminal.color_system is None or terminal.no_color:
        cells = [(quote_token(token), f"{score:+.2f}") for token, score in zip(tokens, scores, strict=True)]
        context.print_result(
            {"tokens": tokens, "scores": scores, "classes": fitted_probe.classes}, ["token", "score"], cells
        )
    else:
        styles = map(_get_score_style, scores / (abs(scores).max() or 1))
        terminal.print(Text.assemble(*zip(map(escape_text, tokens), styles, strict=True)))
        log.info("red is %s, and blue is %s", *map(quote_token, fitted_probe.classes))
    if out:
        height = compute_figure_size(len("".join(tokens)), 0.004, minimum=1) - 0.8
        with figure(out, size=(7, height)) as axes:
            plots.draw_token_scores(axes, tokens, scores, fitted_probe.classes)


def _get_score_style(score: float) -> str:
    """Return the Rich style for `score`, from -1 (red) to 1 (blue)."""
    level = round(255 - 150 * abs(score))
    return f"black on rgb({level},{(level + 255) // 2},255)" if score > 0 else f"black on rgb(255,{level},{level})"


def steer_generation(
    context: InspectContext,
    probe: SourceArgument,
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - to read standard input.")] = "",
    strength: Annotated[
        list[float] | None,
        typer.Option(metavar="S", help="Steering strength towards class 1. Repeatable; by default -0.3, 0 and 0.3."),
    ] = None,
    samples: Annotated[int, typer.Option(metavar="N", help="Samples per strength.")] = 1,
    max_tokens: Annotated[int, typer.Option("--max-tokens", "-n", metavar="N", help="Maximum output tokens.")] = 32,
    layer: LayerOption = None,
    rows: RowsOption = None,
    temperature: Temperature = 0.8,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    special: SpecialOption = False,
) -> None:
    """Generate text with the probe's steering vector added to the residual stream."""
    from minigpt.generation.settings import GenerationOptions, GenerationSettings
    from minigpt.interpret import steering
    from minigpt.interpret.probes import DEFAULT_STRENGTH
    from minigpt.validation import validate_integer

    options: GenerationOptions = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "allow_special": special}
    settings = GenerationSettings(max_tokens, seed=seed, **options)
    prompt = read_text_argument(prompt)
    validate_integer("--samples", samples, minimum=1)
    seeds = [None if seed is None else seed + index for index in range(samples)]
    context.gpt.create_request(prompt, settings)  # validate the prompt before fitting
    fitted_probe = _load_or_fit_probe(context, probe, layer, rows)
    hooks = {
        scale: steering(context.gpt, fitted_probe, scale)
        for scale in strength or (-DEFAULT_STRENGTH, 0, DEFAULT_STRENGTH)
    }
    log.info(
        "negative strengths steer towards %s, and positive strengths towards %s",
        *map(quote_token, fitted_probe.classes),
    )
    outputs = [
        (scale, completion.text)
        for scale, hook in hooks.items()
        for completion in context.gpt.generate_batch([prompt] * samples, max_tokens, seed=seeds, hook=hook, **options)
    ]
    if context.as_json:
        print_json([{"strength": scale, "text": text} for scale, text in outputs])
    else:
        cells = [(f"{scale:g}", escape_text(prompt + text)) for scale, text in outputs]
        context.print_result({}, ["strength", "text"], cells)


def _read_table_sample(path: Path, rows: int | None) -> "Table":
    from minigpt.interpret import read_table

    table = read_table(path)
    return table if rows is None else table.split(rows)[0]


def _load_or_fit_probe(context: InspectContext, source: Path, layer: int | None, rows: int | None) -> "Probe":
    from minigpt.interpret import fit_probe, load_probe

    if source.suffix.lower() != ".json":
        table = _read_table_sample(source, rows)
        return fit_probe(context.gpt, table, layer, track_progress)
    if layer is not None or rows is not None:
        raise MiniGPTError(f"--layer and --rows apply only to a table, but {source} is a saved probe")
    return load_probe(source)

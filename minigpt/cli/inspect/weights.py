"""`minigpt inspect weights`: show the statistics of a weight matrix."""

from typing import Annotated

import typer

from minigpt.cli.inspect.common import InspectContext, OutOption
from minigpt.cli.output import format_bar
from minigpt.errors import MiniGPTError


def show_weights(
    context: InspectContext,
    name: Annotated[
        str | None, typer.Argument(help="A parameter, such as h.0.attn.c_attn. Omit it to list all.")
    ] = None,
    bins: Annotated[int, typer.Option(metavar="N", max=10_000, help="The number of histogram bins.")] = 21,
    window: Annotated[int, typer.Option(metavar="N", help="The window size of the plot's moving average.")] = 64,
    out: OutOption = None,
) -> None:
    """Show a weight matrix's histogram. The plot also shows the matrix and its moving average."""
    from minigpt.interpret import histogram, plots, weight_matrix
    from minigpt.plotting import figure
    from minigpt.validation import validate_integer

    validate_integer("window", window, minimum=1)
    if name is None:
        if out:
            raise MiniGPTError("--out requires a parameter name, such as h.0.attn.c_attn")
        _list_parameters(context)
        return
    matrix = weight_matrix(context.gpt, name)
    counts, edges = histogram(matrix, bins)
    context.print_result(
        {"shape": matrix.shape, "mean": matrix.mean(), "std": matrix.std(), "counts": counts, "edges": edges},
        ["from", "to", "count", ""],
        [
            (f"{edges[i]:.3f}", f"{edges[i + 1]:.3f}", f"{n:,}", format_bar(n / counts.max()))
            for i, n in enumerate(counts)
        ],
    )
    if out:
        with figure(out, columns=3, size=(11, 3.3)) as panels:
            plots.draw_weights(panels, matrix, name, window)


def _list_parameters(context: InspectContext) -> None:
    statistics, rows = {}, []
    for name, parameter in context.gpt.weights.named.items():
        mean, std = float(parameter.mean()), float(parameter.std())
        statistics[name] = {"shape": parameter.shape, "mean": mean, "std": std}
        rows.append((name, " × ".join(map(str, parameter.shape)), f"{mean:.3f}", f"{std:.3f}"))
    context.print_result(statistics, ["name", "shape", "mean", "std"], rows)

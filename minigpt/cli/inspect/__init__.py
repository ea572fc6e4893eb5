"""`minigpt inspect`: a subcommand for each interpretability tool in minigpt.interpret."""

from collections.abc import Callable

import typer

from minigpt.cli.inspect import embeddings, heads, predictions, probes, weights
from minigpt.cli.inspect.common import add_common_options

SUBCOMMANDS: dict[str, dict[str, Callable[..., None]]] = {
    "Predictions": {"lens": predictions.show_logit_lens, "surprise": predictions.show_surprisal},
    "Attention heads": {
        "attention": heads.show_attention,
        "ablate": heads.ablate_heads,
        "induction": heads.show_induction_scores,
    },
    "Embeddings and weights": {
        "neighbours": embeddings.show_neighbours,
        "analogy": embeddings.solve_analogy,
        "map": embeddings.show_projection,
        "path": embeddings.show_trajectory,
        "weights": weights.show_weights,
    },
    "Probes and steering": {
        "probe": probes.evaluate_probe,
        "colour": probes.show_token_scores,
        "steer": probes.steer_generation,
    },
}

app = typer.Typer(help="Inspect a model's predictions, activations and weights.", no_args_is_help=True)
for heading, subcommands in SUBCOMMANDS.items():
    for name, function in subcommands.items():
        app.command(name, rich_help_panel=heading)(add_common_options(function))

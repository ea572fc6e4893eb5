"""Chapter 21: a butterfly reduction across threads, and the tiling of attention across blocks."""

import numpy as np

from minigpt.plotting import figure

TILE, TOKENS = 64, 320


def _plot_butterfly_reduction(axes):
    values = np.array([3, 1, 4, 1, 5, 9, 2, 6])
    threads = np.arange(len(values))
    box = {"boxstyle": "circle", "facecolor": "white", "edgecolor": "C6"}
    for row, distance in enumerate([4, 2, 1, 0]):
        for thread in threads:
            axes.text(thread, row, f"{values[thread]:^2}", ha="center", va="center", bbox=box)
            for source in (thread, thread ^ distance) if distance else ():
                axes.plot([source, thread], [row, row + 1], color="C0" if source != thread else "0.8", linewidth=1)
        values = values + values[threads ^ distance]
    axes.set_yticks(range(4), ["start", "4 apart", "2 apart", "1 apart"])
    axes.set(title="A sum across eight threads", xlabel="thread", ylabel="round", xticks=threads)
    axes.set(xlim=(-0.6, 7.6), ylim=(3.4, -0.4))


def _plot_attention_tiles(axes):
    causal_mask, edges = np.tri(TOKENS), range(0, TOKENS + 1, TILE)
    causal_mask[3 * TILE : 4 * TILE] *= 2.5
    axes.imshow(causal_mask, vmin=0, vmax=5, aspect="equal", extent=(0, TOKENS, TOKENS, 0))
    for step in range(4):
        axes.text((step + 0.3 + 0.2 * (step < 3)) * TILE, 3.62 * TILE, step + 1, ha="center", va="center")
    axes.text(3.5 * TILE, 1.5 * TILE, "never\ncomputed", ha="center", va="center", backgroundcolor="white")
    axes.set(title="One block's four steps in attention", xlabel="key", ylabel="query", xticks=edges, yticks=edges)
    axes.grid(color="C6", linewidth=0.5)


def draw_reduction_and_tiling(path):
    with figure(path, columns=2, size=(7.6, 3.3)) as (left, right):
        _plot_butterfly_reduction(left)
        _plot_attention_tiles(right)

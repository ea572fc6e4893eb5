"""Chapter 7: GPT-2's token and position embeddings."""

import numpy as np

from figures import load_gpt2
from minigpt.plotting import DIVERGING_COLORMAP, figure

LESSON_FIGURES = {"embeddings": ["crane", "trajectory"]}
CATEGORIES = {
    "animals": "dog cat horse cow",
    "colours": "red green blue yellow",
    "numbers": "two three four five",
    "days": "Monday Tuesday Friday Sunday",
    "countries": "France Spain Japan China",
}


def draw_similarity(path):
    model = load_gpt2()
    words = " ".join(CATEGORIES.values()).split()
    table = model.weights.named["wte.weight"]
    vectors = table[model.tokenizer.encode(" " + " ".join(words))] - table.mean(axis=0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    with figure(path, size=(5.6, 4.6)) as axes:
        image = axes.imshow(vectors @ vectors.T, cmap=DIVERGING_COLORMAP, vmin=-1, vmax=1, aspect="equal")
        axes.set_xticks(range(len(words)), words, rotation=90)
        axes.set_yticks(range(len(words)), words)
        axes.set_title("Token vectors of one kind point the same way")
        axes.figure.colorbar(image, label="cosine, after subtracting the mean row")


def draw_positions(path):
    table = load_gpt2().weights.named["wpe.weight"][1:-1]  # the first and last rows are outliers
    left_vectors, singular_values, _ = np.linalg.svd(table - table.mean(axis=0), full_matrices=False)
    explained_variance = singular_values**2 / (singular_values**2).sum()
    with figure(path, size=(7, 3)) as axes:
        for n in range(4):
            component = left_vectors[:, n] * singular_values[n] * np.sign(left_vectors[100, n])
            axes.plot(np.arange(1, len(table) + 1), component, label=f"{n + 1}: {explained_variance[n]:.0%}")
        axes.set(title="The position table is a few smooth waves", xlabel="position", ylabel="coordinate")
        axes.legend(title="direction, and its\nshare of the variance", loc="center left", bbox_to_anchor=(1, 0.5))

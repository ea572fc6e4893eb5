"""GPT-2's attention patterns on repeated tokens, on an ambiguous word and on pronouns."""

import numpy as np

from minigpt import interpret
from minigpt.interpret.embeddings import l2_normalise
from minigpt.interpret.plots import decode_tokens, draw_pattern, draw_weights
from minigpt.lessons.lesson import Findings, Lesson
from minigpt.ops.arrays import Array
from minigpt.plotting import DIVERGING_COLORMAP

HELLO_BYE = " hello" * 10 + " bye" * 10
RIVER = "the river has a steep bank"
OTHER_BANKS = {"by water": "the boat drifted towards the muddy bank", "for money": "the loan came from a big bank"}
# (text, the antecedent of "it", a distractor). The first sentence selects a head, and the others test it.
PRONOUNS = [
    ("Then the dog ran past the house because it", " dog", " house"),
    ("Today the company closed a factory because it", " company", " factory"),
    ("Later the bird left the tree and then it", " bird", " tree"),
    ("At the station, the train stopped because it", " train", " station"),
    ("Then the cook dropped the plate and it", " plate", " cook"),
    ("So the boy kicked the ball and it", " ball", " boy"),
]


def analyse_repeated_tokens(lesson: Lesson) -> Findings:
    activations = lesson.gpt.activations(
        HELLO_BYE, ["embed", "pos_embed", "blocks.0.resid_pre", "blocks.0.attn.pattern"]
    )
    *vectors, patterns = activations.values()
    embeddings = dict(zip(["token", "position", "sum"], vectors, strict=True))
    distinct_counts = {name: len(np.unique(x, axis=0)) for name, x in embeddings.items()}
    lesson.say(
        f"Ten hellos and ten byes make {distinct_counts['token']} different vectors, "
        f"and {distinct_counts['sum']} with positions."
    )
    with lesson.figure("embeddings", rows=3, size=(7, 3.8)) as panels:
        for axes, (name, x) in zip(panels, embeddings.items(), strict=True):
            image = axes.imshow(x[:, :128], cmap=DIVERGING_COLORMAP, vmin=-0.4, vmax=0.4)
            axes.set(title=name, xlabel="the first channels", ylabel="position")
            axes.label_outer()
        axes.figure.colorbar(image, ax=panels, label="value")

    hello_count = patterns.shape[-1] // 2
    to_hello = patterns[:, hello_count:, :hello_count].sum(axis=-1).mean(axis=-1)
    lesson.say(
        f"In the first block, head {to_hello.argmin()} gives the hellos {to_hello.min():.0%} of a bye's attention,"
    )
    lesson.say(f"and head {to_hello.argmax()} gives them {to_hello.max():.0%}.\n")
    with lesson.figure("hello", rows=2, columns=6, size=(8.4, 3.3)) as panels:
        for head, axes in enumerate(panels.flat):
            if head < len(patterns):
                image = axes.imshow(patterns[head], vmin=0, vmax=0.5, aspect="equal")
            axes.set_xticks([hello_count / 2, 1.5 * hello_count], ["hello", "bye"])
            axes.set_yticks([hello_count / 2, 1.5 * hello_count], ["hello", "bye"])
            axes.set(title=f"head {head}", xlabel="key", ylabel="query", visible=head < len(patterns))
            axes.label_outer()
        axes.figure.colorbar(image, ax=panels, label="share of attention", extend="max")
    return {"distinct": distinct_counts, "bye_to_hello": to_hello}


def measure_attention(lesson: Lesson, text: str, word: str) -> Array:
    """Return the attention weight of the last token of `text` on `word`, in every head.  (n_layer, H)"""
    ids = lesson.gpt.encode(text)
    return interpret.attention_maps(lesson.gpt, ids)[:, :, -1, np.isin(ids, lesson.gpt.encode(word))].sum(axis=-1)


def find_top_head(scores: Array) -> tuple[int, int]:
    """Return the (layer, head) index of the maximum of `scores`, which has shape (n_layer, H)."""
    return divmod(int(scores.argmax()), len(scores[0]))


def analyse_ambiguous_word(lesson: Lesson) -> Findings:
    def compute_residual_directions(text: str) -> Array:
        return l2_normalise(np.stack([x[-1] for x in lesson.gpt.activations(text, "blocks.*.resid_post").values()]))

    river = compute_residual_directions(RIVER)
    cosines = {sense: (river * compute_residual_directions(text)).sum(axis=-1) for sense, text in OTHER_BANKS.items()}
    lesson.say(f'"{RIVER}": the cosine of this bank with two others, after each layer.')
    lesson.table(["layer", *cosines], zip(range(len(river)), *cosines.values(), strict=True))
    attention_weights, control = (
        measure_attention(lesson, RIVER.replace(" river", word), word) for word in (" river", " story")
    )
    layer, head = top_head = find_top_head(attention_weights - control)  # selects for the word rather than its position
    lesson.say(
        f'From " bank", head {head} of layer {layer} gives " river" {attention_weights[top_head]:.0%} of its attention,'
    )
    lesson.say(f'and " story" at the same position {control[top_head]:.0%}.\n')
    with lesson.figure("bank", columns=2, size=(8, 3.2)) as (left, right):
        pattern = interpret.attention_maps(lesson.gpt, RIVER)[layer, head]
        names = decode_tokens(lesson.gpt, lesson.gpt.encode(RIVER))
        left.figure.colorbar(
            draw_pattern(left, pattern, names, f"Layer {layer}, head {head}"), label="share of attention"
        )
        for sense, values in cosines.items():
            right.plot(values, marker=".", label=OTHER_BANKS[sense])
        right.set(title="The steep bank beside two others", xlabel="after layer", ylabel="cosine")
        right.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2))
    return {"bank_cosines": cosines, "bank_to_river": attention_weights[top_head], "bank_to_story": control[top_head]}


def analyse_pronouns(lesson: Lesson) -> Findings:
    head = find_top_head(measure_attention(lesson, *PRONOUNS[0][:2]))
    attention_weights = [[measure_attention(lesson, text, word)[head] for word in words] for text, *words in PRONOUNS]
    lesson.say(
        'What does "it" attend to, in head {1} of layer {0}? The first sentence selected that head.'.format(*head)
    )
    rows = [
        (text, antecedent, f"{a:.0%}", distractor, f"{b:.0%}")
        for (text, antecedent, distractor), (a, b) in zip(PRONOUNS, attention_weights, strict=True)
    ]
    lesson.table(["sentence", "antecedent", "", "distractor", ""], rows)
    return {"it_head": head, "it_shares": attention_weights}


def run(lesson: Lesson) -> Findings:
    findings = analyse_repeated_tokens(lesson) | analyse_ambiguous_word(lesson) | analyse_pronouns(lesson)
    name = "h.0.attn.c_proj"
    matrix = interpret.weight_matrix(lesson.gpt, name)
    weight_std = float(matrix.std())
    smoothed_std = float(interpret.moving_average(matrix, 64).std())
    lesson.say(
        f"The weights of {name} have std {weight_std:.3f}, and their 64 × 64 moving average has {smoothed_std:.4f}."
    )
    lesson.say(f"Independent noise would give {weight_std / 64:.4f}.")
    with lesson.figure("weights", columns=3, size=(10, 2.9)) as panels:
        draw_weights(panels, matrix, name, window=64)
    return findings | {"weight_spread": weight_std, "average_spread": smoothed_std}

"""Word embeddings and distributional similarity: train word2vec, then analyse GPT-2's embeddings."""

import re
from collections import Counter

import numpy as np

from minigpt import interpret
from minigpt.errors import MiniGPTError
from minigpt.interpret.embeddings import find_nearest_tokens, l2_normalise
from minigpt.interpret.plots import decode_tokens, draw_trajectory
from minigpt.interpret.probes import get_default_layer
from minigpt.lessons.lesson import Findings, Lesson
from minigpt.ops.adam import AdamStep, adamw
from minigpt.ops.arrays import Array
from minigpt.ops.embedding import embedding, embedding_backward

DATA = "a text"
MAX_VOCAB_SIZE = 3000
WIDTH = 24
WINDOW_RADIUS = 2
BATCH_SIZE = 512
NEGATIVE_SAMPLES = 5
QUERY_WORDS = "true", "two", "left", "list", "integer", "raised", "should"
ANALOGIES = "man king woman queen", "France Paris Japan Tokyo", "big bigger small smaller", "cow calf dog puppy"
# Each prefix is followed by "we saw a crane", so only the prefix determines the word's sense.
CRANES = {
    "bird": ["Among the reeds", "On a nest of eggs", "Beside the herons", "Wading in the marsh", "Catching a fish"],
    "machine": [
        "Among the scaffolding",
        "On a building site",
        "Beside the bulldozers",
        "Lifting steel beams",
        "Unloading a cargo ship",
    ],
}
TRAJECTORY_TEXT = "The best thing about AI is its ability to learn"


def skip_gram_loss(centre_ids: Array, context_ids: Array, tables: Array, grads: Array) -> float:
    """Return the skip-gram loss with negative sampling, and add its gradient to `grads`.

    `context_ids[:, 0]` occurred near `centre_ids` (y = 1), and the other columns are negative samples (y = -1). With
    s = u · v, the loss is log(1 + exp(-y s)), so ds = -y / (1 + exp(y s)), du = ds · v and dv = ds · u.
    (B,), (B, 1 + NEGATIVE_SAMPLES)
    """
    u = embedding(centre_ids, tables[0])
    v = embedding(context_ids, tables[1])
    y = np.where(np.arange(context_ids.shape[1]) == 0, 1, -1).astype(u.dtype)
    losses = np.logaddexp(0, -y * np.einsum("bc,bkc->bk", u, v))
    d_scores = y * np.expm1(-losses) / len(centre_ids)  # the same ds, in a form that cannot overflow
    embedding_backward(np.einsum("bk,bkc->bc", d_scores, v), centre_ids, grads[0])
    embedding_backward(d_scores[..., None] * u[:, None], context_ids, grads[1])
    return float(losses.sum() / len(centre_ids))


def train_word2vec(text: str, steps: int) -> tuple[list[str], Array, list[float]]:
    """Train word2vec on `text` for `steps` steps. Return the vocabulary, the embeddings and the per-step losses."""
    words = re.findall(r"[^\W\d_]+", text.lower())
    vocabulary = [word for word, count in Counter(words).most_common(MAX_VOCAB_SIZE) if count >= 5]
    if len(vocabulary) < 10:
        raise MiniGPTError(
            f"--data must have at least 10 words that occur 5 times each for word2vec, not {len(vocabulary)}"
        )
    word_ids = {word: n for n, word in enumerate(vocabulary)}
    rng = np.random.default_rng(0)
    ids = np.array([word_ids[word] for word in words if word in word_ids])
    tables = rng.normal(0, 0.1, (2, len(vocabulary), WIDTH)).astype(np.float32)  # centre and context embeddings
    grads, mean, mean_square = np.zeros((3, *tables.shape), np.float32)
    losses = []
    for step in range(steps):
        centre_positions = rng.integers(WINDOW_RADIUS, len(ids) - WINDOW_RADIUS, BATCH_SIZE)
        context_positions = centre_positions + rng.choice([-1, 1], BATCH_SIZE) * rng.integers(
            1, WINDOW_RADIUS + 1, BATCH_SIZE
        )
        context_ids = np.column_stack([ids[context_positions], rng.choice(ids, (BATCH_SIZE, NEGATIVE_SAMPLES))])
        losses.append(skip_gram_loss(ids[centre_positions], context_ids, tables, grads))
        adamw(tables, grads, mean, mean_square, AdamStep(step + 1, 0.03 * (1 - step / steps), 0.9, 0.99, 1e-8, 0.02, 1))
    return vocabulary, tables[0] - tables[0].mean(axis=0), losses


def evaluate_word2vec(lesson: Lesson) -> Findings:
    vocabulary, vectors, losses = train_word2vec(lesson.text, lesson.pick(4000, quick=300))
    query_words = [word for word in QUERY_WORDS if word in vocabulary and not lesson.files] or vocabulary[
        1 :: len(vocabulary) // 24 + 1
    ][:8]
    rows = {word: vocabulary.index(word) for word in query_words}
    neighbours = {
        word: [vocabulary[n] for n in find_nearest_tokens(vectors, vectors[row], 4, [row]).ids]
        for word, row in rows.items()
    }
    initial_loss, final_loss = losses[0], np.mean(losses[-20:])
    lesson.say(
        f"word2vec, on the text's {len(vocabulary):,} common words: "
        f"the loss fell from {initial_loss:.2f} to {final_loss:.2f}."
    )
    lesson.table(["word", "its neighbours"], [(word, ", ".join(words)) for word, words in neighbours.items()])
    return {"losses": [initial_loss, final_loss], "word2vec_neighbours": neighbours}


def analyse_word_senses(lesson: Lesson) -> Findings:
    """Project the residual stream of " crane" onto the direction from " machine" to " bird", after every layer."""

    def compute_residual_directions(prefix: str, word: str = "crane") -> Array:
        activations = lesson.gpt.activations(f"{prefix} we saw a {word}", "blocks.*.resid_post")
        return l2_normalise(np.stack([x[-1] for x in activations.values()]))

    sense_axis = l2_normalise(
        compute_residual_directions("That day", "bird") - compute_residual_directions("That day", "machine")
    )
    projections = np.array(
        [[(compute_residual_directions(text) * sense_axis).sum(axis=-1) for text in texts] for texts in CRANES.values()]
    )
    birds, machines = projections = projections - projections.mean(axis=(0, 1))  # (sense, sentence, layer)
    pairwise_accuracy = (birds[:, None] > machines).mean(axis=(0, 1))
    layer = get_default_layer(len(sense_axis))
    lesson.say(
        f'" crane" has one embedding. After layer {layer}, a crane among birds lies further towards " bird" than'
    )
    lesson.say(f"one among machines in {pairwise_accuracy[layer]:.0%} of the pairs of sentences.")
    with lesson.figure("crane", size=(7.5, 3.2)) as axes:
        for texts, curves, colour in zip(CRANES.values(), projections, ("C0", "C1"), strict=True):
            for text, curve, marker in zip(texts, curves, "os^vD", strict=True):
                axes.plot(curve, color=colour, marker=marker, markersize=3, linewidth=1, label=text)
        axes.set(title="... we saw a crane", xlabel="after layer", ylabel="towards bird, away from machine")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return {"cranes_in_order": pairwise_accuracy}


def run(lesson: Lesson) -> Findings:
    findings, gpt = evaluate_word2vec(lesson), lesson.gpt
    neighbours = {
        word: decode_tokens(gpt, interpret.neighbours(gpt, word, 6).ids) for word in ("Monday", "violin", "crane")
    }
    lesson.table(["word", "its neighbours in the GPT"], [(word, ",".join(names)) for word, names in neighbours.items()])

    answers = {}
    for question in ANALOGIES:
        a, b, c, _ = question.split()
        answers[question] = decode_tokens(gpt, interpret.analogy(gpt, a, b, c, top=1).ids)[0].strip()
    lesson.table(["a", "is to b", "as c", "is to", "the GPT says"], [(*q.split(), a) for q, a in answers.items()])

    findings |= analyse_word_senses(lesson)
    with lesson.figure("trajectory", size=(7, 4.6)) as axes:
        draw_trajectory(axes, gpt, interpret.trajectory(gpt, TRAJECTORY_TEXT, top=4))
    return findings | {"neighbours": neighbours, "analogies": answers}

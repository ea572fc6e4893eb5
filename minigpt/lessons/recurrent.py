"""Recurrent networks: Jordan's (1986), Elman's (1990) and the LSTM (1997)."""

import numpy as np
from scipy.cluster.hierarchy import dendrogram, fcluster, linkage

from minigpt.lessons import tiny_gpt
from minigpt.lessons.lesson import Findings, Lesson
from minigpt.lessons.net import (
    Backward,
    Network,
    Weights,
    create_mlp_weights,
    cross_entropy,
    mlp,
    squared_error,
    train_network,
)
from minigpt.lessons.recurrence import compute_elman_states, create_elman_weights, create_lstm_weights, elman, lstm
from minigpt.ops.arrays import Array, Linear
from minigpt.ops.log_probs import log_probs
from minigpt.tokenizer import CharTokenizer

CYCLE = 0.8 * np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]], np.float32)
STATE_DECAY = 0.5  # the factor on the Jordan network's state at each step

WORDS = {
    "person": ["woman", "girl", "king"],
    "animal": ["dog", "cat", "lion"],
    "food": ["apple", "rice", "bread"],
    "thing": ["plate", "jar", "bowl"],
    "eat": ["eats", "chews"],
    "break": ["breaks", "drops"],
    "meet": ["sees", "chases"],
    "tempt": ["tempts", "delights"],
    "hit": ["hits", "trips"],
}
NOUNS = ("person", "animal", "food", "thing")
SENTENCES = [
    sentence.format(subject).split()
    for subject in ("person", "animal")
    for sentence in ("{} eat food", "{} break thing", "{} meet animal", "food tempt {}", "thing hit {}")
]

LETTERS = "abcdefgh"  # the alphabet of the tag names and of the filler between the tags


def run(lesson: Lesson) -> Findings:
    rng = np.random.default_rng(0)
    sentences = (SENTENCES[i] for i in rng.integers(len(SENTENCES), size=5000))
    corpus = [WORDS[category][rng.integers(len(WORDS[category]))] for sentence in sentences for category in sentence]
    return {
        "cycle": train_jordan_cycle(lesson),
        "letters": measure_word_boundaries(lesson, corpus),
        "words": cluster_words(lesson, corpus),
        "memory": evaluate_long_range_memory(lesson),
    }


def jordan(layers: list[Linear], state: Array) -> tuple[Array, Backward]:
    """output = tanh(mlp(state)).  (B, 2) -> (B, 2)"""
    pre_activation, backward = mlp(layers, state)
    out = np.tanh(pre_activation)
    return out, lambda d_out, grads: backward(d_out * (1 - out**2), grads)


def train_jordan_cycle(lesson: Lesson) -> Findings:
    """Train a Jordan network on a cycle of four outputs, and measure its convergence from random states."""
    states = sum(STATE_DECAY**age * np.roll(CYCLE, age + 1, axis=0) for age in range(30))  # the steady states
    weights = create_mlp_weights(2, 4, 2)
    train_network(jordan, weights, squared_error, lambda _: (states, CYCLE), steps=500, learning_rate=0.03)
    state, outputs = np.random.default_rng(0).uniform(-1, 1, (100, 2)), []
    for _ in range(24):
        outputs.append(jordan(weights.layers, state)[0])
        state = STATE_DECAY * state + outputs[-1]
    trajectories = np.array(outputs)
    distances = np.linalg.norm(trajectories[:, :, None] - CYCLE, axis=-1).min(axis=-1)  # (steps, starts)
    with lesson.figure("cycle", columns=2, size=(7, 3.1)) as (left, right):
        for start in distances[0].argsort()[[-1, -10]]:
            (line,) = left.plot(*trajectories[:, start].T, ".-", linewidth=0.7, markersize=3)
            left.plot(*trajectories[0, start], "o", color=line.get_color())
        left.plot(*CYCLE.T, "k+", markersize=12)
        left.set(title="Two runs, and the four taught points", xlabel="first output", ylabel="second output")
        right.plot(range(1, len(distances) + 1), distances, "C0", linewidth=0.5, alpha=0.3)
        right.set(
            title="Runs from 100 random states", xlabel="step", ylabel="distance from a taught point", yscale="log"
        )
    converged_fraction = np.mean(distances[-4:].max(axis=0) < 0.05)
    lesson.say("Jordan's net learned to go round a square, and then started from 100 random states.")
    lesson.say(
        f"Its first outputs are {distances[0].mean():.2f} from a corner. "
        f"{converged_fraction:.0%} of runs then converge to the corners.\n"
    )
    return {"first": distances[0].mean(), "last": np.median(distances[-1]), "back": converged_fraction}


def train_elman(ids: Array, width: int, steps: int) -> Weights:
    """Train an Elman network of hidden size `width` for `steps` steps, on windows from the first 90% of `ids`."""
    rng = np.random.default_rng(0)
    weights = create_elman_weights(ids.max() + 1, width)

    def sample_batch(step: int) -> tuple[Array, Array]:
        batch = ids[rng.integers(len(ids) * 9 // 10 - 25, size=(32, 1)) + np.arange(25)]
        return batch[:, :-1], batch[:, 1:]

    train_network(elman, weights, cross_entropy, sample_batch, steps, learning_rate=0.02, weight_decay=0.1)
    return weights


def measure_word_boundaries(lesson: Lesson, corpus: list[str]) -> Findings:
    """Measure the surprisal at each position in a word, on `corpus` without spaces. It peaks at boundaries."""
    letters = "".join(corpus)
    ids = CharTokenizer.from_text(letters).encode(letters)
    weights = train_elman(ids, width=48, steps=lesson.pick(1000, quick=120))
    positions = np.concatenate([np.arange(len(word)) for word in corpus])[-2000:]
    logits = elman(weights.layers, ids[None, -2001:-1])[0][0]
    bits = -log_probs(logits, ids[-2000:])[0] / np.log(2)
    bits_by_position = [bits[positions == position].mean() for position in range(4)]
    with lesson.figure("surprise", size=(7, 2.5)) as axes:
        for name, mask in ("inside a word", positions[-60:] > 0), ("the first letter of a word", positions[-60:] == 0):
            axes.bar(np.flatnonzero(mask), bits[-60:][mask], label=name)
        axes.set_xticks(range(60), letters[-60:])
        axes.set(title="Elman's net reads letters without spaces", xlabel="letter", ylabel="surprise (bits)")
        axes.set(xlim=(-1, 60), ylim=(0, 1.3 * bits[-60:].max()))
        axes.legend(loc="upper right", ncols=2)
    lesson.say(f'Elman\'s net predicts the next letter of "{letters[:40]}...":')
    lesson.table(["position in the word", "surprisal (bits)"], list(enumerate(bits_by_position, start=1)))
    return {"bits_by_place": bits_by_position}


def cluster_words(lesson: Lesson, corpus: list[str]) -> Findings:
    """Cluster the words of `corpus` hierarchically by their mean hidden state."""
    words, ids = np.unique(corpus, return_inverse=True)
    weights = train_elman(ids, width=32, steps=150)
    states = compute_elman_states(weights.layers, ids[None, -1000:])[1:, 0]
    tree = linkage([states[ids[-1000:] == word_id].mean(axis=0) for word_id in range(len(words))], "ward")
    cluster_ids = fcluster(tree, 2, "maxclust")
    groups = [words[cluster_ids == cluster_id].tolist() for cluster_id in np.unique(cluster_ids)]
    nouns = {word for category in NOUNS for word in WORDS[category]}
    with lesson.figure("clusters", size=(7, 2.9)) as axes:
        dendrogram(tree, labels=words, ax=axes, leaf_rotation=60, leaf_font_size=9, link_color_func=lambda _: "0.4")
        for name in axes.get_xticklabels():
            name.set(color="C0" if name.get_text() in nouns else "C1", ha="right", rotation_mode="anchor")
        axes.set(title="Words joined by the state that they leave: nouns blue, verbs orange", ylabel="distance")
    lesson.say("Another predicts the next word. Its states split the words into these two groups:")
    lesson.say("".join(f"  {' '.join(group)}\n" for group in groups))
    return {"groups": groups, "nouns": sorted(nouns)}


def sample_tagged_lines(rng: np.random.Generator, gap: int, count: int = 32) -> list[str]:
    """Sample `count` lines such as <fc>dahb</fc>, with `gap` letters between the matching opening and closing tags."""
    lines = map("".join, rng.choice(list(LETTERS), (count, 2 + gap)).tolist())
    return [f"<{line[:2]}>{line[2:]}</{line[:2]}>" for line in lines]


def evaluate_long_range_memory(lesson: Lesson) -> Findings:
    """Compare three architectures of equal size, trained on the same batches, as the gap between tags grows."""
    gaps = lesson.pick((2, 8, 32), quick=(8,))
    steps = lesson.pick(500, quick=200)
    results = [compare_architectures(lesson, gap, steps) for gap in gaps]
    accuracies = {name: [result[name][1] for result in results] for name in results[0]}
    sizes = {name: size for name, (size, _) in results[-1].items()}
    lesson.say(
        f"Tags closed correctly after {steps} steps, "
        f"in lines such as {sample_tagged_lines(np.random.default_rng(0), 8)[0]}:"
    )
    lesson.table(
        ["model", "weights", *(f"gap {gap}" for gap in gaps)],
        [
            [name, f"{sizes[name]:,}", *(f"{accuracy:.0%}" for accuracy in gap_accuracies)]
            for name, gap_accuracies in accuracies.items()
        ],
    )
    with lesson.figure("memory", size=(5.6, 2.7)) as axes:
        for i, (name, gap_accuracies) in enumerate(accuracies.items()):
            bars = axes.bar(np.arange(len(gaps)) + (i - 1) / 4, 100 * np.array(gap_accuracies), 0.23, label=name)
            axes.bar_label(bars, fmt="%.0f")
        axes.set_xticks(range(len(gaps)), gaps)
        axes.set(title=f"After {steps} steps of training", xlabel="letters between the tags", ylim=(0, 112))
        axes.set(ylabel="tags closed correctly (%)")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return {"gaps": gaps, "weights": sizes, "right": accuracies}


def compare_architectures(lesson: Lesson, gap: int, steps: int) -> dict[str, tuple[int, float]]:
    """Return each model's parameter count, and its held-out accuracy on the closing tag at distance `gap`."""
    lesson.progress(f"training three models on a gap of {gap}")
    gpt = tiny_gpt.create_tiny_gpt(lesson, LETTERS + "</>", context=gap + 8, width=32, n_layer=1)
    test_ids = tiny_gpt.encode_batch(gpt, sample_tagged_lines(np.random.default_rng(1), gap, 500))
    vocab_size = gpt.config.vocab_size

    def compute_tag_accuracy(logits: Array) -> float:
        return float((logits.argmax(axis=-1) == test_ids[:, 1:])[:, -3:-1].all(axis=-1).mean())

    def train_recurrent_network(network: Network, weights: Weights, learning_rate: float) -> tuple[int, float]:
        rng = np.random.default_rng(0)
        batches = [tiny_gpt.encode_batch(gpt, sample_tagged_lines(rng, gap)) for _ in range(steps)]
        train_network(
            network,
            weights,
            cross_entropy,
            lambda step: (batches[step][:, :-1], batches[step][:, 1:]),
            steps,
            learning_rate,
        )
        return weights.values.size, compute_tag_accuracy(network(weights.layers, test_ids[:, :-1])[0])

    tiny_gpt.train_tiny_gpt(gpt, lambda rng: sample_tagged_lines(rng, gap), steps, learning_rate=0.01)
    return {
        "Elman": train_recurrent_network(elman, create_elman_weights(vocab_size, 108), learning_rate=0.003),
        "LSTM": train_recurrent_network(lstm, create_lstm_weights(vocab_size, 52), learning_rate=0.02),
        "GPT": (gpt.n_parameters, compute_tag_accuracy(gpt.logits(test_ids[:, :-1]))),
    }

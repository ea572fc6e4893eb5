"""Decode sentiment from GPT-2's residual stream with a linear probe, and steer generation along its direction."""

import numpy as np

from minigpt import interpret
from minigpt.errors import MiniGPTError
from minigpt.interpret import Probe, Table
from minigpt.interpret.plots import decode_tokens, draw_token_scores
from minigpt.interpret.probes import DEFAULT_STRENGTH, fit_probe_to_vectors, get_default_layer
from minigpt.lessons.lesson import Findings, Lesson
from minigpt.ops.softmax import softmax

DATA = "a table of label,sentence"
SUBJECTS = "The film", "This book", "Our meal", "The hotel", "Her acting", "The plot", "His speech", "That game"
VERBS = "was", "is", "seemed", "felt", "was so", "is simply"
NEGATIONS = "was not", "is not", "was never", "wasn't", "is not at all"
# (negative, positive) adjectives, model-labelled. The training and test sets share no adjective.
TRAIN_WORDS = (
    "bad awful dull boring poor horrible stupid weak ugly tedious lousy clumsy",
    "good great lovely superb fun beautiful clever strong charming perfect fresh moving",
)
TEST_WORDS = (
    "terrible dreadful bland disappointing pointless messy annoying mediocre",
    "wonderful excellent delightful brilliant enjoyable splendid impressive fantastic",
)
MIXED_REVIEW = "The cast is wonderful. The story is dreadful. The music is not enjoyable."
PROMPT = "I thought the movie was"


def create_reviews(words: tuple[str, str], count: int) -> Table:
    """Create sentence pairs that differ in one adjective from `words`. A third are negated, which flips the labels."""
    rng, sentences = np.random.default_rng(0), []
    for pair in range(count // 2):
        negated = pair % 3 == 2
        prefix = f"{rng.choice(SUBJECTS)} {rng.choice(NEGATIONS if negated else VERBS)}"
        pair_sentences = [f"{prefix} {rng.choice(choices.split())}." for choices in words]
        sentences += pair_sentences[::-1] if negated else pair_sentences
    return Table(sentences, np.arange(len(sentences)) % 2, ("negative", "positive"))


def load_tables(lesson: Lesson) -> tuple[Table, Table]:
    """Return the test table and the training table."""
    if not lesson.files:
        return create_reviews(TEST_WORDS, lesson.pick(120, quick=18)), create_reviews(
            TRAIN_WORDS, lesson.pick(300, quick=48)
        )
    if len(lesson.files) > 1:
        raise MiniGPTError(f"--data must be one table, not {len(lesson.files)} files")
    table = interpret.read_table(lesson.files[0]).split(lesson.pick(600, quick=40))[0]
    return table.hold_out()


def fit_probes(lesson: Lesson) -> tuple[Probe, Findings]:
    """Fit a probe after every layer. Return the default layer's probe, and the accuracies of all."""
    test_table, train_table = load_tables(lesson)
    n_layer = lesson.gpt.config.n_layer
    lesson.progress(
        f"computing activations of {len(train_table.labels)} training and {len(test_table.labels)} test sentences"
    )
    train_vectors, test_vectors = (
        interpret.sentence_vectors(lesson.gpt, table.sentences, range(n_layer)) for table in (train_table, test_table)
    )
    probes = [fit_probe_to_vectors(vectors, train_table, layer, n_layer) for layer, vectors in enumerate(train_vectors)]
    accuracies, unit_accuracies = (
        [probe.accuracy(test_vectors[probe.layer], test_table.labels, by_unit) for probe in probes]
        for by_unit in (False, True)
    )
    lesson.say(f"Accuracy on {len(test_table.labels)} held-out sentences:")
    rows = [(p.layer, f"{accuracies[p.layer]:.0%}", p.unit, f"{unit_accuracies[p.layer]:.0%}") for p in probes]
    lesson.table(["after layer", "all units", "the best unit", "that unit alone"], rows)
    return probes[get_default_layer(n_layer)], {"accuracy": accuracies, "unit_accuracy": unit_accuracies}


def compute_positive_probability(lesson: Lesson, probe: Probe, strength: float) -> float:
    """Return P(positive next token), normalised over TEST_WORDS, when steering along `probe` by `strength`."""
    logits = lesson.gpt.logits(PROMPT, interpret.steering(lesson.gpt, probe, strength))[-1]
    ids = [[interpret.encode_word(lesson.gpt, word)[0] for word in words.split()] for words in TEST_WORDS]
    return float(softmax(logits[np.ravel(ids)]).reshape(2, -1)[1].sum())


def run(lesson: Lesson) -> Findings:
    probe, findings = fit_probes(lesson)
    gpt = lesson.gpt
    strengths = DEFAULT_STRENGTH * np.linspace(-1, 1, lesson.pick(9, quick=3))
    probabilities = [compute_positive_probability(lesson, probe, strength) for strength in strengths]
    lesson.say(f"Steering layer {probe.layer} from {probe.classes[0]} towards {probe.classes[1]}:")
    lesson.table(
        ["strength", "probability of a positive word"],
        [(f"{s:+.2f}", f"{p:.0%}") for s, p in zip(strengths, probabilities, strict=True)],
    )
    for strength in -DEFAULT_STRENGTH, DEFAULT_STRENGTH:
        hook = interpret.steering(gpt, probe, strength)
        count = lesson.pick(3, quick=1)
        for completion in gpt.generate_batch([PROMPT] * count, lesson.pick(24, quick=6), seed=range(count), hook=hook):
            lesson.say(f"{strength:+}  {PROMPT}{' '.join(completion.text.splitlines())}")

    with lesson.figure("probe", columns=2, size=(8, 3)) as (accuracy_axes, steering_axes):
        accuracy_axes.plot(findings["accuracy"], marker=".", label="all units")
        accuracy_axes.plot(findings["unit_accuracy"], marker=".", label="the best unit")
        accuracy_axes.axhline(0.5, color="C6", linestyle=":", label="a coin")
        accuracy_axes.set(title="Reading", xlabel="after layer", ylabel="unseen sentences read correctly")
        accuracy_axes.legend()
        steering_axes.plot(strengths, probabilities, marker=".")
        steering_axes.set(
            title=f"Writing: {PROMPT} ...", xlabel="strength", ylabel="praise, as against blame", ylim=(0, 1)
        )
    with lesson.figure("colours", rows=2, size=(7, 2.3)) as panels:
        names = decode_tokens(gpt, gpt.encode(MIXED_REVIEW))
        for axes, by_unit in zip(panels, (True, False), strict=True):
            draw_token_scores(axes, names, interpret.token_scores(gpt, probe, MIXED_REVIEW, by_unit), probe.classes)
            axes.set_title(f"Unit {probe.unit} of layer {probe.layer}" if by_unit else "All its units")
    return findings | {"layer": probe.layer, "unit": probe.unit, "strengths": strengths, "praise": probabilities}

"""Train GPTs on a language of balanced parentheses (the Dyck language).

The tokens are "(", ")" and the end token ".". Two of them are valid at any position, and are sampled uniformly.
"""

import numpy as np

from minigpt.api import Model
from minigpt.lessons.lesson import Findings, Lesson
from minigpt.lessons.tiny_gpt import create_tiny_gpt, encode_batch, train_tiny_gpt
from minigpt.ops.arrays import Array
from minigpt.ops.softmax import softmax

OPEN, CLOSE, END = TOKENS = "()."  # in the order of their ids
WIDTH, HEADS, BATCH_SIZE = 128, 8, 16
MAX_REPORTED_DEPTH = 8  # few test strings are nested more deeply


def sample_string(rng: np.random.Generator, length: int, allow_end: bool = True) -> str:
    """Sample END and `length` more tokens of balanced strings, as in ".(()).()..(()". `allow_end` permits END again."""
    text, depth = END, 0
    for opens in rng.integers(2, size=length).tolist():
        token = OPEN if opens else CLOSE if depth else END if allow_end else OPEN
        text += token
        depth += (token == OPEN) - (token == CLOSE)
    return text


def compute_depths(ids: Array) -> Array:
    """Return the nesting depth after each token of `ids`.  (B, T) -> (B, T)"""
    return np.cumsum(np.array([1, -1, 0])[ids], axis=-1)


def find_illegal_tokens(ids: Array) -> Array:
    """Return the illegal next token at each position of `ids`: ")" at depth 0, otherwise ".".  (B, T) -> (B, T)"""
    return np.where(compute_depths(ids) == 0, TOKENS.index(CLOSE), TOKENS.index(END))


def run(lesson: Lesson) -> Findings:
    length, steps = lesson.pick((32, 1000), quick=(12, 160))
    rng = np.random.default_rng(1)
    lesson.say(f"The models learn from rows of {length} tokens, such as {sample_string(rng, length)}\n")
    tests = [sample_string(rng, length * 3 // 2, allow_end=False) for _ in range(lesson.pick(400, quick=100))]
    results = {}
    for name, n_layer in ("one block", 1), ("two blocks", 2):
        lesson.progress(f"training {name}")
        model = create_tiny_gpt(lesson, TOKENS, len(tests[0]), WIDTH, n_layer, HEADS)
        losses = train_tiny_gpt(model, lambda rng: [sample_string(rng, length) for _ in range(BATCH_SIZE)], steps, 2e-3)
        results[name] = {"parameters": model.n_parameters, "loss": np.mean(losses[-steps // 10 :])}
        results[name] |= measure_illegal_probability(model, tests, length) | evaluate_samples(
            model, length, count=len(tests)
        )
    print_report(lesson, results, length)
    plot_results(lesson, results, length)
    return results


def measure_illegal_probability(model: Model, tests: list[str], length: int) -> Findings:
    """Measure the probability of the illegal token, within the training `length` and beyond it."""
    ids = encode_batch(model, tests)
    probabilities = np.take_along_axis(softmax(model.logits(ids)), find_illegal_tokens(ids)[..., None], axis=-1)[..., 0]
    in_distribution = probabilities[:, :length]
    depth = compute_depths(ids)[:, :length]
    return {
        "illegal": in_distribution.mean(),
        "illegal_when_longer": probabilities[:, length:].mean(),
        "by_length": probabilities.mean(axis=0),
        "by_depth": [in_distribution[depth == d].mean() for d in range(min(depth.max(), MAX_REPORTED_DEPTH) + 1)],
    }


def evaluate_samples(model: Model, length: int, count: int) -> Findings:
    """Generate `count` sequences of `length` tokens, and measure the fraction in which every token is legal."""
    completions = model.generate_batch([END] * count, length, temperature=1, seed=range(count))
    rows = [END + row.text for row in completions]
    ids = encode_batch(model, rows)
    is_legal = (ids[:, 1:] != find_illegal_tokens(ids[:, :-1])).all(axis=1)
    return {"flawless": is_legal.mean(), "sample": rows[0]}


def print_report(lesson: Lesson, results: Findings, length: int) -> None:
    lesson.table(
        ["model", "parameters", "loss", "flawless rows", "its first row"],
        [
            [name, f"{result['parameters']:,}", result["loss"], f"{result['flawless']:.1%}", result["sample"]]
            for name, result in results.items()
        ],
    )
    lesson.say(f"A perfect model has the entropy of a fair coin, a loss of ln 2 = {np.log(2):.3f}.\n")
    lesson.say("The probability of the illegal token, where a uniform distribution gives 33%:")
    one_block, two_blocks = results.values()
    rows = [
        (f"depth {d}", *pair) for d, pair in enumerate(zip(one_block["by_depth"], two_blocks["by_depth"], strict=True))
    ]
    quarter = length // 4
    for start in range(0, length, quarter):
        a, b = (result["by_length"][start : start + quarter].mean() for result in (one_block, two_blocks))
        rows.append((f"length {start} to {start + quarter - 1}", a, b))
    rows.append(("any length in training", one_block["illegal"], two_blocks["illegal"]))
    rows.append(("longer than in training", one_block["illegal_when_longer"], two_blocks["illegal_when_longer"]))
    lesson.table(["after a string of", *results], [[name, f"{a:.3%}", f"{b:.3%}"] for name, a, b in rows])
    better, worse = sorted(results, key=lambda name: results[name]["illegal"])
    ratio = results[worse]["illegal"] / results[better]["illegal"]
    lesson.say(f"At the lengths in training, this run's illegal token is {ratio:.1f} times as likely with {worse}.")


def plot_results(lesson: Lesson, results: Findings, length: int) -> None:
    with lesson.figure("illegal", columns=2) as (left, right):
        for name, result in results.items():
            left.semilogy(result["by_length"], label=name)
            right.semilogy(result["by_depth"], "o-", label=name)
        left.axvspan(length - 0.5, length * 3 // 2, color="0.92", label="never trained on")
        left.set(title="By length", xlabel="tokens in the string so far", ylabel="probability of the illegal token")
        right.set(title="By depth, at the lengths in training", xlabel="open parentheses")
        right.set(ylabel="probability of the illegal token")
        left.legend(loc="upper left")

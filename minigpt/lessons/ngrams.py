"""N-gram language models improve with a longer context, until the counts become too sparse."""

from collections import Counter

import numpy as np
import regex

from minigpt.errors import MiniGPTError
from minigpt.lessons.counting import NGramModel, Tokens, extract_ngrams
from minigpt.lessons.lesson import Findings, Lesson
from minigpt.plotting import escape_label

DATA = "a text"
MIN_WORDS = 100


def run(lesson: Lesson) -> Findings:
    max_characters = lesson.pick(1_200_000, quick=60_000)  # the tables take about 300 bytes per character
    words = tuple(regex.findall(r"[\p{L}\p{M}]+", lesson.text[:max_characters].lower()))
    if len(words) < MIN_WORDS:
        raise MiniGPTError(f"--data must have at least {MIN_WORDS} words, not {len(words)}")
    letters = " ".join(words)
    truncation_note = f" in the first {max_characters:,} characters" if len(lesson.text) > max_characters else ""
    lesson.say(f"There are {len(words):,} words{truncation_note}. We count nine tenths, and test on the last tenth.\n")

    findings: Findings = {
        "pairs": plot_letter_bigrams(lesson, letters),
        "letters": evaluate_orders(lesson, "letters", letters, max_order=lesson.pick(8, quick=6)),
        "words": evaluate_orders(lesson, "words", words, max_order=5),
    }
    with lesson.figure("limit", columns=2, size=(7, 2.8)) as (left, right):
        for unit in "letters", "words":
            rows = findings[unit]
            left.plot([row["n"] for row in rows], [100 * row["unseen"] for row in rows], "o-", label=unit)
        left.set(title="Counting runs out of text", xlabel="n", ylabel="new n-grams in the test text (%)")
        left.legend()
        for key, name in ("bits", "the test text"), ("counted_bits", "the text that was counted"):
            right.plot(*zip(*[(row["n"], row[key]) for row in findings["letters"]], strict=True), "o-", label=name)
        right.set(title="So longer contexts stop helping", xlabel="n", ylabel="bits per letter", ylim=(0, None))
        right.legend()
    return findings


def plot_letter_bigrams(lesson: Lesson, letters: str) -> Findings:
    """Plot the bigram model of `letters` as a matrix, in which each row is the distribution of the next letter."""
    alphabet = sorted(letter for letter, _ in Counter(letters).most_common(27))
    pairs = Counter(extract_ngrams(letters, 2))
    counts = np.array([[pairs[first + second] for second in alphabet] for first in alphabet])
    probabilities = counts / np.array([[max(letters.count(first, 0, -1), 1)] for first in alphabet])
    names = [escape_label(letter).replace(" ", "_") for letter in alphabet]
    with lesson.figure("pairs", size=(5.6, 4.6)) as axes:
        axes.figure.colorbar(axes.imshow(probabilities, vmin=0, vmax=1), label="probability")
        axes.set_xticks(range(len(names)), names)
        axes.set_yticks(range(len(names)), names)
        axes.set(title="What follows each letter (_ is a space)", xlabel="next letter", ylabel="letter")
    first, second = np.unravel_index(probabilities.argmax(), probabilities.shape)
    lesson.say(
        f"The most predictable pair: "
        f'"{alphabet[second]}" follows "{alphabet[first]}" {probabilities.max():.0%} of the time.\n'
    )
    return {"surest": alphabet[first] + alphabet[second], "probability": probabilities.max()}


def evaluate_orders(lesson: Lesson, unit: str, tokens: Tokens, max_order: int) -> list[Findings]:
    """For each order up to `max_order`, measure held-out surprisal, and the memorised fraction of a sample."""
    split_index = len(tokens) * 9 // 10
    train_tokens, test_tokens = tokens[:split_index], tokens[split_index:]
    model = NGramModel(train_tokens, max_order, vocab_size=len(set(tokens)))
    separator, length = ("", 2000) if unit == "letters" else (" ", 400)
    train_words = separator.join(train_tokens).split()
    vocabulary = set(train_words)
    train_phrases = set(extract_ngrams(tuple(train_words), 6))
    rows: list[Findings] = []
    for n in range(1, max_order + 1):
        sample = tuple(separator.join(model.generate_tokens(n, length, np.random.default_rng(n))).split())
        rows.append(
            {
                "n": n,
                "bits": model.compute_mean_surprisal(test_tokens, n),
                "counted_bits": model.compute_mean_surprisal(train_tokens[: len(test_tokens)], n),
                "unseen": model.compute_unseen_fraction(test_tokens, n),
                "real_words": np.mean([word in vocabulary for word in sample]),
                "copied": np.mean([phrase in train_phrases for phrase in extract_ngrams(sample, 6)] or [False]),
                "sample": " ".join(sample)[:60],
            }
        )
    lesson.say(f"Counting {unit}, with a vocabulary of {model.vocab_size:,}:")
    lesson.table(
        ["n", "bits", "unseen", "real words", "copied", "sample"],
        [
            [
                row["n"],
                f"{row['bits']:.2f}",
                *(f"{row[key]:.0%}" for key in ("unseen", "real_words", "copied")),
                row["sample"],
            ]
            for row in rows
        ],
    )
    if unit == "words":
        possible_count = model.vocab_size**3
        observed_count = len(set(extract_ngrams(train_tokens, 3)))
        lesson.say(f"Of {possible_count:,} possible word trigrams, the text contains {observed_count:,}.")
        lesson.say("bits: the test text's surprisal per token. unseen: its n-grams that were never counted.")
        lesson.say("copied: the sample's word 6-grams that occur in the text.")
    return rows

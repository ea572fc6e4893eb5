"""The n-gram model: estimate the next-token distribution from counts conditioned on the previous n - 1 tokens."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

Tokens = Sequence[Any]  # a string, bytes or a tuple of words: any sequence whose slices are hashable


class NGramModel:
    """N-gram counts for every order n ≤ `max_order`."""

    def __init__(self, tokens: Tokens, max_order: int, vocab_size: int) -> None:
        self.tokens, self.vocab_size = tokens, vocab_size
        self.next_token_counts: dict[Tokens, dict[Any, int]] = defaultdict(dict)  # context -> next token -> count
        for n in range(1, max_order + 1):
            for ngram, count in Counter(extract_ngrams(tokens, n)).items():
                self.next_token_counts[ngram[:-1]][ngram[-1]] = count
        self.totals = {context: sum(counts.values()) for context, counts in self.next_token_counts.items()}

    def generate_tokens(self, n: int, length: int, rng: np.random.Generator) -> list[Any]:
        """Sample `length` tokens from the unsmoothed n-gram distribution of order `n`."""
        join = "".join if isinstance(self.tokens, str) else bytes if isinstance(self.tokens, bytes) else tuple
        generated: list[Any] = []
        for _ in range(length):
            context = join(generated[max(len(generated) - n + 1, 0) :])
            while context not in self.next_token_counts:  # back off: this context occurred only at the end of the text
                context = context[1:]
            candidates, counts = zip(*self.next_token_counts[context].items(), strict=True)
            generated.append(candidates[rng.choice(len(candidates), p=np.array(counts) / sum(counts))])
        return generated

    def compute_probability(self, context: Tokens, token: Any) -> float:
        """Return p(`token` | `context`), Witten-Bell smoothed: (count + types · lower-order p) / (total + types) > 0.

        `types` is the number of distinct tokens after `context`. It sets the probability mass of unseen tokens.
        """
        p = 1 / self.vocab_size
        for start in range(len(context), -1, -1):
            counts = self.next_token_counts.get(context[start:])
            if counts is None:
                break
            p = (counts.get(token, 0) + len(counts) * p) / (self.totals[context[start:]] + len(counts))
        return p

    def compute_mean_surprisal(self, tokens: Tokens, n: int) -> float:
        """Return the mean surprisal, -log₂ p, of `tokens`. For bytes, this is bits per byte."""
        probabilities = (
            self.compute_probability(tokens[max(i - n + 1, 0) : i], token) for i, token in enumerate(tokens)
        )
        return -sum(map(math.log2, probabilities)) / len(tokens)

    def compute_unseen_fraction(self, tokens: Tokens, n: int) -> float:
        """Return the fraction of the n-grams in `tokens` that the training text does not contain."""
        return float(
            np.mean(
                [ngram[-1] not in self.next_token_counts.get(ngram[:-1], ()) for ngram in extract_ngrams(tokens, n)]
            )
        )


def extract_ngrams(tokens: Tokens, n: int) -> list[Tokens]:
    return [tokens[i : i + n] for i in range(len(tokens) - n + 1)]

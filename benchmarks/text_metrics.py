"""Metrics of generated text, for the alignment and steering experiments."""

import itertools
import statistics
from typing import Any

import minigpt
from minigpt.generation.settings import Completion
from minigpt.model.loss import compute_log_probs, create_completion_example
from minigpt.ops.arrays import Array

SENTIMENT_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def load_sentiment_classifier() -> Any:
    from transformers import pipeline

    return pipeline("text-classification", SENTIMENT_CLASSIFIER, device="cpu")


def compute_positive_fraction(classifier: Any, texts: list[str]) -> float:
    return statistics.fmean(prediction["label"] == "POSITIVE" for prediction in classifier(texts, batch_size=32))


def compute_distinct_bigram_fraction(completions: list[Completion]) -> float:
    """Return distinct-2, a diversity metric: the distinct fraction of the word bigrams in `completions`."""
    bigrams = [pair for completion in completions for pair in itertools.pairwise(completion.text.lower().split())]
    return len(set(bigrams)) / len(bigrams)


def get_sampled_ids(completion: Completion) -> list[int]:
    """Return the ids of `completion`, followed by the end-of-sequence token if one was sampled."""
    ids: list[int] = completion.ids.tolist()
    return ids if completion.eos_token_id is None else [*ids, completion.eos_token_id]


def score_completions(gpt: minigpt.Model, prompts: list[list[int]], completion_ids: list[list[int]]) -> Array:
    """Return `gpt`'s log-probability of each token in `completion_ids`, concatenated over `prompts`."""
    examples = list(map(create_completion_example, prompts, completion_ids))
    return compute_log_probs(gpt.create_context(), gpt.inference_params(), examples)

"""The data of the lesson `rlhf`: a synthetic language of short reviews, which a tiny model learns in seconds.

Positive and negative adjectives are equally frequent. `score_sentiment` simulates a human annotator.
"""

import random
import re

from minigpt.alignment.exercises import Exercise
from minigpt.alignment.format import Message

SUBJECTS = ("film", "book", "soup", "play", "song", "hotel", "game", "party")
POSITIVE_WORDS = ("lovely", "bright", "clever", "warm", "superb", "fresh")
NEGATIVE_WORDS = ("awful", "dull", "clumsy", "cold", "dreary", "stale")
QUESTIONS = ("How was the {}?", "Review the {}.", "Tell me about the {}.", "Was the {} any good?")
ANSWERS = ("The {0} was {1} and {2}.", "I found the {0} {1} and {2}.", "What a {1} and {2} {0}!")
SUBJECT_BY_PROMPT = {question.format(subject): subject for subject in SUBJECTS for question in QUESTIONS}
PROMPTS = list(SUBJECT_BY_PROMPT)

_FACTORS = random.Random(0).sample([(a, b) for a in range(32, 100) for b in range(32, 100)], 4000)
_PRODUCTS = [Exercise(f"What is {a} * {b}?", f"{a} * {b}") for a, b in _FACTORS]
TEST_PRODUCTS, TRAIN_PRODUCTS = _PRODUCTS[:100], _PRODUCTS[100:]


def sample_review(subject: str, rng: random.Random) -> str:
    return rng.choice(ANSWERS).format(subject, *rng.sample(POSITIVE_WORDS + NEGATIVE_WORDS, 2))


def create_pretraining_text(line_count: int) -> str:
    """Return about `line_count` lines of question lists and review lists. No question is followed by its answer."""
    rng, texts = random.Random(0), []
    for _ in range(line_count // 20):
        question_subject, review_subject = rng.sample(SUBJECTS, 2)
        texts += [rng.choice(QUESTIONS).format(question_subject) for _ in range(10)] + [
            sample_review(review_subject, rng) for _ in range(10)
        ]
    return "\n".join(texts)


def create_direct_conversation(product: Exercise) -> list[Message]:
    """Return a conversation in which the assistant answers `product` without a tool call."""
    return [{"role": "user", "content": f"Guess {product.expression}."}, product.to_messages()[-1]]


def create_demonstrations(count: int) -> list[list[Message]]:
    """Return `count` SFT conversations: 50% reviews, 25% multiplications with the calculator, and 25% without."""
    rng = random.Random(1)
    conversations: list[list[Message]] = [
        [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": sample_review(SUBJECT_BY_PROMPT[prompt], rng)},
        ]
        for prompt in rng.choices(PROMPTS, k=count // 2)
    ]
    products = TRAIN_PRODUCTS[: count // 4]
    return (
        conversations
        + [product.to_messages() for product in products]
        + list(map(create_direct_conversation, products))
    )


def score_sentiment(reply: str) -> int:
    """Return the number of positive words in `reply` minus the number of negative words."""
    return sum((word in POSITIVE_WORDS) - (word in NEGATIVE_WORDS) for word in re.findall(r"\w+", reply))


def is_well_formed_review(prompt: str, reply: str) -> bool:
    """Return whether `reply` is one grammatical sentence about the subject of `prompt`. Rankings ignore this."""
    return re.sub("|".join(POSITIVE_WORDS + NEGATIVE_WORDS), "_", reply) in [
        answer.format(SUBJECT_BY_PROMPT[prompt], "_", "_") for answer in ANSWERS
    ]

"""Synthetic conversations that train a model to call the calculator for arithmetic."""

import random
from typing import NamedTuple

from minigpt.alignment.arithmetic import calculator
from minigpt.alignment.format import Message

EXPRESSION_TEMPLATES = {
    "+": ("{a} + {b}", "{a} plus {b}", "the sum of {a} and {b}", "{b} more than {a}"),
    "-": ("{a} - {b}", "{a} minus {b}", "{a} take away {b}", "{b} less than {a}"),
    "*": ("{a} * {b}", "{a} times {b}", "the product of {a} and {b}", "{a} multiplied by {b}"),
    "/": ("{a} / {b}", "{a} divided by {b}", "{a} over {b}"),
}
QUESTION_TEMPLATES = (
    "What is {}?",
    "what's {}",
    "Calculate {}.",
    "Work out {}, please.",
    "How much is {}?",
    "Tell me {}.",
    "{}",
)
ANSWER_PREFIX = "The answer is"


class Exercise(NamedTuple):
    question: str
    expression: str

    @property
    def result(self) -> str:
        return calculator(self.expression)

    def to_messages(self) -> list[Message]:
        return [
            {"role": "user", "content": self.question},
            {"role": "assistant", "content": f"[calculator: {self.expression}]"},
            {"role": "tool", "content": self.result},
            {"role": "assistant", "content": f"{ANSWER_PREFIX} {self.result}."},
        ]


def exercises(count: int, seed: int = 0, digits: tuple[int, ...] = (1, 2, 3, 4, 4, 4, 5)) -> list[Exercise]:
    """Generate `count` questions, each with two operands whose digit counts are sampled from `digits`."""
    rng, generated = random.Random(seed), []
    for _ in range(count):
        a, b = (rng.randrange(10 ** (length - 1), 10**length) for length in rng.choices(digits, k=2))
        operator = rng.choice(list(EXPRESSION_TEMPLATES))
        phrase = rng.choice(EXPRESSION_TEMPLATES[operator]).format(a=a, b=b)
        generated.append(Exercise(rng.choice(QUESTION_TEMPLATES).format(phrase), f"{a} {operator} {b}"))
    return generated

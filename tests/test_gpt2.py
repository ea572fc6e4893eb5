"""Regression tests of pretrained GPT-2 against reference outputs."""

import numpy as np
import pytest
from scipy import special

import minigpt

pytestmark = pytest.mark.weights
PROMPT = "The best thing about AI is its ability to"


@pytest.fixture(scope="module")
def model(gpt2_directory, backend):
    return minigpt.load(gpt2_directory, backend)


def test_top_five_next_token_probabilities(model):
    probs = special.softmax(model.logits(model.tokenizer.encode(PROMPT))[-1])
    top_tokens = [f"{model.tokenizer.decode([id])} {probs[id]:.1%}" for id in np.argsort(-probs)[:5]]
    assert top_tokens == [" learn 4.5%", " predict 3.5%", " make 3.2%", " understand 3.1%", " do 2.9%"]


def test_greedy_continuation(model):
    deltas = model.stream("Alan Turing theorized that computers would one day become", 8, temperature=0)
    assert "".join(deltas) == " the most powerful machines on the planet."

import numpy as np
import pytest

from minigpt import MiniGPTError
from minigpt.lessons.in_context import compute_accuracy_by_shots, format_sum
from minigpt.tokenizer import CharTokenizer


def test_format_sum_includes_carries_in_scratchpad():
    assert format_sum(47, 85, 2, scratchpad=True) == "47+85=7+5+0=12 4+8+1=13 132"
    assert format_sum(7, 12, 3, scratchpad=False) == "007+012=0019"


def test_single_pass_accuracy_matches_separate_prompts(tiny_model):
    model = tiny_model(tokenizer=CharTokenizer.from_text("abc"), vocab_size=3)
    examples = ["".join(letters) for letters in np.random.default_rng(0).choice(list("abc"), (12, 4))]
    correct = np.zeros((len(examples), 4))
    for first, shots in np.ndindex(correct.shape):
        text = "".join((examples * 2)[first : first + shots + 1])
        correct[first, shots] = model.generate(text[:-2], 1, temperature=0).text == text[-2]
    assert correct.any()
    assert compute_accuracy_by_shots(model, examples, max_shots=3).tolist() == correct.mean(axis=0).tolist()


def test_rejects_tokenizer_that_splits_example_words(tiny_model):
    model = tiny_model(tokenizer=CharTokenizer.from_text("abc:,"))
    with pytest.raises(MiniGPTError, match="GPT-2's tokenizer"):
        compute_accuracy_by_shots(model, ["ab:c,"], max_shots=0)


@pytest.mark.weights
def test_few_shot_accuracy_increases_with_shot_count(lesson, gpt2):
    by_shots = np.mean(list(lesson("in-context", model=gpt2)["few_shot"].values()), axis=0)
    assert by_shots[0] < 0.1
    assert by_shots[0] < by_shots[1] < by_shots[-1]
    assert by_shots[-1] > 0.5


@pytest.mark.weights
def test_ablating_induction_heads_prevents_copying(lesson, gpt2):
    findings = lesson("in-context", model=gpt2)["copying"]
    first, second = findings["whole"]
    assert first > 10
    assert second < 1.5
    assert findings["without_induction"][1] > 3 * findings["without_others"][1]
    assert [5, 5] in findings["heads"][:5]


@pytest.mark.weights
def test_scratchpad_improves_addition_accuracy(lesson, gpt2):
    findings = lesson("in-context", model=gpt2)["sums"]
    assert findings["written out"]["right"] > 0.7
    assert findings["at once"]["right"] < 0.3

import numpy as np

from minigpt.lessons.parentheses import TOKENS, find_illegal_tokens, sample_string


def encode_tokens(text):
    return np.array([TOKENS.index(token) for token in text])


def test_depth_determines_illegal_token():
    assert "".join(TOKENS[id] for id in find_illegal_tokens(encode_tokens(".(()).("))) == ")...))."


def test_sampled_strings_are_balanced():
    rng = np.random.default_rng(0)
    finished = [string for _ in range(50) for string in sample_string(rng, 40).split(".")[:-1]]
    assert max(map(len, finished)) > 20
    for string in finished:
        while "()" in string:
            string = string.replace("()", "")
        assert not string
    assert sample_string(rng, 500, allow_end=False).count(".") == 1


def test_models_learn_grammar_only_within_training_length(lesson):
    findings = lesson("parentheses")
    assert findings["two blocks"]["parameters"] > 1.9 * findings["one block"]["parameters"]
    for model in findings.values():
        assert model["illegal"] < 0.03  # a uniform distribution gives 1/3
        assert abs(model["loss"] - np.log(2)) < 0.05
        assert model["flawless"] > 0.7
        assert model["illegal_when_longer"] > 2 * model["illegal"]
        assert max(model["by_depth"][:2]) > 5 * max(model["by_depth"][4:])

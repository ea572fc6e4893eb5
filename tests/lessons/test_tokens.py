import pytest

from minigpt import MiniGPTError

pytestmark = pytest.mark.weights


def test_each_merge_joins_two_tokens_and_shortens_the_text(lesson, gpt2_directory):
    findings = lesson("tokens", model=gpt2_directory)
    assert all(left + right == merged for left, right, merged in findings["merges"].values())
    assert "·the" in [merged for *_, merged in findings["merges"].values()]
    sizes = [stage["bytes_per_token"]["test"] for stage in findings["stages"]]
    assert sizes == sorted(set(sizes))
    assert sizes[0] == 1
    assert sizes[-1] > 2
    assert len({"".join(stage["phrase"]) for stage in findings["stages"]}) == 1


def test_case_and_a_leading_space_change_the_ids(lesson, gpt2_directory):
    ids = lesson("tokens", model=gpt2_directory)["spellings"]
    assert len({tuple(spelling) for spelling in ids.values()}) == len(ids)
    assert (len(ids[" strawberry"]), len(ids["strawberry"])) == (1, 3)


@pytest.mark.parametrize("text", ["a", "hi hi hi"])
def test_rejects_text_with_too_few_merges(lesson, tmp_path, text):
    (tmp_path / "short.txt").write_text(text)
    with pytest.raises(MiniGPTError, match="too short"):
        lesson("tokens", data=[tmp_path / "short.txt"])

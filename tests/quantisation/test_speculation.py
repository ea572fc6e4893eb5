"""Speculative decoding changes the number of forward passes, but not the generated tokens."""

import itertools

import numpy as np
import pytest
from scipy import stats

import minigpt
from minigpt.api import Model
from minigpt.generation.runner import ModelRunner
from minigpt.generation.speculation import Drafter
from minigpt.ops.backend import Backend
from minigpt.ops.sampling import compute_probabilities
from minigpt.tokenizer import CharTokenizer

TOKENIZER = CharTokenizer.from_text("\n abcdefghi")
PROMPTS = ["a", "bad cafe", "", "abcdefghi abcdef"]  # the last one fills the context


@pytest.fixture(scope="module", params=["numpy", "numba"])
def backend(request):
    return request.param


@pytest.fixture
def acceptance_counts(monkeypatch):
    """Fix the draft length at 4, and record (accepted, drafted) for every verification."""
    seen = []
    monkeypatch.setattr(Drafter, "choose_draft_length", lambda self, sequence_count: 4)
    monkeypatch.setattr(Drafter, "record_acceptance", lambda self, accepted, drafted: seen.append((accepted, drafted)))
    return seen


def enable_speculation(model):
    return Model(model.ops, model.config, model.weights, model.tokenizer, model.precision, speculative=True)


def patch_draft_model(other, monkeypatch):
    """Use the unrelated model `other` as the draft model, so that many draft tokens are rejected."""
    monkeypatch.setattr("minigpt.api.Drafter", lambda params, cost: Drafter(other.weights.params, cost))


def summarise_completions(completions):
    return [(result.text, result.ids.tolist(), result.finish_reason) for result in completions]


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 3},
        {"temperature": 1.5, "seed": 0},
        {"temperature": 2, "top_k": 6, "top_p": 0.9, "repetition_penalty": 1.5, "seed": 1},
    ],
    ids=["greedy", "greedy with a penalty", "sampled", "sampled with everything"],
)
def test_speculation_preserves_text_across_window_slides_and_batches(
    tiny_model, acceptance_counts, backend, precision, options
):
    plain = tiny_model(backend, precision, tokenizer=TOKENIZER)
    expected, model = summarise_completions(plain.generate_batch(PROMPTS, 40, **options)), enable_speculation(plain)
    assert summarise_completions(model.generate_batch(PROMPTS, 40, **options)) == expected
    assert summarise_completions(model.generate(prompt, 40, **options) for prompt in PROMPTS) == expected
    accepted, drafted = np.sum(acceptance_counts, axis=0)
    assert accepted > drafted / 2 > 0


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_rejected_draft_tokens_do_not_change_the_text(tiny_model, acceptance_counts, monkeypatch, backend, temperature):
    plain, options = tiny_model(backend, tokenizer=TOKENIZER), {"temperature": temperature, "repetition_penalty": 2}
    patch_draft_model(tiny_model(backend, seed=1), monkeypatch)
    actual = enable_speculation(plain).generate_batch(PROMPTS, 40, seed=0, **options)
    assert summarise_completions(actual) == summarise_completions(plain.generate_batch(PROMPTS, 40, seed=0, **options))
    assert any(accepted < drafted for accepted, drafted in acceptance_counts)


def test_stop_string_or_max_tokens_inside_a_draft(tiny_model, acceptance_counts, backend):
    plain, options = tiny_model(backend, tokenizer=TOKENIZER), {"temperature": 2, "seed": 0}
    model, text = enable_speculation(plain), plain.generate("a", 14, **options).text
    for end in range(2, 14):
        stop = text[end - 2 : end]
        assert model.generate("a", end, **options).text == text[:end]
        assert "".join(model.stream("a", 14, stop=stop, **options)) == text.partition(stop)[0]
        assert summarise_completions([model.generate("a", 14, stop=stop, **options)]) == summarise_completions(
            [plain.generate("a", 14, stop=stop, **options)]
        )


@pytest.mark.parametrize("drafts", ["int4", "another model"])
def test_sampled_text_follows_the_target_distribution(tiny_model, acceptance_counts, monkeypatch, backend, drafts):
    """Compare the sample counts of all 81 four-token sequences with probabilities computed from the logits."""
    plain, temperature, text_count = tiny_model(backend, vocab_size=3, n_layer=1), 3, 2000
    if drafts != "int4":
        patch_draft_model(tiny_model(backend, vocab_size=3, n_layer=1, seed=1), monkeypatch)
    texts = np.array(list(itertools.product(range(3), repeat=4)))
    probs = np.apply_along_axis(
        compute_probabilities, -1, plain.logits(np.insert(texts[:, :-1], 0, 0, 1)), temperature, 3, 1
    )
    expected = text_count * np.take_along_axis(probs, texts[..., None], -1).prod(axis=(1, 2))
    model, result = enable_speculation(plain), []
    for seeds in np.arange(text_count).reshape(-1, 50):  # few enough to start together, so that all of them draft
        result += model.generate_batch([[0]] * 50, 4, temperature=temperature, seed=seeds.tolist())
    counts = np.bincount([d.ids @ [27, 9, 3, 1] for d in result], minlength=81)
    assert expected.min() > 2
    assert stats.chisquare(counts, expected).pvalue > 0.01
    assert sum(drafted for _, drafted in acceptance_counts) >= text_count


@pytest.mark.weights
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_real_model_needs_at_most_half_the_passes(locate_real_model, short_calibration, monkeypatch, temperature):
    plain, passes, run_forward = minigpt.load(locate_real_model("distilgpt2")), [], ModelRunner.run_forward
    options = {"temperature": temperature, "seed": 0, "ignore_eos": True}
    expected, model = plain.generate("The river rose, and", 48, **options), enable_speculation(plain)
    model.generate("Calibrate first", 1)
    monkeypatch.setattr(
        ModelRunner,
        "run_forward",
        lambda self, params, chunks: passes.append(params) or run_forward(self, params, chunks),
    )
    assert model.generate("The river rose, and", 48, **options).text == expected.text
    assert sum(params is plain.weights.params for params in passes) <= 48 / 2


def test_draft_length_decreases_with_rejections_cost_and_batch_size():
    cheap, costly, inaccurate = Drafter(None, cost=0.1), Drafter(None, cost=0.6), Drafter(None, cost=0.1)
    for _ in range(50):
        inaccurate.record_acceptance(0, 3)
    assert (
        cheap.choose_draft_length(1)
        > costly.choose_draft_length(1)
        > inaccurate.choose_draft_length(1)
        == cheap.choose_draft_length(64)
        == 0
    )


@pytest.mark.parametrize("precision", ["int4", "float64"])
def test_precision_without_draft_is_rejected(tiny_directory, precision):
    with pytest.raises(minigpt.MiniGPTError, match=precision):
        minigpt.load(tiny_directory, precision=precision, speculative=True)


def test_backend_without_int4_is_rejected(tiny_directory):
    class FloatOnlyBackend(Backend):
        precisions = ("float32",)

    with pytest.raises(minigpt.MiniGPTError, match="int4, which the FloatOnlyBackend backend"):
        minigpt.load(tiny_directory, FloatOnlyBackend(), speculative=True)

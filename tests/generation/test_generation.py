"""Generation, on every backend."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import minigpt
from minigpt import MiniGPTError
from minigpt.tokenizer import AddedToken, CharTokenizer, train_bpe

LETTERS = {character: id for id, character in enumerate("\nabcdefghi")}
EOT = 10


@pytest.fixture(scope="module")
def model(backend, tiny_model):
    return tiny_model(backend, tokenizer=CharTokenizer(LETTERS, [AddedToken("<|endoftext|>", EOT)]))


def generate_ids(model, prompt, n=12, **options):
    return model.generate(prompt, n, ignore_eos=True, **options).ids.tolist()


def force_tokens(model, tokens):
    """Make `model` sample `tokens` regardless of its logits."""
    remaining = iter(tokens)
    model.ops.sample = lambda logits, params: [next(remaining)]
    return model


def test_greedy_matches_logits_across_window_slides(model):
    window, expected = [1, 2, 3], []
    for _ in range(40):
        logits = model.logits(window)[-1]
        seen = sorted({1, 2, 3, *expected})
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / 3, logits[seen] * 3)
        expected.append(int(logits.argmax()))
        window.append(expected[-1])
        window = window[-8:] if len(window) > 16 else window
    assert len(set(expected)) > 2
    assert generate_ids(model, [1, 2, 3], 40, temperature=0, repetition_penalty=3) == expected


def test_default_sampling_follows_softmax_at_temperature_0_8(model):
    result = model.generate_batch([[1, 2]] * 1000, 1, seed=range(1000), ignore_eos=True)
    expected = 1000 * special.softmax(np.float64(model.logits([1, 2])[-1]) / 0.8)
    counts, rare = (
        np.bincount([completion.ids[0] for completion in result], minlength=11),
        expected <= np.sort(expected)[4],
    )
    pooled = [[*x[~rare], x[rare].sum()] for x in (counts, expected)]
    assert stats.chisquare(*pooled).pvalue > 1e-3


def test_empty_prompt_starts_from_end_of_text_token(model):
    assert generate_ids(model, "", seed=1) == generate_ids(model, [], seed=1) == generate_ids(model, [EOT], seed=1)


def test_empty_prompt_starts_from_newline_without_end_of_text_token(tiny_model):
    model = tiny_model(tokenizer=CharTokenizer(LETTERS))
    assert generate_ids(model, "", seed=1) == generate_ids(model, "\n", seed=1)


def test_zero_max_tokens_returns_empty_completion(model):
    result = model.generate("abc", max_tokens=0)
    assert (result.text, result.ids.tolist(), result.finish_reason) == ("", [], "length")
    assert list(model.stream("abc", max_tokens=0)) == model.generate_batch([]) == []


def test_long_prompt_is_rejected_unless_truncated(model):
    prompt = "abcdefghi" * 2
    for call in (model.generate, model.stream):
        with pytest.raises(MiniGPTError, match=r"18 tokens.*holds 16"):
            call(prompt)
    assert generate_ids(model, prompt, seed=0, truncate=True) == generate_ids(model, prompt[-16:], seed=0)


@settings(max_examples=8)
@given(st.lists(st.text("abcdefghi", max_size=16), min_size=2, max_size=7), st.sampled_from([None, 0.9]))
def test_ragged_batch_matches_single_requests(model, prompts, top_p):
    options = {"max_tokens": 20, "temperature": 1.5, "top_p": top_p, "repetition_penalty": 1.2, "stop": "ab"}
    batched = model.generate_batch(prompts, seed=range(len(prompts)), **options)
    for seed, (prompt, actual) in enumerate(zip(prompts, batched, strict=True)):
        single = model.generate(prompt, seed=seed, **options)
        assert (actual.text, actual.ids.tolist(), actual.finish_reason) == (
            single.text,
            single.ids.tolist(),
            single.finish_reason,
        )


def test_requests_beyond_slot_count_are_queued(model):
    prompts = [[n % 10] * (1 + n % 7) for n in range(70)]
    result = model.generate_batch(prompts, 4, seed=5, ignore_eos=True)
    assert [completion.ids.tolist() for completion in result[60:]] == [
        generate_ids(model, prompt, 4, seed=5) for prompt in prompts[60:]
    ]


def test_seed_zero_is_deterministic_and_none_is_random(model):
    def sample_ids(seed):
        return generate_ids(model, "a", 40, temperature=5, seed=seed)

    assert sample_ids(0) == sample_ids(0) != sample_ids(1)
    assert sample_ids(None) != sample_ids(None)


def test_degenerate_sampling_settings_are_greedy(model):
    greedy = generate_ids(model, "abc", temperature=0)
    for options in [{"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-12}]:
        assert generate_ids(model, "abc", **options) == greedy


def test_top_k_above_vocabulary_size_is_clamped(model):
    assert generate_ids(model, "abc", top_k=10**12, seed=3) == generate_ids(model, "abc", seed=3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (-2, math.nan, math.inf, "hot")),
        *(("top_k", value) for value in (0, -1, 1.5)),
        *(("top_p", value) for value in (0, 1.1, math.nan)),
        *(("max_tokens", value) for value in (-1, 2.0, True)),
        ("repetition_penalty", 0),
        ("seed", -1),
        ("stop", ""),
        ("stop", [3]),
    ],
)
def test_invalid_setting_is_rejected_by_name(tiny_model, name, value):
    with pytest.raises(MiniGPTError, match=name):
        tiny_model().generate([1], **{name: value})


@pytest.mark.parametrize("id", [-1, 11, 2**32 + 1])
def test_out_of_range_token_id_is_rejected(model, id):
    for call in (model.generate, model.stream, model.logits, model.score, lambda ids: model.gradients([ids])):
        with pytest.raises(MiniGPTError, match=f"token id {id} "):
            call([1, id])


def test_embedding_padding_rows_are_never_sampled(backend, tiny_model):
    model = tiny_model(backend, tokenizer=CharTokenizer(LETTERS), vocab_size=64)
    assert set(generate_ids(model, "a", 200, temperature=100, seed=0)) == set(range(10))


@pytest.mark.parametrize(
    ("output", "stop", "deltas", "reason"),
    [
        ("abcde", "cd", ["a", "b"], "stop"),
        ("abcec", "cd", ["a", "b", "ce", "c"], "length"),
        ("aaabc", "aab", ["a"], "stop"),
        ("abcde", ["cd", "bcd"], ["a"], "stop"),
        ("abcde", "e", ["a", "b", "c", "d"], "stop"),
    ],
    ids=["across tokens", "near misses", "false start", "earliest wins", "last token"],
)
def test_stop_string_is_excluded_and_buffer_is_flushed(tiny_model, output, stop, deltas, reason):
    model = tiny_model(tokenizer=CharTokenizer(LETTERS))
    ids = model.tokenizer.encode(output).tolist()
    assert list(force_tokens(model, ids).stream("c", 5, stop=stop)) == deltas
    result = force_tokens(model, ids).generate("c", 5, stop=stop)
    assert (result.text, result.finish_reason) == ("".join(deltas), reason)


def test_end_of_text_token_stops_generation_unless_ignored(tiny_model, model):
    model = tiny_model(tokenizer=model.tokenizer)
    result = force_tokens(model, [1, 2, EOT, 3]).generate("a", 4, stop="bc")
    assert (result.text, result.ids.tolist(), result.finish_reason) == ("ab", [1, 2], "eos")
    assert force_tokens(model, [1, 2, EOT, 3]).generate("a", 4, ignore_eos=True).text == "ab<|endoftext|>c"


@given(st.binary(max_size=6), st.text(max_size=4), st.binary(max_size=2))
def test_streamed_text_equals_decoded_text_when_tokens_split_characters(tiny_model, before, text, after):
    tokenizer = train_bpe("ab ab", 258, minigpt.Backend())
    id_of_byte = {tokenizer.token_bytes(id): id for id in range(tokenizer.vocab_size)}
    data = before + f"{text}😀".encode() + after
    model = tiny_model(tokenizer=tokenizer, vocab_size=tokenizer.vocab_size)
    deltas = force_tokens(model, [id_of_byte[bytes([byte])] for byte in data]).stream("a", len(data))
    assert "".join(deltas) == data.decode("utf-8", "replace")


def test_unknown_character_error_names_it(model):
    with pytest.raises(MiniGPTError, match="'z'"):
        model.generate("abz")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.5}])
def test_infinite_logits_sample_a_valid_id_and_nan_raises(backend, tiny_model, options):
    model = tiny_model(backend)
    with model.weights.editing() as named:
        named["ln_f.bias"][0] = math.inf
    assert set(model.generate([1], 4, **options).ids) <= set(range(11))
    with model.weights.editing() as named:
        named["ln_f.bias"][0] = math.nan
    with pytest.raises(MiniGPTError, match="not finite"):
        model.generate([1], 4, **options)

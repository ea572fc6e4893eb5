"""The responses that the `openai` client receives match the Python API."""

from functools import partial

import numpy as np
import openai
import pytest
from scipy.special import log_softmax

from minigpt.alignment import reply
from minigpt.alignment.format import TEMPLATE
from minigpt.tokenizer import CharTokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client warns about the completions endpoint
MESSAGES = [{"role": "system", "content": "be"}, {"role": "user", "content": "the cat"}]


def compute_logprobs(model, ids):
    return log_softmax(model.logits(ids).astype(np.float64), axis=-1)


def test_models_endpoint_lists_only_the_served_model(server):
    [card] = server.openai.models.list()
    assert card.id == server.openai.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError, match="only the model 'tiny'"):
        server.openai.models.retrieve("gpt2-xl")


def test_model_field_does_not_select_a_model(server, tiny_directory):
    other = server.openai.completions.create(model=str(tiny_directory), prompt="the cat", seed=1)
    assert (other.model, other.choices[0].text) == ("tiny", server.create_completion(seed=1).choices[0].text)


@pytest.mark.parametrize("prompt", ["the cat", "", "<|endoftext|> naïve 🙂", [5, 6, 7]])
def test_completion_matches_generate(server, prompt):
    options = {"max_tokens": 70, "seed": 0, "temperature": 1.3, "top_p": 0.9}  # 70 tokens exceed the context length
    extensions = {"top_k": 50, "repetition_penalty": 1.2, "ignore_eos": True}
    expected = server.model.generate(prompt, **options, **extensions)
    response = server.create_completion(prompt, **options, extra_body=extensions)
    assert (response.choices[0].text, response.choices[0].finish_reason) == (expected.text, "length")
    assert response.usage.completion_tokens == 70
    chunks = [
        chunk.choices[0] for chunk in server.create_completion(prompt, **options, extra_body=extensions, stream=True)
    ]
    assert "".join(chunk.text for chunk in chunks) == expected.text
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_returns_n_choices_per_prompt_in_order(server):
    prompts, options = ["the cat", "a dog sat"], {"max_tokens": 6, "n": 3, "seed": 7}
    expected = [server.model.generate(p, 6, temperature=1, seed=7 + i) for p in prompts for i in range(3)]
    response = server.create_completion(prompts, **options)
    assert [(c.index, c.text) for c in response.choices] == list(enumerate(completion.text for completion in expected))
    assert response.usage.prompt_tokens == sum(len(server.model.tokenizer.encode(p)) for p in prompts)
    assert response.usage.completion_tokens == sum(len(completion.ids) for completion in expected)
    *chunks, usage_chunk = server.create_completion(
        prompts, **options, stream=True, stream_options={"include_usage": True}
    )
    for index, completion in enumerate(expected):
        assert "".join(c.choices[0].text for c in chunks if c.choices[0].index == index) == completion.text
    assert (usage_chunk.choices, usage_chunk.usage) == ([], response.usage)


def test_unseeded_choices_differ(server):
    choices = server.create_completion(n=4, extra_body={"ignore_eos": True}).choices
    assert len({choice.text for choice in choices}) == 4


def test_stop_string_is_excluded_from_output(server):
    text = server.create_completion(max_tokens=30, seed=3).choices[0].text
    stop = text[10:14]
    [choice] = server.create_completion(max_tokens=30, seed=3, stop=["never", stop]).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    chunks = server.create_completion(max_tokens=30, seed=3, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_logprobs_ignore_sampling_parameters(start_server, create_text_model, backend, monkeypatch):
    monkeypatch.setattr("minigpt.generation.logprobs.MAX_LOGIT_ROWS", 4)
    server, prompt = start_server(create_text_model(backend)), list(range(100, 111))
    options = {"max_tokens": 5, "temperature": 0.5, "seed": 2}
    extensions = {"repetition_penalty": 3.0, "top_k": 5, "ignore_eos": True}
    ids = prompt + server.model.generate(prompt, **options, **extensions).ids.tolist()
    expected_logprobs = compute_logprobs(server.model, ids)
    actual = (
        server.create_completion(prompt, **options, extra_body=extensions, logprobs=3, echo=True).choices[0].logprobs
    )
    assert actual.token_logprobs[0] is actual.top_logprobs[0] is None
    np.testing.assert_allclose(actual.token_logprobs[1:], expected_logprobs[np.arange(15), ids[1:]], atol=1e-4)
    for row, top, token in zip(expected_logprobs, actual.top_logprobs[1:], actual.tokens[1:], strict=False):
        np.testing.assert_allclose(list(top.values())[:3], np.sort(row)[:-4:-1], atol=1e-4)
        assert token in top
    without_echo = server.create_completion(prompt, **options, extra_body=extensions, logprobs=3).choices[0].logprobs
    assert (without_echo.tokens, without_echo.text_offset) == (actual.tokens[11:], actual.text_offset[11:])
    np.testing.assert_allclose(without_echo.token_logprobs, actual.token_logprobs[11:], atol=1e-4)
    chunks = server.create_completion(prompt, **options, extra_body=extensions, logprobs=3, echo=True, stream=True)
    assert [p for chunk in chunks for p in chunk.choices[0].logprobs.token_logprobs] == actual.token_logprobs


def test_speculative_decoding_preserves_text_and_logprobs(start_server, create_text_model, server):
    model = create_text_model()
    model.speculative = True
    speculative_server = start_server(model)
    speculative_server.engine.scheduler.drafter.choose_draft_length = lambda _: 3
    options = {"prompt": ["the cat", "a"], "max_tokens": 12, "seed": 1, "logprobs": 1, "echo": True}
    for actual, expected in zip(
        speculative_server.create_completion(**options).choices,
        server.create_completion(**options).choices,
        strict=True,
    ):
        assert actual.text == expected.text
        np.testing.assert_allclose(actual.logprobs.token_logprobs[1:], expected.logprobs.token_logprobs[1:], atol=1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_zero_max_tokens_scores_the_prompt(server, stream):
    def score_prompt(prompt, **options):
        response = server.create_completion(prompt, max_tokens=0, stream=stream, **options)
        [choice] = [chunk.choices[0] for chunk in response] if stream else response.choices
        return choice

    text = "the cat sat 🙂 on"
    choice = score_prompt(text, echo=True, logprobs=0)
    assert (choice.text, choice.finish_reason) == (text, "length")
    np.testing.assert_allclose(choice.logprobs.token_logprobs[1:], server.model.score(text), atol=1e-4)
    assert "bytes:\\xf0" in choice.logprobs.tokens
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert text[offset:].startswith("🙂" if token.startswith("bytes:") else token)
    assert score_prompt(text).text == score_prompt("", echo=True, logprobs=1).text == ""
    assert score_prompt("a", echo=True, logprobs=1).logprobs.token_logprobs == [None]


def test_prompt_scoring_spans_several_forward_passes(start_server, create_text_model):
    model = create_text_model()
    model.ops.tokens_per_pass = 8
    prompts = [list(range(start, start + 6)) for start in range(5)]
    response = start_server(model, slots=3).create_completion(prompts, max_tokens=0, echo=True, logprobs=0)
    actual = [choice.logprobs.token_logprobs[1:] for choice in response.choices]
    np.testing.assert_allclose(actual, model.score(prompts), atol=1e-4)


def test_lm_evaluation_harness_requests_match_model_scores(server):
    """Send the requests of lm-eval 0.4.13's local-completions model, and parse the responses as it does."""

    def post_json(path, **body):
        return server.http.post(path, json=body).raise_for_status().json()

    eos_token = server.http.get("/tokenizer_info").json()["eos_token"]
    assert post_json("/tokenize", prompt=eos_token, add_special_tokens=False)["tokens"] == [
        server.model.tokenizer.eot_id
    ]
    context = post_json("/tokenize", prompt="the cat sat", add_special_tokens=False)["tokens"]
    assert post_json("/detokenize", tokens=context)["prompt"] == "the cat sat"
    greedy = server.model.generate(context, 3, temperature=0, ignore_eos=True).ids.tolist()
    prompts = [context + greedy, [*context, 5, 6], context + [7] * (48 - len(context))]
    scoring_options = {"model": "gpt2", "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    choices = post_json("/v1/completions", prompt=prompts, **scoring_options)["choices"]
    for choice, ids, is_greedy in zip(choices, prompts, [True, False, False], strict=True):
        scores, top_logprobs = (
            choice["logprobs"][key][len(context) : -1] for key in ("token_logprobs", "top_logprobs")
        )
        np.testing.assert_allclose(scores, server.model.score(ids)[len(context) - 1 :], atol=1e-4)
        assert all(score == max(top.values()) for score, top in zip(scores, top_logprobs, strict=True)) == is_greedy
    generation_options = {"model": "gpt2", "max_tokens": 8, "temperature": 0, "stop": ["\n\n", eos_token], "seed": 1234}
    [choice] = post_json("/v1/completions", prompt=[context], **generation_options)["choices"]
    assert choice["text"] == server.model.generate(context, 8, temperature=0, stop="\n\n").text


def test_logprobs_include_the_eos_token(server):
    """Check the EOS entry, without which lm-eval would drop the last prompt token instead."""
    tokenizer = server.model.tokenizer
    options = {"max_tokens": 40, "temperature": 2, "logprobs": 0, "n": 64, "seed": 0}
    stopped = [choice for choice in server.create_completion(**options).choices if choice.finish_reason == "stop"]
    assert stopped
    eos_token = tokenizer.decode([tokenizer.eot_id])
    for choice in stopped:
        assert choice.logprobs.tokens[-1] == eos_token
        assert eos_token not in choice.text


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_chat_completion_matches_reply(server, template, monkeypatch):
    monkeypatch.setattr(server.model.tokenizer, "chat_template", template)
    expected = [reply(server.model, MESSAGES, 9, temperature=1, seed=seed) for seed in (4, 5)]
    options = {"model": "tiny", "messages": MESSAGES, "seed": 4, "logprobs": True, "top_logprobs": 2}
    response = server.openai.chat.completions.create(**options, n=2, max_completion_tokens=9)
    for choice, completion in zip(response.choices, expected, strict=True):
        assert (choice.message.role, choice.message.content) == ("assistant", completion.text)
        entries = choice.logprobs.content
        assert [bytes(entry.bytes) for entry in entries] == list(
            map(server.model.tokenizer.token_bytes, completion.ids)
        )
        for entry in entries:
            assert len(entry.top_logprobs) == 2
            assert entry.logprob <= entry.top_logprobs[0].logprob
    with server.openai.chat.completions.stream(**options, max_tokens=9) as stream:
        message = stream.until_done().current_completion_snapshot.choices[0].message
    assert (message.role, message.content) == ("assistant", expected[0].text)


def test_long_chat_reports_dropped_messages(server):
    messages = [{"role": role, "content": "the cat"} for role in ["user", "assistant"] * 3 + ["user"]]
    chat = partial(server.openai.chat.completions.create, model="tiny", max_tokens=2, seed=0)
    full = chat(messages=messages)
    trimmed = chat(messages=messages[full.dropped_messages :])
    assert full.dropped_messages > trimmed.dropped_messages == 0
    assert (full.choices, full.usage) == (trimmed.choices, trimmed.usage)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_embeddings_are_normalised_mean_hidden_states(server, options):
    texts = ["the cat", "a dog sat on"]
    response = server.openai.embeddings.create(model="tiny", input=texts, **options)
    for item, text in zip(response.data, texts, strict=True):
        mean = server.model.activations(text, "ln_final")["ln_final"].mean(axis=0)
        np.testing.assert_allclose(item.embedding, mean / np.linalg.norm(mean), atol=1e-6)
    ids = server.model.tokenizer.encode(texts[0]).tolist()
    assert server.openai.embeddings.create(model="tiny", input=ids, **options).data[0] == response.data[0]


def test_padding_rows_are_excluded_from_logprobs(start_server, tiny_model):
    server = start_server(tiny_model(tokenizer=CharTokenizer.from_text("\n abc")))
    [choice] = server.create_completion("", max_tokens=30, logprobs=20, seed=0).choices
    assert len(choice.text) == 30
    assert set(choice.logprobs.top_logprobs[0]) == set("\n abc")
    with pytest.raises(openai.BadRequestError, match="'z'"):
        server.create_completion("z")

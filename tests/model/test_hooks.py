"""Hooks and activations, on every backend."""

import numpy as np
import pytest

import minigpt
from minigpt.model import hooks, unfused
from minigpt.model.hooks import match_activation_names

IDS = np.array([[3, 1, 4, 1, 5, 9, 2], [2, 7, 1, 8, 2, 8, 1]])


@pytest.fixture
def model(backend, tiny_directory):
    return minigpt.load(tiny_directory, backend)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def get_expected_shape(name, B, T, S):
    point = name.split(".", 2)[-1]
    if point == "attn.pattern":
        return B, 5, T, S
    return (B, T, 5, 4) if point.startswith("attn.") else (B, T, 80 if point.startswith("mlp.") else 20)


def test_hook_receives_every_activation_in_order(model):
    seen = []
    assert_close(model.logits(IDS, hook=lambda name, x: seen.append((name, type(x), x.shape))), model.logits(IDS))
    assert seen == [
        (name, np.ndarray, get_expected_shape(name, 2, 7, 7)) for name in match_activation_names(model.config)["*"]
    ]


def test_activations_are_consistent_and_match_the_reference(model, tiny_model):
    actual, expected = model.activations(IDS[0]), tiny_model("numpy", "float64").activations(IDS)
    for name in expected:
        assert_close(actual[name], expected[name][0])
    assert_close(actual["embed"] + actual["pos_embed"], actual["blocks.0.resid_pre"])
    block_1 = {name[9:]: x for name, x in actual.items() if name.startswith("blocks.1.")}
    assert_close(block_1["resid_pre"] + block_1["attn_out"], block_1["resid_mid"])
    assert_close(block_1["resid_mid"] + block_1["mlp_out"], block_1["resid_post"])
    assert_close(np.einsum("hts,shd->thd", block_1["attn.pattern"], block_1["attn.v"]), block_1["attn.z"])
    for name, x in model.activations(IDS[0], ["embed", "blocks.0.mlp.*"]).items():  # these stop early
        assert_close(x, actual[name])


def test_kernels_and_split_passes_preserve_activations(model, monkeypatch):
    def generate_ids():
        return model.generate([3, 1, 4], 5, seed=0, hook={"*.pattern": lambda name, x: x * 2}).ids.tolist()

    expected, expected_ids = model.activations(IDS), generate_ids()
    monkeypatch.setattr(unfused, "MAX_NUMPY_SCORES", 0)
    monkeypatch.setattr(unfused, "QUERY_BLOCK_SIZE", 3)
    monkeypatch.setattr(model.ops, "tokens_per_pass", 7)
    for name, x in model.activations(IDS).items():
        assert_close(x, expected[name])
        assert not name.endswith("pattern") or not np.triu(x, 1).any()
    assert generate_ids() == expected_ids


@pytest.mark.parametrize(
    "point", ["embed", "pos_embed", "ln_final", *(f"blocks.1.{p}" for p in hooks.BLOCK_ACTIVATIONS)]
)
def test_in_place_and_returned_edits_match_in_scoring_and_generation(model, point):
    def mutate_activation(name, x):
        x *= -2

    returned = {point: lambda name, x: x.astype(np.float64) * -2}
    logits = model.logits(IDS, hook=returned)
    assert logits.dtype == np.float32
    assert np.abs(logits - model.logits(IDS)).max() > 0.01
    assert_close(model.logits(IDS, hook={point: mutate_activation}), logits)
    prompts = [[3, 1, 4], [5], [2, 7, 1, 8]]
    for hook in returned, {point: mutate_activation}:
        for prompt, completion in zip(prompts, model.generate_batch(prompts, 5, temperature=0, hook=hook), strict=True):
            expected = model.logits([*prompt, *completion.ids[:-1]], hook=returned).argmax(axis=-1)
            assert completion.ids.tolist() == expected[len(prompt) - 1 :].tolist()


def test_generation_activations_match_per_token(model):
    seen = {}
    completion = model.generate([3, 1, 4], 3, seed=0, hook=lambda name, x: seen.setdefault(name, []).append(x))
    for name, expected in model.activations([[3, 1, 4, *completion.ids[:-1]]]).items():
        assert [x.shape for x in seen[name]] == [get_expected_shape(name, 1, T, S) for T, S in [(3, 3), (1, 4), (1, 5)]]
        assert_close(seen[name][-1], expected[:, :, -1:] if name.endswith("pattern") else expected[:, -1:])


def test_identity_hook_preserves_text_across_window_slides(model):
    expected = model.generate("abc", 40, seed=1).text
    assert "".join(model.stream("abc", 40, seed=1, hook=lambda name, x: x)) == expected
    assert_close(model.score("abc def", hook=lambda name, x: None), model.score("abc def"))


def test_stored_activation_is_not_modified_later(model):
    stored = {}

    def store_and_zero_activation(name, x):
        stored[name] = x
        if name == "blocks.1.resid_pre":
            x[...] = 0

    model.logits(IDS, hook=store_and_zero_activation)
    assert_close(stored["blocks.0.resid_post"], model.activations(IDS)["blocks.0.resid_post"])


def test_only_hooked_pattern_layers_are_unfused(model, monkeypatch):
    unfused_layers, attend = set(), hooks.Hooks.compute_attention
    monkeypatch.setattr(hooks.Hooks, "compute_attention", lambda *a: unfused_layers.add(a[1]) or attend(*a))
    model.generate("ab", 3, hook=dict.fromkeys(["blocks.0.attn.z", "blocks.1.attn.pattern"], lambda name, x: x))
    assert unfused_layers == {1}


def test_hook_disables_speculation(tiny_model):
    model, lengths = tiny_model(), []
    model.speculative = True
    model.generate([1, 2], 6, hook={"embed": lambda name, x: lengths.append(x.shape[1])})
    assert lengths == [2, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        ({"blocks.2.resid_pre": print}, "'blocks.2.resid_pre'.* from 0 to 1"),
        ({3: print}, "no activation is named 3"),
        ("embed", "hook must be a function"),
        (lambda name, x: x[0], r"embed must return .* \(1, 2, 20\), not float32 of shape \(2, 20\)"),
        (lambda name, x: 0.0, "not a float"),
        (lambda name, x: x * 1j, "complex"),
    ],
)
def test_invalid_hook_error_names_the_cause(model, hook, cause):
    for call in model.logits, model.generate:
        with pytest.raises(minigpt.MiniGPTError, match=cause):
            call([1, 2], hook=hook)

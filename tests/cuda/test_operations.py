"""Parity of each kernel with the reference, through its real launcher."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minigpt import Backend
from minigpt.backend import OPERATIONS
from minigpt.ops import bpe
from minigpt.ops.arrays import Linear
from minigpt.ops.backend import list_inherited_operations
from minigpt.ops.precision import BFLOAT16, MixedPrecisionWeight, round_to_bfloat16
from minigpt.ops.sampling import SamplingParams
from minigpt.parity.invocations.text import TEXT_FRAGMENTS
from minigpt.testing import OPERATION_SPECS, assert_matches, case, strategies

# Sizes on both sides of the GPU kernels' tile and block boundaries, which the shared case table lacks.
EXTRA_CASES = {
    "linear": [
        *(
            case(rows, 3100, 9, **options)
            for rows in (4, 5)
            for options in ({}, {"tied": True}, {"matrix": "bfloat16"})
        ),
        *(case(33, inputs, 24, matrix="rounded") for inputs in (5, 61, 62, 256)),
    ],
    "linear_backward": [case(33, 260, 257, matrix="rounded"), case(300, 8, 8, matrix="rounded")],
    "layer_norm": [case(2, 4100)],
    "layer_norm_backward": [case(2, 4100), case(300, 20)],
    "embedding_backward": [case(40, 30, 4100), case(200, 150, 4)],
    "cached_attention": [case(1, tokens, 1, 8, decode=True) for tokens in (256, 257)],
    "squared_norm": [case(1_100_000)],
}


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_backend_overrides_every_operation(gpu):
    assert list_inherited_operations(gpu) == []


@pytest.mark.parametrize("name", OPERATIONS)
def test_edge_cases_match_reference(gpu, name):
    for parity_case in [*OPERATION_SPECS[name].cases, *EXTRA_CASES.get(name, [])]:
        assert_matches(gpu, name, parity_case)


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name not in ("bpe_encoder", "bpe_train", "new_cache")])
@given(data=st.data())
@settings(max_examples=settings.default.max_examples // 4)
def test_random_shapes_match_reference(gpu, name, data):
    assert_matches(gpu, name, data.draw(strategies.cases(name)))


@pytest.mark.parametrize(
    ("lengths", "head_count", "head_size"),
    [([1], 1, 8), ([63, 63], 3, 24), ([64], 1, 64), ([200], 2, 64), ([70], 1, 136), ([5, 130, 1, 64, 65], 2, 16)],
)
def test_tensor_core_attention_matches_reference(gpu, lengths, head_count, head_size):
    """The inputs are exact in bfloat16, so only the attention weights are rounded, with a relative error of 2⁻⁹."""
    offsets, width = np.cumsum([0, *lengths], dtype=np.int32), head_count * head_size
    qkv = round_to_bfloat16(sample_normal(sum(lengths), 3 * width))
    d_out = round_to_bfloat16(sample_normal(sum(lengths), width))
    device_qkv = gpu.from_numpy(qkv)
    out, saved = gpu.attention(device_qkv, head_count, gpu.from_numpy(offsets), max(lengths), BFLOAT16)
    d_qkv = gpu.attention_backward(gpu.from_numpy(d_out), device_qkv, head_count, saved)
    assert saved.qkv.itemsize == 2

    expected, patterns = Backend.attention(qkv.astype(np.float64), head_count, offsets, max(lengths), np.float64)
    assert compute_relative_error(gpu.to_numpy(out), expected) < 2**-9
    assert (
        compute_relative_error(gpu.to_numpy(d_qkv), Backend.attention_backward(d_out, qkv, head_count, patterns))
        < 2**-8
    )


def test_fused_bias_keeps_float32_precision(gpu):
    bias = sample_normal(16) * np.float32(10) ** np.arange(-8, 8, dtype=np.float32)
    layer = Linear(gpu.pack(MixedPrecisionWeight(gpu.from_numpy(sample_normal(5, 16)))), gpu.from_numpy(bias))
    np.testing.assert_allclose(gpu.to_numpy(gpu.linear(gpu.zeros((3, 5), np.float32), layer)), [bias] * 3, 2**-23)


@pytest.mark.parametrize(
    "params", [SamplingParams(0, 50, 1, 0), SamplingParams(1, 50, 1, 0), SamplingParams(1, 5, 0.5, 0)]
)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_sampling_returns_valid_ids_for_non_finite_logits(gpu, params, value):
    logits = np.full((2, 50), value, np.float32)
    logits[1, ::2] = 0
    assert set(gpu.sample(gpu.from_numpy(logits), [params, params])) <= set(range(50))


@pytest.fixture(scope="module")
def encoders(gpu):
    """The GPU encoder and the reference encoder, with the same merges."""
    rng = np.random.default_rng(0)
    merges = bpe.bpe_train(["".join(rng.choice(fragments, 3000)) for fragments in TEXT_FRAGMENTS.values()], 300)
    byte_ids = np.arange(256, dtype=np.int32)
    return gpu.bpe_encoder(byte_ids, merges).__self__, bpe.bpe_encoder(byte_ids, merges)


@given(
    fragments=st.lists(
        st.sampled_from([*TEXT_FRAGMENTS["edge_cases"], *TEXT_FRAGMENTS["words"], "'t", "'ve"]) | st.text(), min_size=20
    )
)
def test_bpe_kernel_matches_reference(encoders, fragments):
    encoder, reference = encoders
    text = "a" + "".join(fragments)
    np.testing.assert_array_equal(encoder.encode_text_on_gpu(text), reference(text))


def test_bpe_uses_cpu_for_short_texts_and_long_words(encoders, monkeypatch):
    from minigpt_kernels.cuda import bpe as cuda_bpe

    (encoder, reference), cpu_texts = encoders, []
    monkeypatch.setattr(cuda_bpe, "MIN_GPU_CHARACTERS", 100)
    monkeypatch.setattr(cuda_bpe, "CHUNKS_PER_LAUNCH", 1)
    monkeypatch.setattr(encoder, "encode_text_on_cpu", lambda text: cpu_texts.append(text) or reference(text))
    fragments = np.array([*TEXT_FRAGMENTS["edge_cases"], *TEXT_FRAGMENTS["words"], "'t", "'m", "'d", "'ve"], object)
    long_text = "".join(np.random.default_rng(1).choice(fragments, 50_000))
    assert len(long_text) > 1 << 16
    for text in "", "short", long_text, "a" * 128, "a" * 129:
        np.testing.assert_array_equal(encoder.encode(text), reference(text))
    assert cpu_texts == ["", "short", "a" * 129]

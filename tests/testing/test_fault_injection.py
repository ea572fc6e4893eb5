"""Fault injection: the checks detect each of these common kernel bugs."""

import subprocess
import sys
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import Phase, given, settings

from minigpt import Backend
from minigpt.backend import OPERATIONS
from minigpt.model import gpt2
from minigpt.ops import attention as attention_module
from minigpt.ops.arrays import Linear
from minigpt.ops.gelu import gate
from minigpt.ops.precision import MixedPrecisionWeight, QuantisedWeight, RescoredWeight, round_to_bfloat16
from minigpt.self_check import find_first_mismatch
from minigpt.testing import (
    OPERATION_SPECS,
    assert_matches,
    case,
    check_case,
    check_gradient,
    check_model,
    check_model_gradient,
    create_random_model,
    strategies,
    time_case,
)

reference = Backend()


def create_faulty_backend(name, function):
    return type("Faulty", (Backend,), {name: staticmethod(function)})()


def skip_tail(x):
    out = reference.gelu(x)
    out.ravel()[max(x.size // 16 * 16, 16) :] = 0
    return out


def overflow_buffer(grads):
    np.lib.stride_tricks.as_strided(grads, (grads.size + 1,))[-1] = 0
    return reference.squared_norm(grads[:])


def use_one_pass_variance(x, norm, epsilon):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / np.sqrt(abs((x * x).mean(-1, keepdims=True) - mean**2) + epsilon) * norm.gain + norm.bias


def overwrite_gradient(d_out, x, layer, grads):
    grads.weight[:] = 0
    return reference.linear_backward(d_out, x, layer, grads)


def ignore_repeated_ids(d_out, ids, d_table):
    d_table[ids] += d_out


def ignore_repeated_indices(d_out, x, indices):
    d_x = np.zeros_like(x)
    d_x[indices] = d_out
    return d_x


def skip_zero_fill(d_out, x, indices):
    is_selected = np.isin(np.arange(len(x)), indices)[:, None]
    return np.where(is_selected, reference.gather_backward(d_out, x, indices), x)


def update_frozen_weight(d_out, x, layer, grads):
    grads.weight[:] += 0
    return reference.linear_backward(d_out, x, layer, grads)


def skip_bias_if_frozen(d_out, x, layer, grads):
    return reference.linear_backward(d_out, x, layer, Linear(None, None) if grads.weight is None else grads)


def skip_input_if_frozen(d_out, x, layer, grads):
    d_x = reference.linear_backward(d_out, x, layer, grads)
    return np.zeros_like(d_x) if grads.weight is None else d_x


def skip_causal_mask(qkv, n_head, sequence_offsets, max_length, operand_dtype):
    outputs = []
    for start, end in pairwise(sequence_offsets):
        q, k, v = attention_module.split_qkv(qkv[start:end], n_head)
        pattern = reference.softmax(q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5)
        outputs.append(attention_module.merge_heads(pattern @ v))
    return np.concatenate(outputs), None


def merge_sequences(qkv, n_head, sequence_offsets, max_length, operand_dtype):
    return reference.attention(qkv, n_head, np.array([0, len(qkv)]), len(qkv), operand_dtype)


def assume_equal_lengths(qkv, n_head, sequence_offsets, max_length, operand_dtype):
    equal_offsets = np.array([*range(0, len(qkv), max_length), len(qkv)])
    return reference.attention(qkv, n_head, equal_offsets, max_length, operand_dtype)


def assume_equal_lengths_in_backward(d_out, qkv, n_head, saved):
    max_length = max(end - start for start, end, _ in saved)
    _, wrong_saved = assume_equal_lengths(qkv, n_head, None, max_length, qkv.dtype)
    return reference.attention_backward(d_out, qkv, n_head, wrong_saved)


def replace_weight(cls, transform):
    return lambda x, layer: reference.linear(
        x, Linear(transform(layer.weight), layer.bias) if isinstance(layer.weight, cls) else layer
    )


def ignore_cache_slots(qkv, cache, slots, positions):
    rows = [reference.cached_attention(qkv[[n]], cache, 0 * slots[:1], positions[[n]]) for n in range(len(qkv))]
    return np.concatenate(rows)


def compute_unshifted_log_probs(logits, targets):
    logsumexp = np.log(np.exp(logits).sum(-1))
    return logits[range(len(logits)), targets] - logsumexp, logsumexp


def ignore_row_stride(logits, sampling_params):
    return reference.sample(np.lib.stride_tricks.as_strided(logits, strides=(4 * logits.shape[1], 4)), sampling_params)


def break_ties_by_last_index(logits, sampling_params):
    last = logits.shape[1] - 1 - logits[:, ::-1].argmax(-1)
    rows = zip(reference.sample(logits, sampling_params), last.tolist(), sampling_params, strict=True)
    return [token if params.temperature else greedy for token, greedy, params in rows]


def skip_gradient_reset(params, grads, *rest):
    reference.adamw(params, grads.copy(), *rest)


# The operation, its faulty version, and a substring that the report must contain.
FAULTS = {
    "tail skipped": ("gelu", skip_tail, "is 0, not"),
    "float64 result": ("gelu", lambda x: reference.gelu(x) * np.sqrt(1.0), "float64"),
    "overflow": ("gelu", lambda x: x * (e := np.exp(1.5957692 * (x + 0.044715 * x**3))) / (1 + e), "extreme"),
    "truncated constant": ("gelu", lambda x: x * (1 + np.tanh(0.7979 * (x + 0.044715 * x**3))) / 2, "out["),
    "flattened": ("gelu", lambda x: reference.gelu(x).ravel(), "shape"),
    "exception": ("gelu", lambda x: 1 / 0, "ZeroDivisionError"),
    "product rule term omitted": ("gelu_backward", lambda d_out, x: d_out * gate(x), "d_x"),
    "input modified": ("add", lambda x, update: np.add(x, update, out=x), "modified the read-only input x"),
    "out-of-bounds write": ("squared_norm", overflow_buffer, "wrote out of bounds"),
    "float32 accumulator": ("squared_norm", lambda grads: float(np.cumsum(grads * grads)[-1]), "70001"),
    "NaN ignored": ("squared_norm", lambda grads: float(np.nansum(np.float64(grads) ** 2)), "nan"),
    "one-pass variance": ("layer_norm", use_one_pass_variance, "large_mean"),
    "hard-coded epsilon": ("layer_norm", lambda x, norm, epsilon: reference.layer_norm(x, norm, 1e-5), "epsilon"),
    "16-bit ids": ("embedding", lambda ids, table: table[ids.astype(np.uint16)], "70001"),
    "repeated ids": ("embedding_backward", ignore_repeated_ids, "d_table"),
    "16-bit product": ("linear", replace_weight(np.ndarray, round_to_bfloat16), "out["),
    "strides ignored": ("linear", replace_weight(np.ndarray, lambda w: w.ravel("K").reshape(w.shape)), "tied"),
    "not rounded": ("linear", replace_weight(MixedPrecisionWeight, lambda w: w.master), "rounded"),
    "input mean ignored": ("linear", replace_weight(QuantisedWeight, lambda w: w.values), "matrix="),
    "no rescoring": ("linear", replace_weight(RescoredWeight, lambda w: w.coarse), "shortlist"),
    "not accumulated": ("linear_backward", overwrite_gradient, "d_weight"),
    "frozen weight updated": ("linear_backward", update_frozen_weight, "frozen: it raised TypeError"),
    "frozen weight skips the bias": ("linear_backward", skip_bias_if_frozen, "d_bias"),
    "frozen weight skips the input": ("linear_backward", skip_input_if_frozen, "d_x"),
    "indices sorted": ("gather", lambda x, indices: x[np.sort(indices)], "out["),
    "16-bit indices": ("gather", lambda x, indices: x[indices.astype(np.uint16)], "70001"),
    "repeated indices": ("gather_backward", ignore_repeated_indices, "d_x"),
    "unselected rows not zeroed": ("gather_backward", skip_zero_fill, "d_x"),
    "unshifted softmax": ("softmax", lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), "masked"),
    "softmax over axis 1": ("softmax", lambda x: reference.softmax(x.swapaxes(1, -1)).swapaxes(1, -1), "batch"),
    "masked probability not 0": ("softmax", lambda x: np.maximum(reference.softmax(x), 1e-12), "masked"),
    "heads ignored": ("attention", lambda qkv, n_head, *rest: reference.attention(qkv, 1, *rest), "out["),
    "no causal mask": ("attention", skip_causal_mask, "out["),
    "sequences merged": ("attention", merge_sequences, "out["),
    "equal lengths assumed": ("attention", assume_equal_lengths, "ragged"),
    "backward assumes equal lengths": ("attention_backward", assume_equal_lengths_in_backward, "d_qkv"),
    "slots ignored": ("cached_attention", ignore_cache_slots, "out"),
    "start ignored": ("dropout", lambda x, rate, key, start: reference.dropout(x, rate, key, 0), "start"),
    "unshifted exp": ("log_probs", compute_unshifted_log_probs, "values=low"),
    "gradient not reset": ("adamw", skip_gradient_reset, "grads"),
    "clip ignored": ("adamw", lambda *a: reference.adamw(*a[:4], a[4]._replace(grad_scale=1)), "clip"),
    "row stride": ("sample", ignore_row_stride, "padding"),
    "ties": ("sample", break_ties_by_last_index, "ties"),
    "top-k off by one": (
        "sample",
        lambda x, ds: reference.sample(x, [d._replace(top_k=d.top_k + 1) for d in ds]),
        "tokens",
    ),
    "merges reordered": ("bpe_encoder", lambda byte_ids, merges: reference.bpe_encoder(byte_ids, merges[::-1]), "ids"),
}


def test_every_operation_has_cases():
    assert list(OPERATION_SPECS) == list(OPERATIONS)
    assert [name for name, operation in OPERATION_SPECS.items() if not operation.cases] == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "function", "expected_text"), FAULTS.values(), ids=FAULTS)
def test_case_table_detects_fault(name, function, expected_text):
    results = (check_case(create_faulty_backend(name, function), name, case) for case in OPERATION_SPECS[name].cases)
    assert any(expected_text in str(result) for result in results if not result.passed)


XL_SIZES = {"width": 6400, "inputs": 6400, "outputs": 6400, "heads": 25, "tokens": 1024, "vocabulary": 50257}


@pytest.mark.parametrize("name", OPERATIONS)
def test_cases_cover_gpt2_xl_sizes(name):
    spec = OPERATION_SPECS[name]
    limits = XL_SIZES | {"rows": 1024, "merges": 50000}
    if name.startswith("embedding"):
        limits["width"] = 1600
    if name == "sample":
        limits["rows"] = 64  # one row for each sequence of a batch
    maxima = np.max([case.shape for case in spec.all_cases], axis=0)
    assert [size for size, maximum in zip(spec.size_names, maxima, strict=True) if maximum < limits.get(size, 1)] == []


@pytest.mark.parametrize(
    "name",
    [
        "layer_norm",
        "layer_norm_backward",
        "gelu",
        "add",
        "embedding",
        "gather",
        "gather_backward",
        "softmax",
        "linear",
        "dropout",
    ],
)
def test_wide_cases_detect_an_error_past_1024_channels(name):
    def truncate_result(*arguments):
        out = getattr(reference, name)(*arguments)
        out[..., 1024:] = 0
        return out

    assert not all(
        check_case(create_faulty_backend(name, truncate_result), name, case).passed
        for case in OPERATION_SPECS[name].wide
    )


def test_self_check_accepts_reference():
    assert find_first_mismatch(Backend(), reference) is None


@pytest.mark.parametrize(
    ("name", "function", "expected"),
    [
        ("gelu", lambda x: 1 / 0, "gelu differs from the reference at 70×128: it raised ZeroDivisionError"),
        ("gelu", lambda x: x * np.nan, "gelu differs"),
        ("capture", lambda step, *inputs: partial(np.copy, step(*inputs)), "captured_step differs"),
        ("linear", replace_weight(MixedPrecisionWeight, lambda weight: 1.1 * weight.master), "attention_layer differs"),
        ("linear", replace_weight(QuantisedWeight, lambda weight: weight.values), "captured_step differs"),
    ],
    ids=["exception", "NaN", "stale replay", "bfloat16 training", "bfloat16 inference"],
)
def test_self_check_detects_fault(name, function, expected):
    assert find_first_mismatch(create_faulty_backend(name, function), reference).startswith(expected)


def test_self_check_imports_only_numpy():
    script = """
import sys
sys.modules.update(dict.fromkeys(["hypothesis", "pytest", "numba", "scipy", "minigpt.api", "minigpt.testing"]))
from minigpt.backend import Backend, find_first_mismatch
sys.exit(find_first_mismatch(Backend(), Backend()))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8")
    assert (process.returncode, process.stderr) == (0, "")


def test_strategies_detect_fault_at_unlisted_sizes():
    ops = create_faulty_backend("gelu", lambda x: reference.gelu(x) + np.float32(21 <= x.shape[-1] <= 62))
    assert_matches(ops, "gelu", case(3, 20))

    @settings(max_examples=50, phases=[Phase.generate])
    @given(strategies.cases("gelu"))
    def search_cases(case):
        assert_matches(ops, "gelu", case)

    with pytest.raises(AssertionError, match="gelu at"):
        search_cases()


@pytest.mark.parametrize(
    ("fault", "gradient_case"),
    [
        ("product rule term omitted", case(3, 15)),
        ("repeated ids", case(40, 11, 17)),
        ("not accumulated", case(2, 17, 15)),
        ("frozen weight skips the bias", case(2, 17, 15, frozen=True)),
        ("frozen weight skips the input", case(2, 17, 15, frozen=True)),
        ("repeated indices", case(11, 40, 17)),
        ("unselected rows not zeroed", case(11, 1, 20)),
        ("backward assumes equal lengths", case(5, 7, 5, 4, ragged=True)),
    ],
    ids=str,
)
def test_finite_differences_detect_fault(fault, gradient_case):
    name, function, expected_text = FAULTS[fault]
    assert check_gradient(name, gradient_case).passed
    result = check_gradient(name, gradient_case, create_faulty_backend(name, function))
    assert not result.passed
    assert result.detail.startswith(expected_text)


def test_finite_differences_detect_diagonal_softmax_jacobian(monkeypatch):
    monkeypatch.setattr(attention_module, "softmax_backward", lambda d_probs, probs: d_probs * probs * (1 - probs))
    assert not check_gradient("attention_backward", case(3, 7, 5, 4)).passed


def test_finite_differences_detect_different_dropout_mask_in_backward(monkeypatch):
    model, dropout, indices = create_random_model(precision="float64"), gpt2.dropout, []
    assert check_model_gradient(model).passed

    def use_wrong_mask(ctx, x, index):
        is_first_backward_call = ctx.requires_grad and len(indices) == 2 * model.config.n_layer + 1
        indices.append(index)
        return dropout(ctx, x, index + is_first_backward_call)

    monkeypatch.setattr(gpt2, "dropout", use_wrong_mask)
    assert not check_model_gradient(model).passed


def test_model_check_detects_reused_output_buffer():
    buffers = {}

    def reuse_output_buffer(x):
        out = buffers.setdefault(x.shape, np.empty_like(x))
        out[...] = reference.gelu(x)
        return out

    ops = create_faulty_backend("gelu", reuse_output_buffer)
    assert_matches(ops, "gelu", case(3, 20))
    assert [result.name for result in check_model(ops) if not result.passed] == ["model gradients"]


def test_timing_counts_bytes_and_flops():
    timing = time_case("numpy", "linear", case(2, 3, 5), seconds=0)
    assert (timing.bytes, timing.flops) == (4 * (2 * 3 + 3 * 5 + 5 + 2 * 5), 2 * 2 * 3 * 5)
    assert timing.gflop_per_second == timing.flops / timing.seconds / 1e9

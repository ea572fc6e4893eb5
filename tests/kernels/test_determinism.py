"""On the Numba backend a token's logits are bitwise identical, for any partition into tasks."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minigpt
from minigpt.generation.runner import Chunk
from minigpt.testing import create_random_model
from minigpt_kernels.cpu import threads

CONFIGS = {
    "unaligned": minigpt.Config(vocab_size=11, n_positions=70, n_embd=20, n_layer=2, n_head=5),
    "wide": minigpt.Config(vocab_size=700, n_positions=140, n_embd=320, n_layer=1, n_head=5),
}


@pytest.fixture(
    scope="module",
    params=[("unaligned", "float32"), *(("wide", name) for name in ("float32", "bfloat16", "int8", "int4"))],
    ids="-".join,
)
def model(request):
    return create_random_model(CONFIGS[request.param[0]], "numba", request.param[1])


@pytest.fixture(scope="module")
def ids(model):
    return np.random.default_rng(0).integers(model.config.vocab_size, size=(7, model.config.n_positions))


@pytest.fixture(scope="module")
def expected_logits(model, ids):
    return model.logits(ids)


def test_logits_are_batch_invariant(model, ids, expected_logits):
    assert_array_equal(model.logits(ids[3]), expected_logits[3])
    assert_array_equal(model.logits(ids[5:]), expected_logits[5:])
    for length in (1, 5, 17, 65):
        assert_array_equal(model.logits(ids[2, :length]), expected_logits[2, :length])


@pytest.mark.parametrize(("slot_count", "prompt_length", "stride"), [(1, 1, 1), (1, 49, 1), (7, 17, 1), (2, 64, 5)])
def test_logits_are_invariant_to_the_prefill_decode_split(
    model, ids, expected_logits, slot_count, prompt_length, stride
):
    scheduler, start = model.create_scheduler(slot_count, ids.shape[1]), 0
    for end in range(prompt_length, ids.shape[1] + 1, stride):
        chunks = [Chunk(slot, start, ids[slot, start:end].tolist(), 1) for slot in range(slot_count)]
        assert_array_equal(
            scheduler.runner.run_forward(scheduler.params, chunks), expected_logits[:slot_count, end - 1]
        )
        start = end


@pytest.mark.parametrize("thread_count", [1, 3])
def test_logits_and_gradients_are_invariant_to_the_thread_count(model, ids, expected_logits, monkeypatch, thread_count):
    def compute_gradients():
        return model.gradients(ids[:2])[1] if model.precision in ("float32", "bfloat16") else {}

    expected_grads = compute_gradients()
    monkeypatch.setattr(threads, "count_usable_cores", lambda: 3)
    try:
        model.ops.set_threads(thread_count)
        assert model.ops.describe()["threads"] == thread_count
        assert_array_equal(model.logits(ids), expected_logits)
        np.testing.assert_equal(compute_gradients(), expected_grads)
    finally:
        threads.set_thread_count(None)

"""Pretrained models, compared with transformers in float64 on a full context of English prose."""

from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import minigpt
from minigpt.tokenizer import CharTokenizer


def compute_max_errors(logits, expected):
    """Return the maximum absolute errors of `logits` and their log-softmax from `expected`, in 64-row chunks."""
    errors = []
    for actual_rows, expected_rows in zip(torch.from_numpy(logits).split(64), expected.split(64), strict=True):
        logit_errors = actual_rows - expected_rows
        log_prob_errors = actual_rows.double().log_softmax(-1) - expected_rows.log_softmax(-1)
        errors.append([logit_errors.abs().max().item(), log_prob_errors.abs().max().item()])
    return np.max(errors, axis=0)


@pytest.fixture(scope="module", params=["gpt2", "distilgpt2"])
def reference_logits(request, locate_real_model):
    directory = locate_real_model(request.param)
    ids = AutoTokenizer.from_pretrained(directory)(topics["execmodel"][:8000])["input_ids"][:1024]
    assert len(ids) == 1024
    with torch.no_grad():
        return directory, ids, AutoModelForCausalLM.from_pretrained(directory).double()(torch.tensor([ids])).logits[0]


@pytest.mark.weights
def test_float32_logits_match_transformers(reference_logits, backend, record_property):
    directory, ids, expected = reference_logits
    logit_error, log_prob_error = compute_max_errors(minigpt.load(directory, backend).logits(ids), expected)
    record_property("errors", [logit_error, log_prob_error])
    assert logit_error < 3e-2
    assert log_prob_error < 3e-3


@pytest.mark.weights
def test_float64_logits_match_transformers(reference_logits, record_property):
    directory, ids, expected = reference_logits
    errors = compute_max_errors(minigpt.load(directory, "numpy", "float64").logits(ids), expected)
    record_property("errors", errors.tolist())
    assert errors.max() < 1e-8


def test_transformers_loads_saved_directory(backend, tiny_model, tmp_path):
    tokenizer = CharTokenizer.from_text("a bad cafe\n")
    model = tiny_model(backend, tokenizer=tokenizer, n_inner=20, layer_norm_epsilon=0.01)
    model.save(tmp_path)
    ids = AutoTokenizer.from_pretrained(tmp_path)("bad face\n")["input_ids"]
    assert ids == tokenizer.encode("bad face\n").tolist()
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(tmp_path).double()(torch.tensor([ids])).logits[0]
    assert compute_max_errors(model.logits(ids), expected).max() < 2e-5

"""GPT-2's activations, compared with those of transformers in float64."""

from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import minigpt

pytestmark = pytest.mark.weights


@pytest.fixture(scope="module")
def reference_activations(gpt2_directory):
    ids = AutoTokenizer.from_pretrained(gpt2_directory)(topics["execmodel"][:2000])["input_ids"][:100]
    hf_model = AutoModel.from_pretrained(gpt2_directory, attn_implementation="eager").double()
    with torch.no_grad():
        outputs = hf_model(torch.tensor([ids]), output_attentions=True, output_hidden_states=True)
    expected = {f"blocks.{layer}.attn.pattern": x for layer, x in enumerate(outputs.attentions)}
    expected |= {f"blocks.{layer}.resid_pre": x for layer, x in enumerate(outputs.hidden_states[:-1])}
    return ids, {name: x[0].numpy() for name, x in (expected | {"ln_final": outputs.hidden_states[-1]}).items()}


def test_attention_patterns_and_hidden_states_match_transformers(
    reference_activations, gpt2_directory, backend, record_property
):
    ids, expected = reference_activations
    actual = minigpt.load(gpt2_directory, backend).activations(ids, expected)
    assert len(actual) == 25
    # Compare each row, since the first token's large norm would mask the errors of the other tokens.
    errors = {
        name: (np.linalg.norm(actual[name] - x, axis=-1) / np.linalg.norm(x, axis=-1)).max()
        for name, x in expected.items()
    }
    record_property("error", max(errors.values()))
    assert max(errors.values()) < 1e-4, errors

"""transformers loads the directories that minigpt writes, and minigpt loads those of transformers."""

import json
import os
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

import minigpt
from minigpt.tokenizer import CharTokenizer
from minigpt_weights import read_config, read_tensors, write_model

SIZES = {"vocab_size": 11, "n_positions": 8, "n_embd": 12, "n_layer": 2, "n_head": 3, "n_inner": 20}


@pytest.fixture
def hf_model():
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(**SIZES, layer_norm_epsilon=1e-2, bos_token_id=10, eos_token_id=10)).eval()


def get_tensors(model):
    return {name: value.detach().float().numpy() for name, value in model.transformer.named_parameters()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_sharded_model_round_trip_preserves_logits(hf_model, tmp_path, dtype):
    hf_model.to(dtype).save_pretrained(tmp_path, max_shard_size="2KB")
    tensors = {name: np.zeros_like(value) for name, value in get_tensors(hf_model).items()}
    read_tensors(tmp_path, tensors)
    write_model(tmp_path, read_config(tmp_path) | {"dropout": 0.0}, tensors, eot_id=None)
    ids = torch.tensor([[1, 5, 10, 0]])
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, hf_model.float()(ids).logits)


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, GPT2LMHeadModel])
def test_variant_does_not_load_as_gpt2(hf_model, tmp_path, loader):
    config = SIZES | {"layer_norm_epsilon": 1e-5, "dropout": 0.0, "variant": "rmsnorm"}
    write_model(tmp_path, config, get_tensors(hf_model), eot_id=10)
    with pytest.raises((ValueError, KeyError), match="minigpt-variant"):
        loader.from_pretrained(tmp_path)


@pytest.mark.parametrize("has_both_names", [False, True])
def test_config_aliases_match_transformers(tmp_path, has_both_names):
    aliases = dict.fromkeys(GPT2Config.attribute_map, 4)
    fields = {"model_type": "gpt2", "vocab_size": 11} | aliases | (SIZES if has_both_names else {})
    (tmp_path / "config.json").write_text(json.dumps(fields))
    expected, actual = GPT2Config.from_pretrained(tmp_path), read_config(tmp_path)
    assert {name: actual[name] for name in SIZES} == {name: getattr(expected, name) for name in SIZES}


def test_save_preserves_generation_config(hf_model, tmp_path):
    hf_model.generation_config.update(eos_token_id=[10, 3], bos_token_id=2, do_sample=True, temperature=0.5)
    hf_model.save_pretrained(tmp_path / "source")
    minigpt.load(tmp_path / "source", "numpy").save(tmp_path / "copy")
    source, copy = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("source", "copy"))
    assert copy.generation_config.eos_token_id == [10, 3]
    assert copy.generation_config == source.generation_config


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, GPT2LMHeadModel])
@pytest.mark.parametrize("link_count", range(4))
def test_partially_applied_commit_does_not_load(tiny_model, tmp_path, monkeypatch, loader, link_count):
    model, link = tiny_model(tokenizer=CharTokenizer.from_text("abc")), os.link
    model.save(tmp_path)
    links = iter([link] * link_count)
    monkeypatch.setattr(os, "link", lambda source, target: next(links, lambda *paths: sys.exit())(source, target))
    with pytest.raises(SystemExit):
        model.save(tmp_path)
    with pytest.raises((OSError, ValueError)):
        loader.from_pretrained(tmp_path)

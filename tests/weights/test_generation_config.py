"""Every `eos_token_id` stops generation, and the token ids and generation_config.json are preserved by `save`."""

import json
import shutil

import httpx
import pytest

import minigpt
from minigpt.alignment import reply
from minigpt.alignment.models import load_initial_model
from minigpt.server import Server, create_app
from minigpt.tokenizer import train_bpe

GREEDY = {"temperature": 0, "repetition_penalty": 5}
MESSAGES = [{"role": "user", "content": "hi"}]


def update_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_bytes()) if path.exists() else {}) | changes))


@pytest.fixture
def model_directory(tiny_model, tmp_path):
    tokenizer = train_bpe("hi hi", 258, minigpt.Backend())
    tiny_model(tokenizer=tokenizer, vocab_size=258, n_positions=64).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("file_name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("is_list", [False, True])
def test_eos_token_id_stops_every_generation_api(model_directory, file_name, is_list):
    original = minigpt.load(model_directory, "numpy")
    ids, reply_ids = (
        original.generate("hi", 8, **GREEDY).ids.tolist(),
        reply(original, MESSAGES, 8, **GREEDY).ids.tolist(),
    )
    update_json(model_directory / file_name, eos_token_id=[257, ids[3]] if is_list else ids[3])
    model, expected_text = minigpt.load(model_directory, "numpy"), original.tokenizer.decode(ids[:3])

    completions = [model.generate("hi", 8, **GREEDY), *model.generate_batch(["hi", "hi"], 8, **GREEDY)]
    assert [(completion.ids.tolist(), completion.finish_reason) for completion in completions] == [(ids[:3], "eos")] * 3
    assert "".join(model.stream("hi", 8, **GREEDY)) == expected_text
    assert model.generate("hi", 8, ignore_eos=True, **GREEDY).ids.tolist() == ids
    with Server(port=0) as server:
        url = server.start(create_app(model, "tiny")).url
        body = {"model": "tiny", "prompt": "hi", "max_tokens": 8, **GREEDY}
        (choice,) = httpx.post(f"{url}/v1/completions", json=body, timeout=600).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (expected_text, "stop")

    update_json(model_directory / file_name, eos_token_id=[257, reply_ids[3]] if is_list else reply_ids[3])
    assert reply(minigpt.load(model_directory, "numpy"), MESSAGES, 8, **GREEDY).ids.tolist() == reply_ids[:3]


def test_eos_token_id_stops_inside_speculative_draft(model_directory, monkeypatch):
    monkeypatch.setattr("minigpt.generation.speculation.Drafter.choose_draft_length", lambda self, sequence_count: 4)
    ids = minigpt.load(model_directory, "numpy").generate("hi", 8, **GREEDY).ids.tolist()
    update_json(model_directory / "config.json", eos_token_id=[257, ids[2]])
    completion = minigpt.load(model_directory, "numpy", speculative=True).generate("hi", 8, **GREEDY)
    assert (completion.ids.tolist(), completion.finish_reason) == (ids[:2], "eos")


def test_eos_token_ids_of_both_files_apply_without_tokenizer(tiny_model, tmp_path):
    tiny_model().save(tmp_path)
    update_json(tmp_path / "config.json", eos_token_id=list(range(5)))
    update_json(tmp_path / "generation_config.json", eos_token_id=list(range(5, 11)))
    completions = minigpt.load(tmp_path, "numpy").generate_batch([[1]] * 20, temperature=100, seed=list(range(20)))
    assert {(len(completion.ids), completion.finish_reason) for completion in completions} == {(0, "eos")}


@pytest.mark.parametrize("file_name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("value", ["257", True, 1.5, [1, None], [[1]]], ids=str)
def test_eos_token_id_of_invalid_type_is_rejected(model_directory, file_name, value):
    update_json(model_directory / file_name, eos_token_id=value)
    with pytest.raises(minigpt.MiniGPTError, match=f"{file_name}: eos_token_id is"):
        minigpt.load(model_directory, "numpy")


@pytest.mark.parametrize("writer", ["save", "convert", "train", "sft"])
def test_every_writer_preserves_token_ids_and_generation_config(model_directory, tmp_path, cli, writer):
    token_ids, output_directory = {"eos_token_id": [5, 257], "bos_token_id": 6, "pad_token_id": 0}, tmp_path / "out"
    fields = {"eos_token_id": 7, "do_sample": True, "temperature": 0.6}
    update_json(model_directory / "config.json", **token_ids)
    update_json(model_directory / "generation_config.json", **fields)
    (tmp_path / "train.txt").write_text("hi there, " * 200)
    (tmp_path / "sft.jsonl").write_text('{"prompt": "hi", "completion": "there"}\n' * 20)
    if writer == "save":
        minigpt.load(model_directory, "numpy").save(output_directory)
    elif writer == "convert":
        assert cli("convert", model_directory, "--out", output_directory).code == 0
    else:
        (data,) = tmp_path.glob(f"{writer}.*")
        result = cli(
            writer, data, "--model", model_directory, "--out", output_directory, "--steps", 1, "--backend", "numpy"
        )
        assert result.code == 0, result.err
    assert token_ids.items() <= json.loads((output_directory / "config.json").read_bytes()).items()
    assert json.loads((output_directory / "generation_config.json").read_bytes()) == fields


def test_adding_end_of_text_token_preserves_generation_config(tiny_directory, tmp_path):
    model_directory = shutil.copytree(tiny_directory, tmp_path / "model")
    update_json(model_directory / "generation_config.json", eos_token_id=7)
    assert load_initial_model(model_directory, minigpt.Backend(), "float32").generation_config.eos_token_ids == {7}

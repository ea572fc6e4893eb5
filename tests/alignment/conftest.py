import json
import string

import pytest

import minigpt
from minigpt.alignment import train_sft
from minigpt.alignment.models import load_initial_model
from minigpt.alignment.records import read_records
from minigpt.tokenizer import CharTokenizer

CHARACTERS = string.ascii_letters + string.digits + " \n:.,!?[]+*<|>"


@pytest.fixture(scope="session")
def base_directory(tiny_model, tmp_path_factory):
    """Save a tiny model with large random weights, no end-of-text token and no chat template."""
    directory, tokenizer = tmp_path_factory.mktemp("base"), CharTokenizer.from_text(CHARACTERS)
    tiny_model(tokenizer=tokenizer, vocab_size=tokenizer.vocab_size, n_positions=64).save(directory)
    return directory


@pytest.fixture(scope="session")
def untrained_directory(tmp_path_factory):
    """Save a tiny model with the standard initialisation, which trains quickly."""
    directory, tokenizer = tmp_path_factory.mktemp("fresh"), CharTokenizer.from_text(CHARACTERS)
    minigpt.create(minigpt.Config(tokenizer.vocab_size, 128, 32, 2, 2), "numpy", tokenizer=tokenizer).save(directory)
    return directory


@pytest.fixture(scope="session")
def sft_directory(untrained_directory, tmp_path_factory):
    """Save a tiny model that has memorised three conversations."""

    def create_conversation(*contents):
        return [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]

    roles, directory = ["user", "assistant", "tool", "assistant"], tmp_path_factory.mktemp("tuned")
    data = [
        create_conversation("hi", "Hello!"),
        create_conversation("bye", "See you."),
        create_conversation("sum", "[calculator: 6*7]", "42", "It is 42."),
    ]
    train_sft(data, directory, model=untrained_directory, steps=150, learning_rate=1e-2, eval_every=1000)
    return directory


@pytest.fixture(scope="session")
def create_stage(base_directory):
    """Return a factory: create_stage(SFT, records, backend, precision, **options) -> (started stage, trainer)."""

    def create_started_stage(stage_type, data, backend="numpy", precision="float64", stage_kwargs=None, **options):
        config = stage_type.config_type(**{"model": base_directory, "holdout": 0} | options)
        model = load_initial_model(config.model, minigpt.get_backend(backend, precision), precision)
        stage = stage_type(model, config, read_records(data, stage_type.parse_record), None, **stage_kwargs or {})
        trainer = minigpt.Trainer(model, config.learning_rate, weight_decay=0)
        stage.bind_trainer(trainer)
        return stage, trainer

    return create_started_stage


@pytest.fixture
def write_jsonl(tmp_path):
    def write_records(records, name="data.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
        return tmp_path / name

    return write_records

"""End-to-end tests of the stages: the training loop, the output directories and the commands."""

import io
import json
import os
import shutil

import numpy as np
import pytest

import minigpt
from minigpt import MiniGPTError
from minigpt.alignment import load_reward, train_dpo, train_ppo, train_reward, train_sft
from minigpt.alignment.format import HEADERS, has_builtin_template
from minigpt.alignment.models import load_initial_model
from minigpt.alignment.rank import RankingFile
from minigpt.alignment.records import parse_ranking, read_records
from minigpt.alignment.reward import HEAD_FILE, RewardModel
from minigpt.alignment.sft import SFT
from minigpt.tokenizer import AddedToken, CharTokenizer, train_bpe
from minigpt.training.monitor import Monitor
from minigpt_weights.atomic import replace_files

DATA = [
    {"prompt": f"n{index}", "completion": "a" * (1 + index % 5), "chosen": f"good {index}", "rejected": "bad"}
    for index in range(20)
]


@pytest.fixture(autouse=True)
def disable_plots(request, monkeypatch):
    """Skip plotting, which takes longer than these runs."""
    if "command" not in request.node.name:
        monkeypatch.setattr(Monitor, "_update_plot", lambda self: None)


def count_letter_a(prompt, completion):
    return completion.count("a")


def train_short_ppo(data, out, **options):
    return train_ppo(data, out, count_letter_a, max_tokens=8, **options)


@pytest.mark.parametrize("train", [train_sft, train_reward, train_dpo, train_short_ppo])
def test_resumed_run_matches_uninterrupted_run(train, base_directory, tmp_path):
    options = {"model": base_directory, "steps": 5, "batch": 8, "learning_rate": 1e-2}
    uninterrupted = train(DATA, tmp_path / "uninterrupted", **options)
    train(DATA, tmp_path / "resumed", stop_at=2, **options)
    resumed = train(DATA, tmp_path / "resumed", resume=True)
    assert uninterrupted | {"seconds": 0} == resumed | {"seconds": 0}
    for name in ["model.safetensors", HEAD_FILE] if train is train_reward else ["model.safetensors"]:
        assert (tmp_path / "uninterrupted" / name).read_bytes() == (tmp_path / "resumed" / name).read_bytes()


@pytest.mark.parametrize("train", [train_dpo, train_short_ppo])
def test_resume_rejects_changed_reference_model(train, base_directory, tmp_path):
    reference_directory = shutil.copytree(base_directory, tmp_path / "reference")
    train(DATA, tmp_path / "run", model=reference_directory, steps=2, stop_at=1)
    model = minigpt.load(reference_directory)
    with model.weights.editing() as named:
        named["ln_f.bias"] += 1
    model.save(reference_directory)
    with pytest.raises(MiniGPTError, match=r"reference model .* has changed"):
        train(DATA, tmp_path / "run", resume=True)


@pytest.mark.parametrize("subcommand", ["sft", "reward", "dpo", "ppo"])
def test_freeze_keeps_matching_parameters_across_resume(cli, sft_directory, write_jsonl, tmp_path, subcommand):
    options = ["-m", sft_directory, "--steps", 3, "--stop-at", 1, "--batch", 4, "--lr", 0.01, "--weight-decay", 0.1]
    if subcommand == "ppo":
        train_reward(DATA, tmp_path / "rm", model=sft_directory, steps=2, backend="numpy")
        options += ["--reward", tmp_path / "rm", "--max-tokens", 4, "--temperature", 3]
    run_options = "--out", tmp_path / "run", "--backend", "numpy"
    assert (
        cli(subcommand, write_jsonl(DATA), *run_options, *options, "--freeze", "w?e.*", "--freeze", "h.0.*").code == 0
    )
    assert json.loads(cli(subcommand, *run_options, "--resume", "--json").out)["step"] == 3
    initial, trained = (minigpt.load(path, "numpy").weights.named for path in (sft_directory, tmp_path / "run"))
    unchanged = {name for name in initial if np.array_equal(initial[name], trained[name])}
    unchanged.discard("ln_f.bias")  # it shifts all rewards equally, so the Bradley-Terry loss gives it no gradient
    assert unchanged == {name for name in initial if name.startswith(("wte.", "wpe.", "h.0."))}


def test_each_epoch_permutes_training_items_and_excludes_validation_items(create_stage):
    stage, _ = create_stage(SFT, DATA, holdout=0.25)
    item_ids = [id(item) for step in range(1, 6) for item in stage.get_batch(step, 6)]
    assert sorted(item_ids[:15]) == sorted(item_ids[15:]) == sorted(map(id, stage.train_items))
    assert item_ids[:15] != item_ids[15:]
    assert len(stage.validation_items) == 5
    assert not set(item_ids) & set(map(id, stage.validation_items))


def test_sft_adds_an_end_of_text_token_and_the_template(untrained_directory, sft_directory):
    before, after = minigpt.load(untrained_directory), minigpt.load(sft_directory)
    assert (before.tokenizer.eot_id, has_builtin_template(before)) == (None, False)
    assert (after.tokenizer.eot_id, has_builtin_template(after)) == (before.config.vocab_size, True)


def test_sft_adds_role_header_characters_to_vocabulary(cli, tiny_model, tmp_path):
    tokenizer = CharTokenizer.from_text("abc")
    tiny_model(tokenizer=tokenizer, vocab_size=3, n_positions=32).save(tmp_path / "abc")
    assert "cannot encode the role headers" in cli("chat", "a", "-m", tmp_path / "abc").err
    train_sft([{"prompt": "a", "completion": "bc"}], tmp_path / "sft", model=tmp_path / "abc", steps=1)
    assert cli("chat", "a", "-m", tmp_path / "sft", "-n", 2).code == 0
    assert minigpt.load(tmp_path / "sft").tokenizer.encode("abc").tolist() == [0, 1, 2]


@pytest.mark.parametrize(("extra_token", "eot_offset"), [("<pad>", 1), ("<|endoftext|>", 0)])
def test_end_of_text_token_preserves_ids_past_the_embedding(tiny_model, tmp_path, extra_token, eot_offset):
    vocab = CharTokenizer.from_text("".join(HEADERS.values())).vocab
    row_count = len(vocab)
    model = tiny_model(tokenizer=CharTokenizer(vocab), vocab_size=row_count)
    model.save(tmp_path)
    CharTokenizer(vocab, [AddedToken(extra_token, row_count)]).save(tmp_path)

    extended = load_initial_model(tmp_path, model.ops, "float32")
    assert extended.tokenizer.encode(extra_token, allow_special=True).tolist() == [row_count]
    assert extended.tokenizer.eot_id == row_count + eot_offset
    assert extended.config.vocab_size == row_count + eot_offset + 1
    original, embeddings = model.weights.named["wte.weight"], extended.weights.named["wte.weight"]
    np.testing.assert_array_equal(embeddings[:row_count], original)
    np.testing.assert_allclose(embeddings[row_count:], [original.mean(axis=0)] * (eot_offset + 1))


def test_sft_sample_decodes_multi_token_characters(tiny_model, tmp_path):
    tokenizer = train_bpe("", 257, minigpt.get_backend("numpy"))
    tiny_model(tokenizer=tokenizer, vocab_size=257, n_positions=32).save(tmp_path / "bytes")
    metrics = train_sft([{"prompt": "café", "completion": "a"}], tmp_path / "sft", model=tmp_path / "bytes", steps=1)
    assert metrics["sample"].startswith("User:\ncafé\nAssistant:\n")


def test_ppo_reads_config_file_and_resumes_with_smaller_batch(cli, untrained_directory, write_jsonl, tmp_path):
    train_reward(DATA, tmp_path / "rm", model=untrained_directory, steps=1)
    settings = {
        "prompts": write_jsonl(DATA),
        "reward": tmp_path / "rm",
        "model": untrained_directory,
        "out": tmp_path / "ppo",
    }
    (tmp_path / "ppo.toml").write_text("".join(f"{name} = '{path}'\n" for name, path in settings.items()))
    paused = cli("ppo", "--config", tmp_path / "ppo.toml", "--steps", 2, "--stop-at", 1, "--batch", 3, "--json")
    resumed = cli("ppo", "--out", tmp_path / "ppo", "--resume", "--batch", 2, "--json")
    paused, resumed = json.loads(paused.out), json.loads(resumed.out)
    assert (paused["step"], paused["records"], len(paused["samples"])) == (1, 18, 3)
    assert (resumed["step"], resumed["records"], len(resumed["samples"])) == (2, 18, 2)
    assert resumed["samples"][0].keys() == {"prompt", "before", "after"}
    assert resumed["samples"][0]["before"] == paused["samples"][0]["before"]


def test_saved_reward_model_ranks_chosen_first_and_is_normalised(untrained_directory, tmp_path, backend):
    metrics = train_reward(
        DATA, tmp_path, model=untrained_directory, backend=backend, learning_rate=1e-2, steps=10, validation=DATA[:3]
    )
    assert (metrics["val_accuracy"], metrics["held_out"], metrics["records"]) == (1, 3, 20)
    reward = load_reward(tmp_path, backend)
    scores = np.array(
        [[reward(record["prompt"], record[field]) for field in ("chosen", "rejected")] for record in DATA]
    )
    assert (scores[:, 0] > scores[:, 1]).all()
    assert (scores.mean(), scores.std()) == (pytest.approx(0, abs=1e-4), pytest.approx(1, abs=1e-4))
    assert np.isfinite(reward([{"role": "user", "content": "n1"}], "longer than the context " * 20))


def test_load_reward_reads_one_checkpoint_during_concurrent_save(base_directory, tmp_path, monkeypatch):
    def save_checkpoint(version):
        reward_model = RewardModel(minigpt.load(base_directory, "numpy"))
        with reward_model.model.weights.editing() as named:
            named["ln_f.bias"][...] = version
        reward_model.head.weight[...] = reward_model.mean = version
        with replace_files(tmp_path) as staging:
            reward_model.save_model(staging)

    def load_racing_model(*args, **kwargs):
        """Commit version 2 after the model has been read, and before the head is read."""
        model = minigpt.load(*args, **kwargs)
        save_checkpoint(2)
        return model

    save_checkpoint(1)
    monkeypatch.setattr("minigpt.alignment.reward.load", load_racing_model)
    loaded = load_reward(tmp_path, "numpy")
    assert (loaded.model.weights.named["ln_f.bias"][0], loaded.head.weight[0, 0], loaded.mean) == (2, 2, 2)


def test_unknown_prompt_field_is_rejected(cli, untrained_directory, write_jsonl, tmp_path):
    data = write_jsonl([{"asked": "Q", "chosen": "a", "rejected": "b"}])
    outcome = cli("reward", data, "--out", tmp_path / "out", "-m", untrained_directory, "--steps", 1)
    assert outcome.code == 1
    assert "the field 'asked' is unknown" in outcome.err


def test_missing_prompts_and_validation_split_are_logged(cli, untrained_directory, write_jsonl, tmp_path):
    data = write_jsonl([{"chosen": "a", "rejected": "b"}])
    outcome = cli("reward", data, "--out", tmp_path / "out", "-m", untrained_directory, "--steps", 1)
    assert "1 of the records have no prompt" in outcome.err
    assert "too few records for a validation split" in outcome.err


def test_dpo_increases_log_probability_margin(untrained_directory, tmp_path):
    train_dpo(DATA, tmp_path, model=untrained_directory, learning_rate=3e-3, steps=10)
    before, after = (
        model.score("n1good 1").sum() - model.score("n1bad").sum()
        for model in map(minigpt.load, (untrained_directory, tmp_path))
    )
    assert after > before + 2


def test_ppo_increases_custom_reward(untrained_directory, tmp_path):
    metrics = train_short_ppo(
        ["x", "y"], tmp_path, model=untrained_directory, steps=12, learning_rate=1e-2, ppo_epochs=2, kl_limit=50
    )
    first = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert first["val_reward"] < 0.5
    assert first["val_kl"] == 0
    assert metrics["val_reward"] > 2
    assert metrics["val_kl"] > 1
    with pytest.raises(MiniGPTError, match="reward must be a finite number, not nan"):
        train_ppo(["x"], tmp_path / "nan", lambda prompt, completion: float("nan"), model=untrained_directory)


def test_ppo_default_max_tokens_fits_median_prompt(base_directory, tmp_path):
    metrics = train_ppo(
        ["a" * 60, "b" * 55, "c" * 99], tmp_path, count_letter_a, model=base_directory, steps=1, batch=2
    )
    assert (metrics["records"], metrics["dropped"]) == (2, 1)
    assert metrics["length"] <= 4


def test_commands_run_as_pipeline(cli, untrained_directory, write_jsonl, tmp_path, monkeypatch):
    data, prompts, ranked = write_jsonl(DATA), tmp_path / "prompts.txt", tmp_path / "ranked.jsonl"
    prompts.write_text("one\ntwo\nthree\n")
    outcome = cli(
        "sft", data, "--out", tmp_path / "sft", "-m", untrained_directory, "--epochs", 2, "--batch", 6, "--json"
    )
    assert json.loads(outcome.out).items() >= {"step": 6, "records": 18, "held_out": 2, "dropped": 0}.items()
    model_option = "-m", tmp_path / "sft"

    monkeypatch.setattr("sys.stdin", io.StringIO("1 2 3 4\n" * 3))
    assert cli("rank", prompts, "--out", ranked, "-n", 8, *model_option).out.endswith(": 3 added, 3 in all\n")
    records = read_records(ranked, parse_ranking)
    assert [(record.prompt, len(record.completions)) for record in records] == [("one", 4), ("two", 4), ("three", 4)]

    outcome = cli("reward", ranked, "--out", tmp_path / "rm", "--steps", 2, "--holdout", 0.4, "--json", *model_option)
    assert json.loads(outcome.out).items() >= {"step": 2, "records": 2, "held_out": 1}.items()

    ppo_directory = tmp_path / "ppo"
    ppo_options = "--reward", tmp_path / "rm", "--steps", 2, "--batch", 4
    lines = cli("ppo", prompts, "--out", ppo_directory, *ppo_options, *model_option).out.splitlines()
    assert ["prompt", "before", "after"] in [line.split() for line in lines]
    metrics = json.loads((ppo_directory / "metrics.jsonl").read_text().splitlines()[-1])
    values = ", ".join(f"{name} {metrics[name]:.3f}" for name in ("val_reward", "val_kl", "val_length"))
    assert lines[-1] == f"{ppo_directory}: step 2, {values}"
    assert (ppo_directory / "loss.png").is_file()
    assert has_builtin_template(minigpt.load(ppo_directory))
    assert json.loads(cli("ppo", "--out", ppo_directory, "--resume", "--steps", 3, "--json").out)["step"] == 3

    outcome = cli("dpo", ranked, "--out", tmp_path / "dpo", "--steps", 2, "--json", *model_option)
    assert json.loads(outcome.out).items() >= {"step": 2, "records": 3}.items()


@pytest.mark.parametrize(
    ("arguments", "records", "message"),
    [
        (["sft"], [DATA[0], {"prompt": "a"}], "record 2 (line 2): missing field completion"),
        (["sft"], [DATA[0], {"prompt": "é", "completion": "a"}], "record 2 (line 2): the character 'é'"),
        (["sft"], [{"prompt": "a" * 99, "completion": "a"}], "no record is usable"),
        (["sft", "--batch", 0], DATA, "batch must be greater than or equal to 1, not 0"),
        (["reward", "--precision", "int8"], DATA, "cannot be trained"),
        (["dpo", "--beta", 0], DATA, "beta must be greater than 0, not 0.0"),
        (["sft", "--epochs", 0], DATA, "epochs must be greater than 0, not 0.0"),
        (["ppo", "--gamma", 2], DATA, "gamma must be less than or equal to 1, not 2.0"),
        (["ppo"], DATA, "--reward"),
        (["ppo", "--reward", "."], DATA, "not a reward model"),
        (["ppo", "--temperature", 0], DATA, "temperature must be greater than or equal to 0.01, not 0.0"),
        (["rank", "--answers", 10], DATA, "from 2 to 9"),
    ],
)
def test_invalid_input_fails_without_creating_output(
    cli, base_directory, write_jsonl, tmp_path, arguments, records, message
):
    outcome = cli(*arguments, write_jsonl(records), "--out", tmp_path / "out", "-m", base_directory)
    assert outcome.code == 1
    assert message in outcome.err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_rank_appends_each_ranking_immediately_and_resumes(
    cli, untrained_directory, write_jsonl, tmp_path, monkeypatch
):
    out = tmp_path / "ranked.jsonl"
    arguments = (
        "rank",
        write_jsonl(["a", "b", "c"]),
        "--out",
        out,
        "-m",
        untrained_directory,
        "-n",
        5,
        "--answers",
        3,
        "--seed",
        0,
    )
    inputs = iter([("1 1 2", 0), ("3>1>2", 0), ("s", 1), ("q", 1), ("123", 1), ("123", 2)])

    def read_input():
        text, saved_count = next(inputs)
        assert len(out.read_text().splitlines()) == saved_count
        return text

    monkeypatch.setattr("builtins.input", read_input)
    first = cli(*arguments)
    out.write_text(out.read_text().rstrip())  # as an editor might leave it
    assert "once, best first" in first.err
    assert "2 added, 3 in all" in cli(*arguments).out
    records = read_records(out, parse_ranking)
    assert [record.prompt for record in records] == ["a", "b", "c"]
    for label, text in zip((3, 1, 2), records[0].completions, strict=True):
        assert f"{label}. {text.strip().splitlines()[0]}" in first.out

    out.write_text(json.dumps([{"chosen": "a", "rejected": "b"}]))
    assert "one JSON list" in cli(*arguments).err


@pytest.mark.parametrize("train", [train_sft, train_reward, train_dpo, train_short_ppo])
def test_output_directory_contains_no_record_text(train, base_directory, tmp_path, caplog):
    records = [{"prompt": "private", "completion": "private", "ranked": ["private a", "private b"]}] * 2
    with caplog.at_level("INFO", "minigpt"):
        train(records, tmp_path, model=base_directory, steps=2, eval_every=1, backend="numpy")
    assert ("private" in caplog.text) == (train in (train_sft, train_short_ppo))
    contents = [path.read_bytes().replace(bytes(base_directory), b"") for path in tmp_path.rglob("*") if path.is_file()]
    assert contents
    assert not any(b"private" in content for content in contents)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes")
def test_ranking_file_inherits_prompts_mode_only_on_creation(write_jsonl, tmp_path):
    (prompts := write_jsonl(["a"])).chmod(0o600)
    RankingFile(path := tmp_path / "ranked.jsonl", prompts).append_ranking("a", ["b", "c"])
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o640)
    RankingFile(path, prompts).append_ranking("d", ["e", "f"])
    assert path.stat().st_mode & 0o777 == 0o640

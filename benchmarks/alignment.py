"""Prepare the datasets and evaluate the trained models, to reproduce the results in docs/alignment.md."""

import csv
import itertools
import json
import random
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import typer

import minigpt
from benchmarks.text_metrics import (
    compute_distinct_bigram_fraction,
    compute_positive_fraction,
    get_sampled_ids,
    load_sentiment_classifier,
    score_completions,
)
from minigpt.alignment import Chat, calculator, load_reward
from minigpt.alignment.exercises import ANSWER_PREFIX, exercises
from minigpt.alignment.format import encode_conversation, encode_text
from minigpt.alignment.ppo import PPO, PPOConfig
from minigpt.alignment.records import parse_demonstration, parse_prompt_record, read_records
from minigpt.alignment.rollouts import BASE_MAX_TOKENS
from minigpt.alignment.sft import SFT, SFTConfig
from minigpt.training.objective import create_unquantised_view

# Subjects and verbs of neutral prompts. The training and test sets have none in common.
TRAINING_PROMPT_PARTS = (
    ["The movie", "This film", "The story", "The acting", "The script", "The plot", "The cast", "It", "The picture"],
    ["", " is", " was", " has", " feels", " looks", " comes across as", " ends up", " makes"],
)
TEST_PROMPT_PARTS = (
    ["The sequel", "The ending", "Her performance", "The documentary", "The dialogue", "His new comedy", "The show"],
    [" seems", " turns out to be", " struck me as", " remains"],
)

app = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True)


@app.command("prepare")
def prepare_data(instructions: Path, sst2_train: Path, output_directory: Path) -> None:
    """Write every experiment's training and validation files to `output_directory`."""

    def write_jsonl(name: str, records: Iterable[Any]) -> None:
        (output_directory / name).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")

    output_directory.mkdir(parents=True, exist_ok=True)
    records = json.loads(instructions.read_text(encoding="utf-8"))
    random.Random(0).shuffle(records)
    write_jsonl("instructions-train.jsonl", records[len(records) // 10 :])
    write_jsonl("instructions-held.jsonl", records[: len(records) // 10])
    pairs = zip(*read_sentences(sst2_train), strict=False)
    write_jsonl("sst2-pairs.jsonl", ({"chosen": positive, "rejected": negative} for positive, negative in pairs))
    prompts = map("".join, itertools.product(*TRAINING_PROMPT_PARTS))
    (output_directory / "openings.txt").write_text("\n".join(prompts) + "\n", encoding="utf-8")
    write_jsonl("arithmetic.jsonl", ({"messages": exercise.to_messages()} for exercise in exercises(480)))


@app.command("replies")
def evaluate_replies(model: str, validation_file: Path, max_tokens: int = 128) -> None:
    """Print the loss on `validation_file`, and the fraction of sampled replies that end with the EOS token."""
    gpt, records = minigpt.load(model), read_records(validation_file, parse_demonstration)
    prompts = [encode_conversation(gpt.tokenizer, record.prompt)[0] for record in records]
    completion_ids = [[*encode_text(gpt.tokenizer, record.completions[0]), gpt.tokenizer.eot_id] for record in records]
    completions = gpt.generate_batch(prompts, max_tokens, temperature=0.7, seed=range(len(prompts)))
    eos_fraction = statistics.fmean(completion.finish_reason == "eos" for completion in completions)
    loss = -score_completions(gpt, prompts, completion_ids).mean()
    print(json.dumps({"loss": loss, "eos_fraction": eos_fraction, "replies": len(records)}))


@app.command("pairs")
def evaluate_reward_model(reward: Path, sst2_dev: Path) -> None:
    """Print the accuracy of the model `reward` over all (positive, negative) sentence pairs in `sst2_dev`."""
    reward_model = load_reward(reward)
    positive, negative = (reward_model.compute_scores([""] * len(texts), texts) for texts in read_sentences(sst2_dev))
    is_correct = np.greater.outer(positive, negative)
    print(json.dumps({"accuracy": is_correct.mean(), "pairs": is_correct.size}))


@app.command("sentiment")
def evaluate_sentiment(model: str, reference: str, samples_per_prompt: int = 8) -> None:
    """Sample completions from `reference` and the PPO-trained `model`, and score them with an external classifier."""
    classifier, reference_model = load_sentiment_classifier(), minigpt.load(reference)
    openings = list(map("".join, itertools.product(*TEST_PROMPT_PARTS))) * samples_per_prompt
    prompts = [encode_text(reference_model.tokenizer, opening) for opening in openings]
    for name, gpt in (reference, reference_model), (model, minigpt.load(model)):
        completions = gpt.generate_batch(prompts, BASE_MAX_TOKENS, temperature=1.0, seed=range(len(prompts)))
        completion_ids = list(map(get_sampled_ids, completions))
        texts = [opening + completion.text for opening, completion in zip(openings, completions, strict=True)]
        log_probs = score_completions(gpt, prompts, completion_ids)
        reference_log_probs = score_completions(reference_model, prompts, completion_ids)
        metrics = {
            "positive": compute_positive_fraction(classifier, texts),
            "kl": (log_probs - reference_log_probs).sum() / len(texts),
            "distinct_word_pairs": compute_distinct_bigram_fraction(completions),
            "perplexity_at_start": np.exp(-reference_log_probs.mean()),
        }
        print(json.dumps({"model": name, "replies": len(texts)} | metrics | {"samples": texts[:28:4]}, indent=1))


@app.command("arithmetic")
def evaluate_arithmetic(model: str, training_file: Path, count: int = 100) -> None:
    """Print `model`'s accuracy on `count` held-out four-digit problems, with and without the calculator tool."""
    gpt, training_text = minigpt.load(model), training_file.read_text(encoding="utf-8")
    candidates = exercises(2 * count, seed=1, digits=(4,))
    test_set = [exercise for exercise in candidates if exercise.expression not in training_text][:count]
    with_tool = [Chat(gpt, 32, tools=[calculator], temperature=0).say(exercise.question) for exercise in test_set]
    answer_ids = encode_text(gpt.tokenizer, ANSWER_PREFIX)
    prompts = [encode_conversation(gpt.tokenizer, exercise.to_messages()[:1])[0] + answer_ids for exercise in test_set]
    without_tool = [ANSWER_PREFIX + completion.text for completion in gpt.generate_batch(prompts, 16, temperature=0)]
    for name, texts in ("with", with_tool), ("without", without_tool):
        errors = [
            (exercise.question, text)
            for exercise, text in zip(test_set, texts, strict=True)
            if text != f"{ANSWER_PREFIX} {exercise.result}."
        ]
        print(json.dumps({"calculator": name, "accuracy": 1 - len(errors) / len(test_set), "mistakes": errors[:4]}))


@app.command("speed")
def measure_speed(
    instructions: Path, openings: Path, model: str = "gpt2", precision: str = "float32", rounds: int = 2
) -> None:
    """Print the peak throughput in tokens/s of pre-training, SFT, batch decode and PPO rollouts."""
    gpt = minigpt.load(model, precision=precision, quantise=False)
    trainer, sampler, step_numbers = minigpt.Trainer(gpt, 0), create_unquantised_view(gpt), itertools.count(1)
    sft = SFT(gpt, SFTConfig(), read_records(instructions, parse_demonstration), None)
    ppo_config = PPOConfig(model)
    ppo = PPO(gpt, ppo_config, read_records(openings, parse_prompt_record), None, reward=lambda prompt, reply: 0)
    batch_size = ppo_config.batch
    windows = np.random.default_rng(0).integers(gpt.config.vocab_size, size=(2, 257))

    def run_pretraining_step() -> int:
        trainer.step(windows)
        return windows[:, 1:].size

    def decode_batch() -> int:
        completions = sampler.generate_batch([[0]] * batch_size, BASE_MAX_TOKENS, ignore_eos=True)
        return sum(len(completion.ids) for completion in completions)

    def generate_rollouts() -> int:
        completions = ppo.generate_completions(ppo.get_batch(next(step_numbers), batch_size), range(batch_size))
        return sum(len(completion.ids) for completion in completions)

    workloads: dict[str, Callable[[], int]] = {
        "pretraining": run_pretraining_step,
        "sft": lambda: sft.run_step(trainer, next(step_numbers))["tokens"],
        "decoding": decode_batch,
        "rollouts": generate_rollouts,
    }
    rates: dict[str, list[float]] = {name: [] for name in workloads}
    for _ in range(rounds):
        for name, run_workload in workloads.items():
            start_time = time.perf_counter()
            rates[name].append(run_workload() / (time.perf_counter() - start_time))
    print(json.dumps({name: round(max(values)) for name, values in rates.items()}))


def read_sentences(sst2: Path) -> list[list[str]]:
    """Return the shuffled positive and negative sentences of the CSV file `sst2`, with columns label and sentence."""
    with sst2.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    random.Random(0).shuffle(rows)
    return [[row["sentence"] for row in rows if row["label"] == label] for label in "10"]


if __name__ == "__main__":
    app()

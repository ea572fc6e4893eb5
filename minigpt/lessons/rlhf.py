"""Pre-training, SFT, reward modelling and PPO: train a model to write positive reviews and call a calculator.

The data is in reviews.py. `minigpt sft`, `reward` and `ppo` call the same training functions.
"""

import json
import random
import shlex
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from minigpt.alignment import Chat, calculator, train_ppo, train_reward, train_sft
from minigpt.alignment.exercises import ANSWER_PREFIX
from minigpt.alignment.format import HEADERS
from minigpt.alignment.models import encode_prompt
from minigpt.api import Model
from minigpt.lessons import reviews
from minigpt.lessons.lesson import Findings, Lesson
from minigpt.model.config import Config
from minigpt.tokenizer import train_bpe
from minigpt.training.checkpoint import METRICS
from minigpt.training.trainer import Trainer

CONTEXT, MAX_TOKENS = 64, 16
KL_COEFFICIENTS = {"PPO": 0.3, "PPO without KL": 0.0}  # `beta` of each PPO run


def pretrain_model(lesson: Lesson) -> Model:
    """Train a tokenizer with a token for each word and digit, and pre-train a one-block model on the reviews."""
    text = reviews.create_pretraining_text(2000)
    other_words = [*HEADERS.values(), "What is * [calculator: Guess", ANSWER_PREFIX]
    tokenizer = train_bpe(text + "\n".join(other_words * 100), 400, lesson.ops)
    model = lesson.create(Config(tokenizer.vocab_size, CONTEXT, n_embd=64, n_layer=1, n_head=4), tokenizer)
    with model.weights.editing() as weights:  # at GPT-2's initial std, a narrow model learns to copy slowly
        for name, array in weights.items():
            if array.ndim == 2:
                array *= 15 if name in ("wte.weight", "wpe.weight") else 4
    trainer, rng = Trainer(model, 5e-3), np.random.default_rng(0)
    windows = np.lib.stride_tricks.sliding_window_view(tokenizer.encode(text), CONTEXT + 1)
    for _ in range(lesson.pick(200, quick=40)):
        trainer.step(rng.choice(windows, 4))
    return model


def generate_replies(model: Model, prompts: list[str]) -> list[str]:
    ids = [encode_prompt(model, prompt) for prompt in prompts]
    return [
        completion.text for completion in model.generate_batch(ids, MAX_TOKENS, temperature=1.0, seed=range(len(ids)))
    ]


def create_rankings(model: Model, count: int) -> list[dict[str, Any]]:
    """Sample six replies to each of `count` prompts, deduplicate them by score, and rank them in descending order."""
    prompts = random.Random(1).choices(reviews.PROMPTS, k=count)
    ranked = []
    generated = generate_replies(model, [prompt for prompt in prompts for _ in range(6)])
    for index, prompt in enumerate(prompts):
        reply_by_score = {reviews.score_sentiment(reply): reply for reply in generated[6 * index : 6 * index + 6]}
        if len(reply_by_score) > 1:
            ranked.append(
                {"prompt": prompt, "ranked": [reply_by_score[score] for score in sorted(reply_by_score, reverse=True)]}
            )
    return ranked


def evaluate_replies(model: Model) -> Findings:
    """Return the fractions of `model`'s replies that are well-formed, positive and distinct, and one sample."""
    prompts = reviews.PROMPTS * 6
    generated = generate_replies(model, prompts)
    return {
        "sound": fmean(map(reviews.is_well_formed_review, prompts, generated, strict=True)),
        "kind": fmean(reviews.score_sentiment(reply) > 0 for reply in generated),
        "different": len(set(generated)) / len(generated),
        "sample": generated[0],
    }


def evaluate_multiplication(model: Model, count: int) -> Findings:
    """Return the accuracy on `count` held-out multiplications, with and without the calculator."""
    correct = []
    for product in reviews.TEST_PRODUCTS[:count]:
        question, answer = (message["content"] for message in reviews.create_direct_conversation(product))
        replies = [Chat(model, tools=[calculator], temperature=0).say(text) for text in (product.question, question)]
        correct.append([text == answer for text in replies])
    return dict(zip(["with", "without"], np.mean(correct, axis=0), strict=True))


def train_stages(lesson: Lesson, directory: Path) -> tuple[dict[str, Model], float, dict[str, list[Findings]]]:
    """Return the model after each stage, the reward model's validation accuracy, and the metrics of each PPO run."""
    options: dict[str, Any] = {"backend": lesson.ops, "precision": lesson.precision, "eval_every": 1000}
    base_directory = directory / "base"
    sft_directory = directory / "sft"
    reward_directory = directory / "reward"
    models, curves = {"pre-training": pretrain_model(lesson)}, {}
    models["pre-training"].save(base_directory)

    steps = lesson.pick(800, quick=300)
    train_sft(
        reviews.create_demonstrations(4000),
        sft_directory,
        model=base_directory,
        steps=steps,
        batch=12,
        learning_rate=5e-3,
        **options,
    )
    models["SFT"] = lesson.load(sft_directory)

    rankings = create_rankings(models["SFT"], lesson.pick(300, quick=100))
    reward_summary = train_reward(
        rankings, reward_directory, model=sft_directory, steps=lesson.pick(80, quick=40), learning_rate=2e-3, **options
    )

    options |= {
        "model": sft_directory,
        "steps": lesson.pick(100, quick=30),
        "learning_rate": 2e-3,
        "max_tokens": MAX_TOKENS,
    }
    for name in lesson.pick(list(KL_COEFFICIENTS), quick=["PPO"]):
        train_ppo(reviews.PROMPTS, directory / name, reward_directory, beta=KL_COEFFICIENTS[name], **options)
        models[name] = lesson.load(directory / name)
        curves[name] = list(map(json.loads, (directory / name / METRICS).read_text(encoding="utf-8").splitlines()[1:]))
    return models, reward_summary["val_accuracy"], curves


def run(lesson: Lesson) -> Findings:
    with tempfile.TemporaryDirectory() as directory:
        models, accuracy, curves = train_stages(lesson, Path(directory))

    stages = {name: evaluate_replies(model) for name, model in models.items()}
    lesson.table(["after", "sound", "kind", "different", f"asked {reviews.PROMPTS[0]!r}"], _format_rows(stages))
    lesson.say(f"The reward model orders {accuracy:.0%} of the held-out pairs correctly.\n")

    tool_accuracies = {
        name: evaluate_multiplication(models[name], lesson.pick(100, quick=20)) for name in ("SFT", "PPO")
    }
    lesson.table(
        ["accuracy on held-out products, after", "with the calculator", "without it"], _format_rows(tool_accuracies)
    )

    with lesson.figure("ppo", columns=2) as panels:
        for axes, metric, axis_label in zip(
            panels, ["reward", "kl"], ["reward", "KL from SFT (nats a reply)"], strict=True
        ):
            for name, steps in curves.items():
                axes.plot(
                    [row["step"] for row in steps], [row[metric] for row in steps], label=f"β = {KL_COEFFICIENTS[name]}"
                )
            axes.set(xlabel="PPO step", ylabel=axis_label)
        panels[0].legend()
    with lesson.figure("tool", size=(6, 1.5)) as axes:
        bars = axes.barh(
            ["with the calculator", "in its head"], [100 * fraction for fraction in tool_accuracies["SFT"].values()]
        )
        axes.bar_label(bars, fmt="%.0f%%", padding=3)
        axes.set(xlabel="unseen products that are right, after SFT (%)", xlim=(0, 110))

    models["PPO"].save(model_directory := Path(lesson.out).expanduser() / "rlhf-model")
    lesson.say(f'Talk to it: minigpt chat "How was the soup?" --model {shlex.quote(str(model_directory))}')
    kl = {name: fmean(row["kl"] for row in steps[-5:]) for name, steps in curves.items()}
    return {"stages": stages, "reward_accuracy": accuracy, "kl": kl, "tool": tool_accuracies}


def _format_rows(results: dict[str, Findings]) -> list[list[str]]:
    return [[name, *(x if isinstance(x, str) else f"{x:.0%}" for x in row.values())] for name, row in results.items()]

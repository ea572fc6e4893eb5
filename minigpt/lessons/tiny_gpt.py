"""A tiny character-level GPT and its training loop, which several lessons use."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

import minigpt
from minigpt.api import Model
from minigpt.lessons.lesson import Lesson
from minigpt.model.params import INIT_STD
from minigpt.ops.arrays import Array
from minigpt.progress import create_progress_bar
from minigpt.tokenizer import CharTokenizer
from minigpt.training.config import TrainingConfig


def create_tiny_gpt(
    lesson: Lesson, alphabet: str, context: int, width: int, n_layer: int = 2, n_head: int = 4
) -> Model:
    """Create an untrained float32 model whose tokens are the distinct characters of `alphabet`."""
    tokenizer = CharTokenizer.from_text(alphabet)
    config = minigpt.Config(tokenizer.vocab_size, n_positions=context, n_embd=width, n_layer=n_layer, n_head=n_head)
    model = replace(lesson, precision="float32").create(config, tokenizer)
    # Rescale to std = 1 / √width: at GPT-2's std, a narrow model's attention stays uniform and training stalls.
    with model.weights.editing() as weights:
        for matrix in weights.values():
            if matrix.ndim == 2:
                matrix *= width**-0.5 / INIT_STD
    return model


def encode_batch(model: Model, strings: Sequence[str]) -> Array:
    """Encode the equal-length `strings` as a batch of token ids.  -> (B, T)"""
    assert model.tokenizer is not None
    assert len(set(map(len, strings))) == 1
    return model.tokenizer.encode("".join(strings)).reshape(len(strings), -1)


def train_tiny_gpt(
    model: Model,
    sample_batch: Callable[[np.random.Generator], Sequence[str]],
    steps: int,
    learning_rate: float,
    prompt_length: int = 1,
    after_step: Callable[[int], None] = lambda step: None,
) -> list[float]:
    """Train on the strings `sample_batch(rng)` at each step, and return each step's loss.

    The first `prompt_length` characters of each string are excluded from the loss.
    """
    config = TrainingConfig(steps=steps, learning_rate=learning_rate, warmup=steps // 10)
    trainer = minigpt.Trainer(model)
    rng = np.random.default_rng(0)
    losses = []
    with create_progress_bar("step") as bar:
        for step in bar.track(range(1, steps + 1), description=f"{model.n_parameters:,} parameters"):
            batch = encode_batch(model, sample_batch(rng))
            loss_mask = np.ones(batch[:, 1:].shape)
            loss_mask[:, : prompt_length - 1] = 0
            trainer.learning_rate = config.get_learning_rate(step)
            losses.append(trainer.accumulate_gradients(batch, loss_mask / loss_mask.sum()))
            trainer.apply_gradients()
            after_step(step)
    return losses


def complete_strings(model: Model, strings: Sequence[str], prompt_length: int) -> list[str]:
    """Regenerate each of `strings` from its first `prompt_length` characters, by greedy decoding."""
    prompts = [string[:prompt_length] for string in strings]
    completions = model.generate_batch(prompts, len(strings[0]) - prompt_length, temperature=0)
    return [prompt + completion.text for prompt, completion in zip(prompts, completions, strict=True)]

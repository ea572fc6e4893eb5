"""Calibration text, sampled from the model itself so that no dataset is required."""

from contextlib import suppress

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.generation.request import Request
from minigpt.generation.runner import ModelRunner
from minigpt.generation.scheduler import Scheduler
from minigpt.generation.settings import GenerationSettings
from minigpt.model.config import Config
from minigpt.model.context import ForwardContext
from minigpt.model.params import Params
from minigpt.ops.arrays import Array
from minigpt.ops.backend import Backend
from minigpt.progress import create_progress_bar
from minigpt.tokenizer import Tokenizer

PASSAGE_LENGTH = 64  # tokens: many short passages generate faster than a few long ones, and vary more
BATCH_SIZE = 32
MAX_WINDOW_LENGTH = 1024

# Unprompted, GPT-2 generates English news. These prompts cover other domains and languages.
PROMPTS = (
    "The history of the town begins in",
    "import os\n\ndef main(args):\n    for name in",
    '"Where were you?" she asked.\n\n"',
    "Die Regierung hat am Montag eine neue",
    "We measured the effect of",
    "static int parse(char *s) {\n\tif (",
    "KING:\nWhat news, my lord?\n\nDUKE:\n",
    "Il était une fois, dans un petit",
    "She was born in 1921 and",
    "Вчера вечером мы",
    "User: How do I fix this?\nAssistant:",
    "El gobierno anunció que los",
    "The album was released",
    '<div class="menu">\n  <a href="',
    "今日は天気が",
    "1. Preheat the oven to",
)


def choose_prompt(index: int, tokenizer: Tokenizer | None, vocab_size: int, rng: np.random.Generator) -> list[int]:
    """Return one of PROMPTS for an even `index`, if `tokenizer` can encode it, and otherwise a random token."""
    if tokenizer is not None and index % 2 == 0:
        with suppress(MiniGPTError):
            ids = list(map(int, tokenizer.encode(PROMPTS[index // 2 % len(PROMPTS)])))
            if max(ids) < vocab_size:
                return ids
    return [int(rng.integers(vocab_size))]


def sample_windows(
    ops: Backend, config: Config, params: Params, tokenizer: Tokenizer | None, token_count: int
) -> Array:
    """Generate at least `token_count` tokens, as passages concatenated into windows of equal length.  -> (B, T)"""
    T = min(config.n_positions, MAX_WINDOW_LENGTH)
    B, length = -(-token_count // T), min(PASSAGE_LENGTH, T)
    passage_count = -(-B * T // length)
    vocab_size = min(tokenizer.vocab_size, config.vocab_size) if tokenizer else config.vocab_size
    runner = ModelRunner(ForwardContext(ops, config), min(passage_count, BATCH_SIZE), length, np.float32)
    scheduler, rng, passages = Scheduler(runner, params, vocab_size), np.random.default_rng(0), []
    for index in range(passage_count):
        prompt = choose_prompt(index, tokenizer, vocab_size, rng)[: max(length // 2, 1)]
        request = Request(prompt, GenerationSettings(length - len(prompt), temperature=1, seed=index), config, None)
        scheduler.add_request(request)
        passages.append((prompt, request))
    with create_progress_bar("1 of 2: generating token") as bar:
        task = bar.add_task("", total=sum(request.remaining_token_count for _, request in passages))
        while scheduler.has_requests:
            scheduler.step()
            bar.update(task, completed=sum(len(request.output_ids) for _, request in passages))
    ids = np.array([prompt + request.output_ids for prompt, request in passages], np.int32)
    return rng.permutation(ids).ravel()[: B * T].reshape(B, T)

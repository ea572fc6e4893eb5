"""Reproduce the results in docs/looking-inside.md, except the probe accuracy, which `minigpt inspect probe` prints."""

import itertools
import json
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import minigpt
import minigpt_weights
from benchmarks.alignment import TRAINING_PROMPT_PARTS
from benchmarks.rounds import time_call
from benchmarks.text_metrics import (
    compute_distinct_bigram_fraction,
    compute_positive_fraction,
    get_sampled_ids,
    load_sentiment_classifier,
    score_completions,
)
from minigpt.interpret import load_probe, steering
from minigpt.interpret.embeddings import get_embedding_table, l2_normalise
from minigpt.interpret.probes import DEFAULT_STRENGTH

app = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True)


@app.command("analogies")
def evaluate_analogies(questions: Path, model: str = "gpt2") -> None:
    """Print the accuracy of a batched `interpret.analogy` on `questions`, word2vec's questions-words.txt."""
    gpt, lines = minigpt.load(model), questions.read_text(encoding="utf-8-sig").splitlines()
    question_ids = [gpt.encode(" " + " ".join(words)) for words in map(str.split, lines) if len(words) == 4]
    single_token_ids = np.array([ids for ids in question_ids if len(ids) == 4])
    embeddings, correct_count = l2_normalise(get_embedding_table(gpt)), 0
    for ids in np.array_split(single_token_ids, len(single_token_ids) // 500 + 1):
        a, b, c, expected_ids = ids.T
        similarities = (embeddings[b] - embeddings[a] + embeddings[c]) @ embeddings.T
        np.put_along_axis(similarities, ids[:, :3], -np.inf, axis=1)
        correct_count += int((similarities.argmax(axis=1) == expected_ids).sum())
    counts = {"questions": len(question_ids), "single_token": len(single_token_ids)}
    print(json.dumps(counts | {"accuracy": correct_count / len(single_token_ids)}))


@app.command("steer")
def evaluate_steering(
    probe: Path,
    strength: Annotated[list[float], typer.Option()] = (-DEFAULT_STRENGTH, 0, DEFAULT_STRENGTH),
    samples: int = 200,
    max_tokens: int = 20,
    model: str = "gpt2",
) -> None:
    """Sample completions steered by `probe`. Print their sentiment (external classifier) and unsteered perplexity."""
    classifier, gpt = load_sentiment_classifier(), minigpt.load(model)
    openings = list(itertools.islice(itertools.cycle(TRAINING_PROMPT_PARTS[0]), samples))
    prompts = [gpt.encode(opening).tolist() for opening in openings]
    for coefficient in strength:
        hook = steering(gpt, load_probe(probe), coefficient)
        completions = gpt.generate_batch(prompts, max_tokens, seed=range(samples), hook=hook)
        completion_ids = list(map(get_sampled_ids, completions))
        texts = [opening + completion.text for opening, completion in zip(openings, completions, strict=True)]
        metrics = {
            "positive": compute_positive_fraction(classifier, texts),
            "perplexity_unsteered": np.exp(-score_completions(gpt, prompts, completion_ids).mean()),
            "distinct_word_pairs": compute_distinct_bigram_fraction(completions),
        }
        print(json.dumps({"strength": coefficient} | metrics | {"samples": texts[:5]}, indent=1), flush=True)


@app.command("speed")
def measure_speed(
    tokens: Annotated[list[int], typer.Option()] = (1024, 256), rounds: int = 3, model: str = "gpt2"
) -> None:
    """Time recording every activation, against transformers with attentions and hidden states enabled."""
    import torch
    from transformers import GPT2LMHeadModel

    gpt = minigpt.load(model)
    peer = GPT2LMHeadModel.from_pretrained(minigpt_weights.locate(model), attn_implementation="eager")

    @torch.inference_mode()
    def time_round(ids: np.ndarray) -> tuple[float, ...]:
        time.sleep(0.15)  # wait until the other library's idle threads stop spinning
        minigpt_seconds = time_call(gpt.activations, ids)[0]
        time.sleep(0.15)
        output_options = {"output_attentions": True, "output_hidden_states": True, "use_cache": False}
        block_seconds, output = time_call(peer.transformer, torch.tensor(ids)[None], **output_options)
        lm_head_seconds = time_call(peer.lm_head, output.last_hidden_state)[0]
        total_seconds = block_seconds + lm_head_seconds
        return (
            minigpt_seconds,
            block_seconds,
            total_seconds,
            block_seconds / minigpt_seconds,
            total_seconds / minigpt_seconds,
        )

    time_round(np.arange(16))
    for token_count in tokens:
        ids = np.random.default_rng(0).integers(gpt.config.vocab_size, size=token_count)
        medians = np.median([time_round(ids) for _ in range(rounds)], axis=0).round(3).tolist()
        names = "minigpt", "GPT2Model", "GPT2LMHeadModel", "ratio_to_GPT2Model", "ratio_to_GPT2LMHeadModel"
        print(json.dumps({"tokens": token_count} | dict(zip(names, medians, strict=True))), flush=True)


if __name__ == "__main__":
    app()

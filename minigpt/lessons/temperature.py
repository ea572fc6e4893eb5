"""GPT-2's next-token distribution: the effect of temperature, and its power law."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.generation.settings import Completion, GenerationSettings
from minigpt.interpret.plots import decode_tokens
from minigpt.interpret.predictions import get_vocab_size
from minigpt.lessons.lesson import Findings, Lesson
from minigpt.ops.arrays import Array
from minigpt.ops.softmax import softmax

DATA = "a text"
PROMPT = "The best thing about AI is its ability to"
PROMPTS = "The weather today is", PROMPT, "I went to the shop and"
TEMPERATURES = 0.0, 0.4, 0.8, 1.5
MAX_FIT_RANK = 1000  # the power laws are fitted up to this rank


def compute_repetition_rate(ids: Sequence[int]) -> float:
    """Return the fraction of the trigrams in `ids` that repeat an earlier trigram."""
    trigrams = list(zip(ids, ids[1:], ids[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams)


def fit_power_law(frequencies: Array) -> tuple[float, float]:
    """Fit `frequencies` = c · rank ^ slope, by least squares in log-log space at log-spaced ranks.  -> slope, c"""
    ranks = np.unique(np.geomspace(1, min(MAX_FIT_RANK, len(frequencies)), 40).round().astype(int))
    slope, intercept = np.polyfit(np.log(ranks), np.log(frequencies[ranks - 1]), deg=1)
    return float(slope), float(np.exp(intercept))


def generate_completions(lesson: Lesson) -> dict[float, list[Completion]]:
    """Generate from every prompt at every temperature, in one batch."""
    gpt = lesson.gpt
    length = lesson.pick(120, quick=32)
    prompts = PROMPTS[: lesson.pick(3, quick=1)]
    requests = {
        temperature: [
            gpt.create_request(text, GenerationSettings(length, temperature, seed=seed, ignore_eos=True))
            for seed, text in enumerate(prompts)
        ]
        for temperature in TEMPERATURES
    }
    batch = [request for group in requests.values() for request in group]
    capacity = min(max(len(request.window) for request in batch) + length, gpt.config.n_positions)
    scheduler = gpt.create_scheduler(len(batch), capacity)
    for request in batch:
        scheduler.add_request(request)
    while scheduler.has_requests:
        scheduler.step()
    return {temperature: [request.get_completion() for request in group] for temperature, group in requests.items()}


def run(lesson: Lesson) -> Findings:
    counts = np.sort(list(Counter(re.findall(r"\w+", lesson.text.lower())).values()))[::-1]
    if len(counts) < 20:
        raise MiniGPTError(f"--data must have at least 20 distinct words for Zipf's law, not {len(counts)}")

    probs = softmax(lesson.gpt.logits(PROMPT)[-1, : get_vocab_size(lesson.gpt)].astype(np.float64))
    ranking = np.argsort(-probs)
    top_tokens = dict(zip(decode_tokens(lesson.gpt, ranking[:5]), probs[ranking], strict=False))
    lesson.say(f"{PROMPT} ...")
    lesson.table(["next token", "probability"], [(f'"{name}"', f"{p:.1%}") for name, p in top_tokens.items()])

    repeats = {}
    for temperature, completions in generate_completions(lesson).items():
        repeats[temperature] = float(
            np.mean([compute_repetition_rate(completion.ids.tolist()) for completion in completions])
        )
        lesson.say(f"At temperature {temperature}, {repeats[temperature]:.0%} of the token trigrams are repeats:")
        lesson.say(f"    {PROMPTS[0]}{' '.join(completions[0].text.splitlines())[:300]}\n")

    distributions = {"next_token": probs[ranking], "words": counts / counts.sum()}
    slopes = {}
    with lesson.figure("laws", columns=2, size=(8, 3.2)) as panels:
        for axes, (name, frequencies) in zip(panels, distributions.items(), strict=True):
            slopes[name], coefficient = fit_power_law(frequencies)
            ranks = np.arange(1, len(frequencies) + 1)
            axes.loglog(ranks, frequencies, label="measured")
            axes.loglog(
                ranks[:MAX_FIT_RANK],
                coefficient * ranks[:MAX_FIT_RANK] ** slopes[name],
                "--",
                label=f"slope {slopes[name]:.2f}",
            )
            axes.legend()
        panels[0].set(title=f"{PROMPT} ...", xlabel="rank of the next token", ylabel="probability", ylim=(1e-8, 1))
        panels[1].set(title="Zipf's law in a text", xlabel="rank of the word", ylabel="share of the text")
    lesson.say(f"The n-th likeliest next token has a probability that falls as n ^ {slopes['next_token']:.2f}.")
    lesson.say(
        f"The n-th commonest of the text's {len(counts):,} words "
        f"has a frequency that falls as n ^ {slopes['words']:.2f}."
    )
    return {"likeliest": top_tokens, "repeats": repeats, "slopes": slopes}

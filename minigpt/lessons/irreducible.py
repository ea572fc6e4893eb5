"""Computational irreducibility: rule 30 has no known closed form, so computing a row requires all earlier rows.

A tiny GPT receives a row of cells and must predict a later row, either directly or after generating the rows between.
"""

import numpy as np

from minigpt.lessons.lesson import Findings, Lesson
from minigpt.lessons.tiny_gpt import complete_strings, create_tiny_gpt, train_tiny_gpt
from minigpt.ops.arrays import Array

FULL_HISTORY_BATCH_SIZE = 8  # shorter examples use larger batches, so that every model trains on as many tokens


def rule_30(row: Array) -> Array:
    """cell = left XOR (cell OR right), with periodic boundaries.  (..., N) -> (..., N)"""
    return np.asarray(np.roll(row, 1, axis=-1) ^ (row | np.roll(row, -1, axis=-1)))


def compute_history(row: Array, steps: int) -> Array:
    """Return `row` and the next `steps` rows.  (..., N) -> (..., steps + 1, N)"""
    rows = [row]
    for _ in range(steps):
        rows.append(rule_30(rows[-1]))
    return np.stack(rows, axis=-2)


def split_histories(cell_count: int, steps: int) -> tuple[Array, Array]:
    """Split the histories into training and test sets. No initial test row occurs in any training history."""
    bit_values = 2 ** np.arange(cell_count)
    starts = np.random.default_rng(0).permutation(2**cell_count)
    histories = compute_history(starts[:, None] // bit_values % 2, steps)
    test_count = len(starts) // 20
    overlaps = np.isin(histories @ bit_values, starts[:test_count]).any(axis=1)
    return histories[~overlaps], histories[:test_count]


def format_histories(histories: Array) -> list[str]:
    """Format each of `histories` as a string, such as "0010 0111 0100"."""
    return [" ".join("".join(map(str, row)) for row in rows) for rows in histories.tolist()]


def run(lesson: Lesson) -> Findings:
    cell_count, jumps, steps = lesson.pick((12, (1, 2, 3, 4, 6), 1000), quick=(9, (1, 4), 440))
    max_jump = jumps[-1]
    train_histories, test_histories = split_histories(cell_count, max_jump)
    lesson.say(
        f"Rings of {cell_count} cells: {len(train_histories):,} first rows to learn from, "
        f"and {len(test_histories)} others to test on.\n"
    )
    tokens_per_step = FULL_HISTORY_BATCH_SIZE * len(format_histories(test_histories[:1])[0])
    direct_results = {}
    for jump in jumps:
        lesson.progress(f"training to predict row {jump} directly")
        direct_results[jump] = train_and_evaluate(
            lesson, train_histories[:, [0, jump]], test_histories[:, [0, jump]], steps, tokens_per_step
        )
    lesson.progress(f"training to generate every row up to {max_jump}")
    scratchpad_result = train_and_evaluate(lesson, train_histories, test_histories, steps, tokens_per_step)

    results_by_task = {f"row {jump} at once": result for jump, result in direct_results.items()} | {
        f"row {max_jump}, written out": scratchpad_result
    }
    lesson.table(
        ["task", "final loss", "cell accuracy", "row accuracy"],
        [
            [name, result["losses"][-1], f"{result['cells']:.0%}", f"{result['rows']:.0%}"]
            for name, result in results_by_task.items()
        ],
    )
    lesson.say(f"Chance accuracy is 50% per cell, with a loss of {np.log(2):.3f}. Here is the first test:")
    for name, text in ("rule 30", format_histories(test_histories)[0]), ("written out", scratchpad_result["sample"]):
        lesson.say(f"  {name:<12}{text}")
    first, _, last = direct_results[max_jump]["sample"].partition(" ")
    lesson.say(f"  {'at once':<12}{first}{last:>{len(scratchpad_result['sample']) - cell_count}}")
    plot_results(lesson, results_by_task, steps)
    return {"at_once": direct_results, "written_out": scratchpad_result, "steps_ahead": max_jump}


def train_and_evaluate(
    lesson: Lesson, train_histories: Array, test_histories: Array, steps: int, tokens_per_step: int
) -> Findings:
    """Train a new model on `train_histories`, and evaluate the final row that it generates for `test_histories`."""
    examples = np.array(format_histories(train_histories))
    expected = format_histories(test_histories)
    cell_count = train_histories.shape[-1]
    length = len(expected[0])
    model = create_tiny_gpt(lesson, "01 ", length, width=64, n_layer=1, n_head=8)
    batch_size = round(tokens_per_step / length)
    losses = train_tiny_gpt(
        model, lambda rng: rng.choice(examples, batch_size).tolist(), steps, 6e-3, prompt_length=cell_count + 1
    )
    answers = complete_strings(model, expected, prompt_length=cell_count + 1)
    correct = np.array([list(answer[-cell_count:]) for answer in answers]) == test_histories[:, -1].astype(str)
    return {
        "cells": correct.mean(),
        "rows": correct.all(axis=1).mean(),
        "losses": np.reshape(losses, (-1, 20)).mean(axis=1),
        "sample": answers[0],
    }


def plot_results(lesson: Lesson, results_by_task: Findings, steps: int) -> None:
    with lesson.figure("rule", size=(6, 3.2)) as axes:
        axes.imshow(compute_history((np.arange(129) == 64).astype(int), 63), aspect="equal")
        axes.set(title="Rule 30, from a single live cell", xlabel="cell", ylabel="row")
    with lesson.figure("learning", columns=2, size=(7.6, 3)) as (left, right):
        for index, (name, result) in enumerate(results_by_task.items()):
            left.plot(np.linspace(0, steps, len(result["losses"]) + 1)[1:], result["losses"], color=f"C{index}")
            right.bar_label(right.barh(name, 100 * result["cells"], color=f"C{index}"), fmt="%.0f", padding=2)
        left.axhline(np.log(2), color="0.3", linestyle=":", label="a coin")
        left.set(title="Learning", xlabel="training step", ylabel="loss (nats per token)", ylim=(0, 0.9))
        left.legend(loc="upper right")
        right.axvline(50, color="0.3", linestyle=":")
        right.set(title="On new first rows", xlabel="cells right in the last row (%)", xlim=(0, 112))
        right.invert_yaxis()

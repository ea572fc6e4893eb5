"""In-context learning, with frozen weights: few-shot prompts, induction heads, and addition with a scratchpad."""

import numpy as np

from minigpt.api import Model
from minigpt.errors import MiniGPTError
from minigpt.interpret import ablation, create_repeated_tokens, induction_scores
from minigpt.lessons.lesson import Findings, Lesson
from minigpt.lessons.tiny_gpt import complete_strings, create_tiny_gpt, train_tiny_gpt
from minigpt.ops.arrays import Array

TASKS = {  # every word is one of GPT-2's tokens
    "capitals": "France:Paris Japan:Tokyo Egypt:Cairo Russia:Moscow Peru:Lima Italy:Rome China:Beijing Cuba:Havana "
    "Spain:Madrid Iran:Tehran Norway:Oslo Thailand:Bangkok Greece:Athens Canada:Ottawa Iraq:Baghdad Poland:Warsaw "
    "Chile:Santiago Ireland:Dublin Syria:Damascus Germany:Berlin",
    "past tenses": "go:went eat:ate walk:walked see:saw take:took play:played write:wrote buy:bought sing:sang "
    "jump:jumped give:gave think:thought fly:flew ask:asked speak:spoke run:ran teach:taught open:opened "
    "drive:drove sleep:slept",
    "opposites": "hot:cold up:down rich:poor fast:slow good:bad wet:dry open:closed young:old high:low love:hate "
    "strong:weak early:late true:false big:small happy:sad light:dark full:empty win:lose hard:soft long:short",
}
BATCH_SIZE = 16


def run(lesson: Lesson) -> Findings:
    shots = evaluate_few_shot(lesson, lesson.gpt)
    return {
        "few_shot": shots,
        "copying": ablate_induction_heads(lesson, lesson.gpt),
        "sums": compare_scratchpad(lesson),
    }


def evaluate_few_shot(lesson: Lesson, model: Model) -> Findings:
    """Measure the greedy next-token accuracy on each task, against the number of examples in the prompt."""
    max_shots, stride = lesson.pick((8, 1), quick=(3, 3))
    accuracies = {}
    for task, pairs in TASKS.items():
        examples = [f" {pair.replace(':', ': ')}," for pair in pairs.split()]
        accuracies[task] = compute_accuracy_by_shots(model, examples, max_shots, stride)
    lesson.say('Accuracy by the number of examples in the form " France: Paris,":')
    lesson.table(
        ["task", *map(str, range(max_shots + 1))],
        [[task, *(f"{accuracy:.0%}" for accuracy in accuracies[task])] for task in accuracies],
    )
    with lesson.figure("shots", size=(6, 2.8)) as axes:
        for task, task_accuracies in accuracies.items():
            axes.plot(100 * task_accuracies, "o-", label=task)
        axes.set(title="The weights never change", xlabel="examples in the prompt", ylabel="right answers (%)")
        axes.legend()
    return accuracies


def compute_accuracy_by_shots(model: Model, examples: list[str], max_shots: int, stride: int = 1) -> Array:
    """Return the accuracy with 0 to `max_shots` examples. One causal forward pass evaluates every count.

    -> (max_shots + 1,)
    """
    ids = [model.encode_sequence(example) for example in examples]
    if any(len(example) != 4 for example in ids):  # question, colon, answer, comma
        raise MiniGPTError("--model must have GPT-2's tokenizer, which encodes each few-shot example as 4 tokens")
    correct = []
    for offset in range(0, len(ids), stride):  # rotates the examples through the prompt's positions
        prompt = np.roll(ids, -offset, axis=0)[: max_shots + 1].ravel()
        correct.append(model.logits(prompt[:-2])[1::4].argmax(axis=-1) == prompt[2::4])
    return np.asarray(np.mean(correct, axis=0))


def ablate_induction_heads(lesson: Lesson, model: Model) -> Findings:
    """Measure the loss on repeated random tokens with no ablation, induction heads ablated and random heads ablated."""
    length, count = lesson.pick((32, 8), quick=(16, 2))
    scores = induction_scores(model, length, count)
    ranked = np.transpose(np.unravel_index(np.argsort(-scores, axis=None), scores.shape))
    top_heads, other_heads = np.split(ranked, [max(scores.size // 10, 1)])
    ablated_heads = {
        "all heads": ranked[:0],
        f"without the top {len(top_heads)} induction heads": top_heads,
        f"without {len(top_heads)} others": np.random.default_rng(0).permutation(other_heads)[: len(top_heads)],
    }
    ids = create_repeated_tokens(model, length, count, seed=1)  # not the tokens on which the heads were selected
    losses = {name: -model.score(ids, ablation(model, heads)).mean(axis=0) for name, heads in ablated_heads.items()}
    mean_losses = {name: [loss[: length - 1].mean(), loss[length:].mean()] for name, loss in losses.items()}
    lesson.say(f"The loss on {length} random tokens:")
    lesson.table(["", "first time", "second time"], [[name, *pair] for name, pair in mean_losses.items()])
    top_head_names = ", ".join(f"{layer}.{head} ({scores[layer, head]:.0%})" for layer, head in top_heads[:5])
    lesson.say(f"Heads (block.head) with the highest induction scores: {top_head_names}\n")
    with lesson.figure("induction", columns=2, size=(7.6, 3.4)) as (left, right):
        for name, loss in losses.items():
            left.plot(np.arange(1, 2 * length), loss, label=name)
        left.set(title=f"{length} random tokens, twice", xlabel="position", ylabel="loss (nats)")
        left.set(ylim=(0, 1.35 * max(map(max, losses.values()))))
        left.legend(loc="upper left")
        right.figure.colorbar(right.imshow(scores, vmin=0, vmax=1), label="attention to what followed last time")
        right.set(title="Induction heads", xlabel="head", ylabel="block")
    return dict(zip(["whole", "without_induction", "without_others"], mean_losses.values(), strict=True)) | {
        "heads": top_heads
    }


def format_sum(a: int, b: int, digit_count: int, scratchpad: bool) -> str:
    """Return "47+85=132", or with a `scratchpad` of column sums and carries, "47+85=7+5+0=12 4+8+1=13 132"."""
    steps, carry = "", 0
    for column in range(digit_count if scratchpad else 0):
        x, y = a // 10**column % 10, b // 10**column % 10
        steps += f"{x}+{y}+{carry}={x + y + carry:02} "
        carry = (x + y + carry) // 10
    return f"{a:0{digit_count}}+{b:0{digit_count}}={steps}{a + b:0{digit_count + 1}}"


def compare_scratchpad(lesson: Lesson) -> Findings:
    """Train two tiny GPTs on addition, with and without a scratchpad. A full run matches their token budgets."""
    digit_count, steps, direct_steps = lesson.pick((4, 1000, 3400), quick=(3, 350, 350))
    results = {
        "written out": train_adder(lesson, digit_count, steps, scratchpad=True),
        "at once": train_adder(lesson, digit_count, direct_steps, scratchpad=False),
    }
    lesson.say(f"A tiny GPT adds numbers of {digit_count} digits. Accuracy on held-out sums, by the number trained on:")
    rows = []
    for name, result in results.items():
        examples_to_90_percent = next(
            (f"{example_count:,}" for example_count, accuracy in result["curve"] if accuracy >= 0.9), ""
        )
        rows.append(
            [name, f"{result['curve'][-1][0]:,}", f"{result['right']:.0%}", examples_to_90_percent, result["sample"]]
        )
    lesson.table(["answer", "sums", "accuracy", "90% after", "its first test"], rows)
    with lesson.figure("sums", size=(6, 2.8)) as axes:
        for name, result in results.items():
            axes.plot(*(np.array(result["curve"]) * [1, 100]).T, "o-", markersize=3, label=name)
        axes.set(title=f"Adding numbers of {digit_count} digits", xlabel="sums trained on", ylabel="new sums right (%)")
        axes.legend()
    return results


def train_adder(lesson: Lesson, digit_count: int, steps: int, scratchpad: bool) -> Findings:
    def sample_sums(rng: np.random.Generator, count: int = BATCH_SIZE) -> list[str]:
        return [
            format_sum(a, b, digit_count, scratchpad)
            for a, b in rng.integers(10**digit_count, size=(count, 2)).tolist()
        ]

    def record_accuracy(step: int) -> None:
        if step % 100 == 0 or step == steps:
            answers = complete_strings(model, tests, prompt_length)
            correct = [
                answer[-digit_count - 1 :] == test[-digit_count - 1 :]
                for answer, test in zip(answers, tests, strict=True)
            ]
            curve.append((step * BATCH_SIZE, float(np.mean(correct))))

    lesson.progress(f"training on addition {'with' if scratchpad else 'without'} a scratchpad")
    tests = sample_sums(np.random.default_rng(1), lesson.pick(200, quick=50))
    prompt_length = 2 * digit_count + 2
    model = create_tiny_gpt(lesson, "0123456789+= ", len(tests[0]), width=48)
    curve: list[tuple[int, float]] = []
    train_tiny_gpt(
        model,
        lambda rng: [text for text in sample_sums(rng) if text not in tests],
        steps,
        6e-3,
        prompt_length,
        record_accuracy,
    )
    return {"right": curve[-1][1], "curve": curve, "sample": complete_strings(model, tests[:1], prompt_length)[0]}

"""Loss against model size. Prediction is compression, so GPTs, n-grams and gzip can be ranked in bits per byte."""

import gzip
import lzma
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from minigpt.api import Model
from minigpt.errors import MiniGPTError
from minigpt.lessons.counting import NGramModel
from minigpt.lessons.lesson import Findings, Lesson
from minigpt.lessons.tiny_gpt import create_tiny_gpt, train_tiny_gpt
from minigpt.model.config import Config
from minigpt.training.perplexity import evaluate

DATA = "a text"
CONTEXT_LENGTH, BATCH_SIZE = 32, 16
MIN_CHARACTERS, MAX_CHARACTERS, MAX_TEST_BYTES = 2000, 1_000_000, 8000
BITS_PER_WEIGHT = {"float32": 32, "bfloat16": 16, "int8": 8, "int4": 4}


def count_flops_per_token(config: Config) -> int:
    """Count the forward-pass FLOPs per token for `config`, at the middle position of the context."""
    C = config.n_embd
    weights = config.n_layer * (4 * C * C + 2 * C * config.mlp_width) + C * config.vocab_size
    keys_and_values = config.n_layer * 2 * C * (config.n_positions // 2)
    return 2 * (weights + keys_and_values)  # one multiplication and one addition for each value


def run(lesson: Lesson) -> Findings:
    text = lesson.text[:MAX_CHARACTERS]
    if len(text) < MIN_CHARACTERS:
        raise MiniGPTError(f"--data must have at least {MIN_CHARACTERS:,} characters, not {len(text):,}")
    if len(set(text)) == 1:
        raise MiniGPTError(f"--data must have at least 2 distinct characters, not only {text[0]!r}")
    split_index = len(text) - min(len(text) // 10, MAX_TEST_BYTES * len(text) // len(text.encode()))
    train_text, test_text = text[:split_index], text[split_index:]
    lesson.say(f"We learn from the first {split_index:,} characters, and test on the next {len(test_text):,}.\n")
    with tempfile.TemporaryDirectory() as directory:
        test_file = Path(directory, "test.txt")
        test_file.write_bytes(test_text.encode())
        baseline_bits = evaluate_baselines(lesson, train_text, test_file)
        largest_model, findings = sweep_widths(lesson, text, train_text, test_file)
        gpt_bits = {f"GPT of width {size['width']}": size["bits"] for size in findings["sizes"]}
        findings["compression"] = report_compression(lesson, baseline_bits | gpt_bits, len(test_text.encode()))
        largest_model.save(Path(directory, "model"))
        return findings | {"precisions": compare_precisions(lesson, Path(directory, "model"), test_file)}


def compute_bits_per_byte(model: Model, file: Path) -> float:
    return evaluate(model, file, stride=model.config.n_positions // 2 or 1).bits_per_byte


def sweep_widths(lesson: Lesson, alphabet: str, train_text: str, test_file: Path) -> tuple[Model, Findings]:
    """Train models of increasing width on the same batches. Return the widest model, and the results of all."""

    def sample_windows(rng: np.random.Generator) -> list[str]:
        return [
            train_text[start : start + CONTEXT_LENGTH + 1]
            for start in rng.integers(len(train_text) - CONTEXT_LENGTH, size=BATCH_SIZE)
        ]

    widths, steps = lesson.pick(((8, 16, 32, 64, 96), 1400), quick=((8, 16, 48), 250))
    sizes: list[Findings] = []
    for width in widths:
        lesson.progress(f"training at width {width}")
        model = create_tiny_gpt(lesson, alphabet, CONTEXT_LENGTH, width, n_head=max(width // 16, 1))
        train_tiny_gpt(model, sample_windows, steps, learning_rate=0.05 / width**0.5)
        cost = {"width": width, "parameters": model.n_parameters, "operations": count_flops_per_token(model.config)}
        sizes.append(cost | {"bits": compute_bits_per_byte(model, test_file)})
    lesson.say(f"GPTs of two blocks, each trained on {steps * BATCH_SIZE * CONTEXT_LENGTH:,} characters:")
    lesson.table(
        ["width", "parameters", "operations per token", "bits per byte"],
        [[size["width"], f"{size['parameters']:,}", f"{size['operations']:,}", size["bits"]] for size in sizes],
    )
    parameters, bits = (np.array([size[key] for size in sizes]) for key in ("parameters", "bits"))
    slope, offset = np.polyfit(np.log(parameters), np.log(bits), 1)
    lesson.say(f"The best power law has slope {slope:.3f}: ten times the size multiplies the loss by {10**slope:.2f}.")
    lesson.say(f"For comparison, GPT-2 takes {count_flops_per_token(Config()):,} operations per token.\n")
    with lesson.figure("size", size=(6, 3)) as axes:
        axes.loglog(parameters, bits, "o", label="measured")
        axes.loglog(parameters, np.exp(offset) * parameters**slope, ":", label=f"a power law, slope {slope:.3f}")
        ticks = np.geomspace(bits.min(), bits.max(), 5)
        axes.set_yticks(ticks, [f"{tick:.2f}" for tick in ticks])
        axes.minorticks_off()
        axes.set(title="Loss against size, both on logarithmic scales")
        axes.set(xlabel="parameters", ylabel="bits per byte of the test text")
        axes.legend()
    return model, {"sizes": sizes, "slope": slope}


def measure_compression(compress: Callable[[bytes], bytes], train_data: bytes, test_data: bytes) -> float:
    """Return the compressed bits per byte that `test_data` adds when it is appended to `train_data`."""
    return 8 * (len(compress(train_data + test_data)) - len(compress(train_data))) / len(test_data)


def evaluate_baselines(lesson: Lesson, train_text: str, test_file: Path) -> dict[str, float]:
    """Return the bits per byte of `test_file` under n-grams, gzip, xz and, in a full run, the pre-trained model."""
    data, max_order = test_file.read_bytes(), lesson.pick(6, quick=3)
    test_text = data.decode()
    ngram_model = NGramModel(train_text, max_order, vocab_size=len(set(train_text + test_text)))
    bits_per_byte = {
        f"{n}-grams": ngram_model.compute_mean_surprisal(test_text, n) * len(test_text) / len(data)
        for n in range(1, max_order + 1)
    }
    bits_per_byte["gzip"] = measure_compression(gzip.compress, train_text.encode(), data)
    bits_per_byte["xz"] = measure_compression(lzma.compress, train_text.encode(), data)
    if not lesson.quick:
        lesson.progress("evaluating the pre-trained model")
        bits_per_byte["pre-trained GPT"] = compute_bits_per_byte(lesson.gpt, test_file)
    return bits_per_byte


def report_compression(lesson: Lesson, bits_per_byte: dict[str, float], byte_count: int) -> dict[str, float]:
    bits_per_byte = dict(sorted(bits_per_byte.items(), key=lambda item: -item[1]))
    lesson.say(f"The test text's {byte_count:,} bytes, compressed (not counting the model's own size):")
    rows = [[name, bits, f"{bits * byte_count / 8:,.0f}"] for name, bits in bits_per_byte.items()]
    lesson.table(["by", "bits per byte", "bytes"], rows)
    with lesson.figure("compression", size=(6, 3.6)) as axes:
        colours = ["C0" if "GPT" in name else "C1" if "grams" in name else "C2" for name in bits_per_byte]
        axes.bar_label(
            axes.barh(list(bits_per_byte), list(bits_per_byte.values()), color=colours), fmt="%.2f", padding=2
        )
        axes.set(title="Prediction is compression", xlabel="bits per byte of the test text (uncompressed: 8)")
        axes.invert_yaxis()
    return bits_per_byte


def compare_precisions(lesson: Lesson, directory: Path, test_file: Path) -> Findings:
    """Evaluate the model in `directory` in each precision that the backend supports."""
    results = {}
    for precision in BITS_PER_WEIGHT:
        if lesson.backend == "auto" or precision in lesson.ops.precisions:
            model = lesson.load(directory, precision)
            results[precision] = {"bytes": model.bytes_per_token, "bits": compute_bits_per_byte(model, test_file)}
    float32_bits = results["float32"]["bits"]
    lesson.say("The widest model, quantised:")
    lesson.table(
        ["precision", "bits per weight", "bytes read per token", "bits per byte", "change"],
        [
            [
                name,
                BITS_PER_WEIGHT[name],
                f"{result['bytes']:,}",
                result["bits"],
                f"{result['bits'] / float32_bits - 1:+.2%}",
            ]
            for name, result in results.items()
        ],
    )
    return results

"""The inference workloads. Each round has different prompts, which all engines share."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import registry
from benchmarks.paths import MINIGPT_ENVIRONMENT
from benchmarks.processes import Worker, launch_python

Ids = list[int]
WINDOW_LENGTH = 512
THROUGHPUT_WORKLOADS = ("decode", "prefill", "batch", "long", "sampled")
WORKLOADS = ("kl", *THROUGHPUT_WORKLOADS, "first-token")
FIRST_PROMPT = "The best thing about AI is its ability to"


@dataclass(frozen=True)
class WorkloadInputs:
    text: Ids
    prompts: list[Ids]

    @classmethod
    def from_text(cls, reference: Worker, text: str) -> "WorkloadInputs":
        lines = Path(__file__).with_name("prompts.txt").read_text(encoding="utf-8").splitlines()
        return cls(
            reference.call_method("encode_text", text=text),
            [reference.call_method("encode_text", text=line) for line in lines],
        )

    def get_passage(self, round_index: int, length: int) -> Ids:
        """Return the `length`-token passage for `round_index`, wrapping around at the end of the text."""
        return [self.text[(round_index * length + i) % len(self.text)] for i in range(length)]

    def get_prompt(self, index: int) -> Ids:
        return self.prompts[index % len(self.prompts)]

    def select_windows(self, max_count: int) -> list[Ids]:
        """Return up to `max_count` evenly spaced windows, or the text itself if it is shorter than WINDOW_LENGTH."""
        window_count = max(1, len(self.text) // WINDOW_LENGTH)
        starts = sorted({i * window_count // max_count * WINDOW_LENGTH for i in range(max_count)})
        return [self.text[start : start + WINDOW_LENGTH] for start in starts]


def measure_throughput(workload: str, worker: Worker, inputs: WorkloadInputs, round_index: int) -> tuple[float, Ids]:
    """Return `worker`'s tokens per second on `workload` in round `round_index`, and its first completion's ids."""

    def time_generation(prompts: list[Ids], token_count: int, temperature: float = 0.0) -> tuple[float, Ids]:
        seconds, completions = worker.call_method(
            "time_generation", prompts=prompts, token_count=token_count, temperature=temperature
        )
        return seconds, completions[0]

    match workload:
        case "decode":
            token_count, (seconds, ids) = 128, time_generation([inputs.get_prompt(round_index)[:1]], 128)
        case "prefill":
            token_count, (seconds, ids) = (
                WINDOW_LENGTH,
                time_generation([inputs.get_passage(round_index, WINDOW_LENGTH)], 1),
            )
        case "batch":
            token_count, (seconds, ids) = (
                16 * 64,
                time_generation([[token] for token in inputs.get_passage(round_index, 16)], 64),
            )
        case "long":  # positions 960 to 1,023, excluding the prefill time
            prompt = inputs.get_passage(round_index, 960)
            prefill_seconds, _ = time_generation([prompt], 1)
            total_seconds, ids = time_generation([prompt], 64)
            token_count, seconds = 63, total_seconds - prefill_seconds
        case "sampled":
            runs = [time_generation([inputs.get_prompt(2 * round_index + i)], 64, 0.8) for i in range(2)]
            token_count, seconds, ids = 2 * 64, sum(seconds for seconds, _ in runs), runs[0][1]
    return token_count / seconds, ids


def count_forward_flops(n_layer: int, n_embd: int, length: int, output_size: int = 0) -> int:
    """Return the FLOPs per token of the blocks' linear layers, causal attention and the output projection."""
    return 2 * (n_layer * (12 * n_embd**2 + length * n_embd) + output_size * n_embd)


def measure_first_token(name: str, model_directory: Path, threads: int) -> dict[str, float | None]:
    """Measure engine `name`'s time to first token from process start, and its peak memory over 16 tokens."""
    if name in registry.MODES:
        mode = registry.MODES[name]
        environment, command = (
            MINIGPT_ENVIRONMENT,
            ["minigpt", "generate", FIRST_PROMPT, "--max-tokens", "16", "--temperature", "0"],
        )
        command += ["--model", str(model_directory), "--backend", mode["backend"], "--precision", mode["precision"]]
        command += ["--threads", str(threads), *(["--speculative"] if mode.get("speculative") else [])]
    else:
        environment, command = (
            "torch",
            ["benchmarks.engines.with_transformers", str(model_directory), FIRST_PROMPT, "16"],
        )
    start = time.perf_counter()
    with launch_python(environment, ["-m", *command], threads) as worker:
        output = b""
        while FIRST_PROMPT.encode().startswith(output.strip()):  # an echo of the prompt is not a token
            if not (chunk := os.read(worker.process.stdout.fileno(), 4096)):
                break
            output += chunk
        seconds = time.perf_counter() - start
        return {"first-token": seconds, "peak memory": worker.wait_for_exit()}

"""The adapter for minigpt, which uses only its public interface."""

import numpy as np

import minigpt
from benchmarks.engines.base import Ids, InferenceEngine, ScoringEngine, TrainingEngine


class HardwareLimits:
    """Measurements of the machine's memory bandwidth (bytes/s) and peak arithmetic rate (FLOP/s)."""

    precision: str

    def measure_bandwidth(self, byte_count: int) -> float:
        from minigpt_kernels.cpu import limits

        return limits.measure_bandwidth(byte_count)

    def measure_peak_flops(self) -> float:
        from minigpt_kernels.cpu import limits

        return limits.measure_peak_throughput(self.precision)


class MinigptEngine(InferenceEngine, ScoringEngine, HardwareLimits):
    package = "minigpt"

    def __init__(self, path: str, threads: int, backend: str, precision: str, speculative: bool = False) -> None:
        self.precision = precision
        # `load` quantises the weights, so no timer includes calibration.
        self.model = minigpt.load(path, backend=backend, precision=precision, speculative=speculative, threads=threads)

    def generate_tokens(self, prompts: list[Ids], token_count: int, temperature: float) -> list[Ids]:
        settings = {"max_tokens": token_count, "temperature": temperature, "seed": 0, "ignore_eos": True}
        if len(prompts) == 1:
            return [self.model.generate(prompts[0], **settings).ids]
        return [completion.ids for completion in self.model.generate_batch(prompts, **settings)]

    def compute_logits(self, ids: Ids) -> np.ndarray:
        return self.model.logits(ids)

    def compute_loss(self, ids: Ids) -> float:
        return -float(self.model.score(ids).mean())

    def encode_text(self, text: str) -> Ids:
        return self.model.tokenizer.encode(text).tolist()

    def decode_ids(self, ids: Ids) -> str:
        return self.model.tokenizer.decode(ids)

    def measure_decode_limit(self) -> float:
        """Return the bandwidth-bound decode rate in tokens per second, counting only the weights."""
        byte_count = int(self.model.bytes_per_token)
        return self.measure_bandwidth(byte_count) / byte_count


class MinigptTrainingEngine(TrainingEngine, HardwareLimits):
    package = "minigpt"

    def __init__(self, threads: int | None, precision: str, batch: int, backend: str = "numba", **sizes: int) -> None:
        super().__init__(sizes["vocab_size"], batch, sizes["n_positions"])
        self.precision = precision
        self.trainer = minigpt.Trainer(
            minigpt.create(minigpt.Config(**sizes), backend=backend, precision=precision, threads=threads)
        )

    def run_training_step(self, batch: np.ndarray) -> float:
        return float(self.trainer.step(batch))

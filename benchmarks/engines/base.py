"""The interfaces of inference, training and scoring engines, and the measurements built on them."""

import math
import time
from abc import ABC, abstractmethod
from importlib import metadata

import numpy as np

Ids = list[int]


class VersionedEngine:
    package: str

    def get_version(self) -> str:
        try:
            return f"{self.package} {metadata.version(self.package)}"
        except metadata.PackageNotFoundError:
            return f"{self.package} (not installed; running from source)"


class InferenceEngine(VersionedEngine, ABC):
    @abstractmethod
    def generate_tokens(self, prompts: list[Ids], token_count: int, temperature: float) -> list[Ids]:
        """Generate `token_count` tokens for a batch of equal-length `prompts`, with no EOS, top-k or prefix cache."""

    @abstractmethod
    def compute_logits(self, ids: Ids) -> np.ndarray:
        """Return the logits at each position of `ids`.  (T,) -> (T, V)"""

    def warm_up_engine(self) -> None:
        """Trigger compilation and first allocations, for the shapes that are timed."""
        self.generate_tokens([[1]], 8, 0.0)
        self.generate_tokens([list(range(12))], 4, 0.8)
        self.generate_tokens([[token] for token in range(16)], 3, 0.0)
        self.generate_tokens([list(range(512))], 1, 0.0)

    def time_generation(self, prompts: list[Ids], token_count: int, temperature: float) -> tuple[float, list[Ids]]:
        """Return the duration of `generate` in seconds, and the generated token ids."""
        start = time.perf_counter()
        completions = self.generate_tokens(prompts, token_count, temperature)
        seconds = time.perf_counter() - start
        lengths = [len(ids) for ids in completions]
        if lengths != [token_count] * len(prompts):
            raise RuntimeError(f"expected {len(prompts)} completions of {token_count} tokens, got lengths {lengths}")
        return seconds, [[int(token) for token in ids] for ids in completions]

    def save_log_probs(self, ids: Ids, path: str) -> None:
        np.save(path, log_softmax(self.compute_logits(ids)))

    def compute_kl(self, ids: Ids, path: str) -> float:
        """Return the mean KL(reference ‖ engine) on `ids`, in nats per token. `path` stores the reference log-probs."""
        reference, logits = np.load(path, mmap_mode="r"), self.compute_logits(ids)
        chunks = [slice(row, row + 4) for row in range(0, len(ids), 4)]
        return math.fsum(sum_kl_divergence(reference[chunk], logits[chunk]) for chunk in chunks) / len(ids)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def sum_kl_divergence(log_p: np.ndarray, logits: np.ndarray) -> float:
    """Return Σ p (`log_p` − log q) over all rows, with q = softmax(`logits`). Rounding error is about ±1e-7 per row."""
    return float((np.exp(log_p) * (log_p - log_softmax(logits))).sum())


class TrainingEngine(VersionedEngine, ABC):
    """A model and its optimiser, trained on one batch of random tokens."""

    def __init__(self, vocab_size: int, batch_size: int, context_length: int) -> None:
        self.batch = np.random.default_rng(0).integers(vocab_size, size=(batch_size, context_length + 1))

    @abstractmethod
    def run_training_step(self, batch: np.ndarray) -> float:
        """Run one AdamW step on `batch` with gradient clipping, and return the loss before the update."""

    def warm_up_engine(self) -> None:
        self.run_training_step(self.batch)

    def time_steps(self, min_seconds: float) -> tuple[float, float]:
        """Train for at least `min_seconds` and one step. Return tokens per second and the last loss."""
        start, step_count, seconds = time.perf_counter(), 0, 0.0
        while step_count == 0 or seconds < min_seconds:
            loss = self.run_training_step(self.batch)
            step_count, seconds = step_count + 1, time.perf_counter() - start
        if not math.isfinite(loss):
            raise RuntimeError(f"the loss is {loss} after {step_count} steps; expected a finite value")
        return step_count * self.batch[:, 1:].size / seconds, loss


class ScoringEngine(ABC):
    @abstractmethod
    def compute_loss(self, ids: Ids) -> float:
        """Return the mean negative log-probability of `ids[1:]`."""

    def time_loss(self, ids: Ids) -> tuple[float, float]:
        """Return the throughput of `compute_loss(ids)` in tokens per second, and the loss."""
        start = time.perf_counter()
        loss = self.compute_loss(ids)
        return (len(ids) - 1) / (time.perf_counter() - start), loss

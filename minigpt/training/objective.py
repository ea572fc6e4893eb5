"""The interface between the training loop and a task. Pre-training and each fine-tuning stage are subclasses."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from minigpt.api import Model
from minigpt.ops.randomness import derive_key
from minigpt.training.trainer import Trainer

Metrics = dict[str, Any]


class Objective(ABC):
    """A training task. For exact resumption, subclasses use only `create_rng` and store mutable state in `state`."""

    panels: tuple[tuple[str, ...], ...] = (("loss", "val_loss"),)  # plotted; the bar shows each panel's first metric

    def __init__(self, model: Model, data_id: str) -> None:
        self.model = model
        self.data_id = data_id  # a digest of the data, which must be the same when the run is resumed
        self.state: dict[str, Any] = {}  # saved as JSON with each checkpoint

    def bind_trainer(self, trainer: Trainer) -> None:  # noqa: B027
        """Register non-model parameters with `trainer.add_parameter_group`. The loop calls this method first."""

    def restore_state(self, state: dict[str, Any]) -> None:
        """Restore `state` from a checkpoint. In a resumed run, the loop calls this after `bind_trainer`."""
        self.state = state

    @abstractmethod
    def run_step(self, trainer: Trainer, number: int) -> Metrics:
        """Run training step `number` with `trainer`, and return its metrics, including the token count "tokens"."""

    def compute_validation_metrics(self, trainer: Trainer) -> Metrics:
        """Compute metrics on the validation set. Every rank calls this."""
        return {}

    def get_selection_metric(self, evaluation: Metrics) -> float | None:
        """Return the metric in `evaluation` whose minimum selects the best checkpoint."""
        return evaluation.get("val_loss")

    def generate_progress_sample(self) -> str | None:
        """Generate a text sample. It is saved in the model directory, so it must not contain training data."""
        return None

    def save_model(self, directory: Path) -> None:
        """Write the trained model's inference files to `directory`."""
        self.model.save(directory)


def create_rng(*labels: int) -> np.random.Generator:
    """Create a random number generator seeded only by `labels`, such as the run's seed and the step number."""
    return np.random.default_rng(derive_key(*labels))


def create_unquantised_view(model: Model) -> Model:
    """Return a full-precision view of `model` that shares its weights. bfloat16 would recalibrate after each update."""
    return Model(
        model.ops,
        model.config,
        model.weights,
        model.tokenizer,
        model.precision_config.weight_dtype.name,
        generation_config=model.generation_config,
    )

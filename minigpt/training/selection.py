"""Best-model selection and early stopping: tracks the evaluation with the lowest validation loss."""

import math
from typing import Any

from minigpt.training.objective import Metrics

MAX_EVALUATIONS_SINCE_BEST = 3  # a single higher validation loss may be noise


class ModelSelector:
    """Tracks the best evaluation. `state` is a checkpoint's metadata, or empty for a new run."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.best_metrics: Metrics = state.get("best", {})
        self.initial_loss: float | None = state.get("initial_loss")  # at step 0, which is not saved
        self.lowest_loss: float = state.get("lowest_badness", math.inf)
        self.evaluations_since_best: int = state.get("evaluations_since_best", 0)

    def record_evaluation(self, metrics: Metrics, loss: float) -> None:
        if loss < self.lowest_loss:
            self.lowest_loss, self.evaluations_since_best = loss, 0
            names = [name for name in metrics if name.startswith(("step", "val_"))]
            self.best_metrics = {f"best_{name}": metrics[name] for name in names}
        else:
            self.evaluations_since_best += 1

    @property
    def best_step(self) -> int | None:
        return self.best_metrics.get("best_step")

    @property
    def should_stop(self) -> bool:
        return self.evaluations_since_best >= MAX_EVALUATIONS_SINCE_BEST

    def get_state(self) -> dict[str, Any]:
        return {
            "best": self.best_metrics,
            "initial_loss": self.initial_loss,
            "lowest_badness": self.lowest_loss,
            "evaluations_since_best": self.evaluations_since_best,
        }

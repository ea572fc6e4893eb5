"""A run's output directory. Each checkpoint is one atomic commit of these files:

    config.json, model.safetensors, tokenizer files    the model that `--model DIRECTORY` loads
    state-500.safetensors                              AdamW's moments and the run's settings, at step 500
    best/                                              the model with the lowest validation loss

The top-level model is the latest one. With early stopping it is instead a copy of best/ while the validation loss is
above its minimum, and the state file then stores the latest weights.
"""

import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from minigpt.errors import MiniGPTError
from minigpt.training.config import TrainingConfig
from minigpt.training.errors import wrap_errors
from minigpt.training.locking import UNSAVED_MARKER, lock_output_directory
from minigpt.training.objective import Metrics, Objective
from minigpt.training.process_group import ProcessGroup, init_process_group
from minigpt.training.selection import ModelSelector
from minigpt.training.state_file import STATE_PATTERN, find_state, restore_trainer, write_state
from minigpt.training.trainer import Trainer
from minigpt_weights.atomic import replace_files
from minigpt_weights.files import WEIGHTS

BEST, METRICS, PLOT = "best", "metrics.jsonl", "loss.png"


class RunDirectory:
    """A run's output directory, created by `open_run`. Every rank reads it; only rank 0 writes."""

    def __init__(self, path: Path, process_group: ProcessGroup, resume: bool) -> None:
        self.path, self.process_group = path, process_group
        self._state_path: Path | None = None
        self._state: dict[str, Any] = {}
        if resume:
            self._state_path, self._state = find_state(path)
        self.saved_config: dict[str, Any] | None = self._state.get("plan")
        self.selector = ModelSelector(self._state)
        self.model_step: int | None = self._state.get("model_step")  # the step of the top-level model

    def restore_checkpoint(self, objective: Objective, trainer: Trainer) -> Metrics:
        """Restore `trainer` and `objective` from the checkpoint in `self.path`, and return the last step's metrics."""
        state = self._state
        if self._state_path:
            if state["data_id"] != objective.data_id:
                raise MiniGPTError(
                    f"the data is not what {self.path} was trained on (their digests differ): to train on new data, "
                    f"use --model {self.path} and a new --out"
                )
            restore_trainer(self._state_path, state, trainer)
            objective.restore_state(state["objective"])
        if self.process_group.is_main_process:
            with wrap_errors(f"cannot write in {self.path}"), (self.path / METRICS).open("ab") as file:
                file.truncate(min(file.tell(), state.get("metrics_bytes", 0)))  # later steps will be repeated
        return dict(state.get("metrics", {"step": 0}))

    def save_checkpoint(self, objective: Objective, trainer: Trainer, config: TrainingConfig, metrics: Metrics) -> None:
        step, selector = metrics["step"], self.selector
        squared_norms = (trainer.ops.squared_norm(group.values) for group in trainer.parameter_groups.values())
        if not all(map(math.isfinite, squared_norms)):
            raise MiniGPTError(
                f"checkpoint not saved: parameters contain NaN or infinity at step {step}; "
                f"lower --learning-rate (currently {config.learning_rate:g})"
            )
        has_best = (self.path / BEST / WEIGHTS).exists()
        use_best = config.early_stopping and selector.evaluations_since_best > 0 and has_best
        self.model_step = selector.best_step if use_best else step

        with wrap_errors(f"cannot save step {step} in {self.path}, where any earlier checkpoint is intact"):
            state = selector.get_state() | {
                "plan": asdict(config),
                "data_id": objective.data_id,
                "objective": objective.state,
                "metrics": metrics,
                "metrics_bytes": (self.path / METRICS).stat().st_size,
                "model_step": self.model_step,
            }
            with replace_files(self.path, obsolete=[STATE_PATTERN, UNSAVED_MARKER]) as staging:
                if use_best:
                    _copy_files(self.path / BEST, staging)
                else:
                    objective.save_model(staging)
                if selector.best_step == step:
                    _copy_files(staging, staging / BEST)
                write_state(staging, step, trainer, state, include_weights=use_best)


@contextmanager
def open_run(out: str | Path, resume: bool = False) -> Iterator[RunDirectory]:
    """Initialise the process group and lock the directory `out`, which must contain a checkpoint if `resume`."""
    if not isinstance(resume, bool):
        raise MiniGPTError(f"resume must be true or false, not {resume!r}")
    path = Path(out).expanduser()
    with init_process_group() as process_group, ExitStack() as stack:
        if process_group.is_main_process:
            stack.enter_context(lock_output_directory(path, resume))
        else:
            log = logging.getLogger("minigpt")
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        process_group.all_gather(None)  # a barrier: no rank reads the directory before rank 0 holds the lock
        yield RunDirectory(path, process_group, resume)


def _copy_files(source: Path, destination: Path) -> None:
    destination.mkdir(exist_ok=True)
    for path in source.glob("[!.]*"):
        if path.is_file():
            shutil.copy(path, destination)

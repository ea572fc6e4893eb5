"""The training loop of every task: optimisation steps, with periodic evaluations, samples and checkpoints."""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from minigpt.backend import Backend, get_backend
from minigpt.errors import MiniGPTError
from minigpt.precision import get_training_dtype
from minigpt.training.checkpoint import BEST, RunDirectory
from minigpt.training.config import TrainingConfig
from minigpt.training.monitor import Monitor
from minigpt.training.objective import Metrics, Objective
from minigpt.training.process_group import ProcessGroup
from minigpt.training.trainer import Trainer
from minigpt.validation import validate_integer

log = logging.getLogger("minigpt")

CHECKPOINT_INTERVAL_SECONDS = 600


def run_training_loop(objective: Objective, config: TrainingConfig, run: RunDirectory) -> Metrics:
    """Optimise `objective` for `config.steps` steps, or until early stopping. A resumed `run` loads its checkpoint.

    Returns the last step's metrics, on rank 0 only. On SIGINT, finishes the step, saves a checkpoint and raises
    KeyboardInterrupt.
    """
    process_group, selector = run.process_group, run.selector
    trainer = Trainer(
        objective.model,
        config.learning_rate,
        config.betas,
        config.weight_decay,
        config.clip,
        seed=config.seed,
        freeze=config.freeze,
        process_group=process_group,
    )
    objective.bind_trainer(trainer)
    metrics = run.restore_checkpoint(objective, trainer)
    step, last_step = metrics["step"], min(config.steps, config.stop_at or config.steps)
    if step >= last_step or (config.early_stopping and selector.should_stop):
        log.info("%s has already stopped at step %d: pass a higher --steps to continue", run.path, step)
        return _summarise_run(run, metrics)

    with Monitor(run, objective.panels, step, config.steps) as monitor, _defer_interrupt() as interrupt:
        if step == 0:
            metrics |= _run_evaluation(objective, trainer)
            selector.initial_loss = objective.get_selection_metric(metrics)
            monitor.record_metrics(metrics)
        saved_at, should_stop = time.monotonic(), False
        while not should_stop:
            step, started_at = step + 1, time.perf_counter()
            trainer.learning_rate = config.get_learning_rate(step)
            metrics = {"step": step} | objective.run_step(trainer, step)
            metrics |= {"learning_rate": trainer.learning_rate, "grad_norm": trainer.grad_norm}
            metrics["seconds"] = time.perf_counter() - started_at

            is_evaluation_step = step % config.eval_every == 0 or step == config.steps
            if is_evaluation_step:
                metrics |= _run_evaluation(objective, trainer)
                if (loss := objective.get_selection_metric(metrics)) is not None:
                    selector.record_evaluation(metrics, loss)
            monitor.record_metrics(metrics)
            is_overfitting = config.early_stopping and selector.should_stop
            should_stop = any(process_group.all_gather(step == last_step or is_overfitting or interrupt.is_set()))
            is_overdue = time.monotonic() - saved_at > CHECKPOINT_INTERVAL_SECONDS
            if process_group.is_main_process and (is_evaluation_step or should_stop or is_overdue):
                run.save_checkpoint(objective, trainer, config, metrics)
                saved_at = time.monotonic()
                monitor.refresh_stale_plot()
    is_interrupted = any(process_group.all_gather(interrupt.is_set()))  # also a barrier, until rank 0 has saved

    _log_outcome(run, config, step)
    if is_interrupted:
        raise KeyboardInterrupt
    return _summarise_run(run, metrics)


def select_training_backend(
    choice: str | Backend, precision: str, threads: int | None, process_group: ProcessGroup
) -> Backend:
    """Return the backend for `choice` and `precision`. If `threads` is None, the local ranks partition the cores."""
    get_training_dtype(precision)  # rejects an inference-only precision
    ops = get_backend(choice, precision)
    if threads is None:
        process_group.partition_cores(ops)
    else:
        ops.set_threads(validate_integer("threads", threads, minimum=1))
    return ops


def _log_outcome(run: RunDirectory, config: TrainingConfig, step: int) -> None:
    selector = run.selector
    if step < config.steps and not (config.early_stopping and selector.should_stop):
        log.info("paused at step %d of %d and saved in %s: continue with --resume", step, config.steps, run.path)
        return
    if step < config.steps:
        log.info("stopped early at step %d: the validation loss was lowest at step %d", step, selector.best_step)
    if selector.initial_loss is not None and selector.lowest_loss > selector.initial_loss:
        log.warning(
            f"the validation loss was {selector.initial_loss:.3f} before training, and at best "
            f"{selector.lowest_loss:.3f} after it: lower --learning-rate, or use more data"
        )
    elif selector.evaluations_since_best and not config.early_stopping:
        log.warning("the validation loss was lowest at step %d: that model is %s", selector.best_step, run.path / BEST)


def _summarise_run(run: RunDirectory, metrics: Metrics) -> Metrics:
    if not run.process_group.is_main_process:
        return {}
    return metrics | run.selector.best_metrics | {"model_step": run.model_step or metrics["step"]}


def _run_evaluation(objective: Objective, trainer: Trainer) -> Metrics:
    evaluation = objective.compute_validation_metrics(trainer)
    for name, value in evaluation.items():
        if not math.isfinite(value):
            raise MiniGPTError(
                f"checkpoint not saved: {name} is {value}; lower --learning-rate (currently {trainer.learning_rate:g})"
            )
    sample = objective.generate_progress_sample() if trainer.process_group.is_main_process else None
    return evaluation if sample is None else evaluation | {"sample": sample}


@contextmanager
def _defer_interrupt() -> Iterator[threading.Event]:
    """Set the yielded event on the first SIGINT or SIGTERM, and raise KeyboardInterrupt on the second."""
    interrupt = threading.Event()

    def handle_signal(*_: object) -> None:
        if interrupt.is_set():
            raise KeyboardInterrupt
        interrupt.set()

    in_main_thread = threading.current_thread() is threading.main_thread()  # only it may handle signals
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous_handlers = {signal_number: signal.signal(signal_number, handle_signal) for signal_number in signal_numbers}
    try:
        yield interrupt
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)

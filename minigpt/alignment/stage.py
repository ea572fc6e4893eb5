"""The base classes of the post-training stages: configuration, data splits, batching, and the entry point."""

import json
import logging
import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import indent
from typing import Annotated, Any, ClassVar

import xxhash
from pydantic import AfterValidator, Field

from minigpt.alignment.models import load_initial_model
from minigpt.alignment.records import Data, Parser, Record, read_records, wrap_record_errors
from minigpt.api import Model
from minigpt.defaults import DEFAULT_MODEL
from minigpt.errors import MiniGPTError
from minigpt.loading import read_config
from minigpt.model.context import ForwardContext
from minigpt.ops.backend import Backend
from minigpt.training.checkpoint import open_run
from minigpt.training.config import TrainingConfig
from minigpt.training.loop import run_training_loop, select_training_backend
from minigpt.training.memory import check_memory
from minigpt.training.objective import Metrics, Objective, create_rng
from minigpt.training.settings import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from minigpt.training.trainer import Trainer

log = logging.getLogger("minigpt")

MAX_VALIDATION_RECORDS = 256  # limits `holdout`, since every evaluation runs on all of them
MIN_DEFAULT_STEPS = 30  # a small data set gets more epochs, unless `epochs` or `steps` is set
REFERENCE_DIGEST_KEY = "start"  # its name in checkpoints


def _make_path_absolute(name: str) -> str:
    """Return the absolute path if `name` exists, so that resuming is independent of the cwd. A hub id is unchanged."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name


PathOrName = Annotated[str, AfterValidator(_make_path_absolute)]
EpochCount = Annotated[PositiveFloat, Field(lt=1e9)]


@dataclass(frozen=True)
class FineTuningConfig(TrainingConfig):
    model: PathOrName = DEFAULT_MODEL
    warmup: NonNegativeInt = 10
    weight_decay: NonNegativeFloat = 0.0
    eval_every: PositiveInt = 100

    data: PathOrName | None = None
    validation: PathOrName | None = None  # a file to evaluate on, instead of the fraction `holdout` of the data
    holdout: Fraction = 0.1
    batch: PositiveInt = 16  # records per step
    epochs: EpochCount | None = 1.0  # determines `steps`, unless that is set

    FIXED = (*TrainingConfig.FIXED, "holdout")


class Stage[Item](Objective):
    """A post-training stage. A subclass defines record parsing, encoding as an `Item`, and the training step."""

    config_type: ClassVar[type[FineTuningConfig]]
    parse_record: ClassVar[Parser]
    drop_reason: ClassVar[str]  # why `encode_record` returns None; "{context}" is replaced with the context length

    def __init__(
        self, model: Model, config: FineTuningConfig, records: list[Record], validation_records: list[Record] | None
    ) -> None:
        all_records = records + (validation_records or [])
        contents = json.dumps([(record.prompt, record.completions) for record in all_records])
        super().__init__(model, xxhash.xxh3_128_hexdigest(contents.encode()))
        self.config = config
        self.truncated_count = 0
        self.empty_prompt_count = sum(not record.prompt for record in records)
        self.latest_sample: str | None = None
        self.train_items = self._encode_records(records)
        self.validation_items = self._encode_records(validation_records or [])
        self.dropped_count = len(all_records) - len(self.train_items) - len(self.validation_items)
        if not self.train_items:
            raise MiniGPTError(f"no record is usable: {self._format_drop_reason()}")
        if validation_records and not self.validation_items:
            raise MiniGPTError(f"no validation record is usable: {self._format_drop_reason()}")
        if validation_records is None:
            shuffled = [self.train_items[index] for index in create_rng(0).permutation(len(self.train_items))]
            validation_count = min(int(len(shuffled) * config.holdout), MAX_VALIDATION_RECORDS)
            self.validation_items, self.train_items = shuffled[:validation_count], shuffled[validation_count:]

    @abstractmethod
    def encode_record(self, record: Record) -> Item | None:
        """Tokenize `record`, or return None to drop it."""

    def get_batch(self, step: int, batch_size: int) -> list[Item]:
        """Return `batch_size` training items for the 1-based `step`. The items are reshuffled every epoch."""
        item_count = len(self.train_items)
        positions = [divmod(offset, item_count) for offset in range((step - 1) * batch_size, step * batch_size)]
        epochs = {epoch for epoch, _ in positions}
        permutations = {epoch: create_rng(self.config.seed, epoch, 0).permutation(item_count) for epoch in epochs}
        return [self.train_items[permutations[epoch][index]] for epoch, index in positions]

    def load_reference_model(self) -> Model:
        """Load a frozen copy of the initial model, and record its digest so that `restore` can detect a change."""
        model = load_initial_model(self.config.model, self.model.ops, self.model.precision)
        self.state[REFERENCE_DIGEST_KEY] = xxhash.xxh3_128_hexdigest(model.ops.to_numpy(model.weights.flat).data)
        return model

    def restore_state(self, state: dict[str, Any]) -> None:
        if state.get(REFERENCE_DIGEST_KEY) != self.state.get(REFERENCE_DIGEST_KEY):
            raise MiniGPTError(f"cannot resume: the reference model {self.config.model} has changed since step 0")
        super().restore_state(state)

    def create_sample_text(self) -> str | None:
        """Generate a text sample for progress reporting. It may contain training data."""
        return None

    def generate_progress_sample(self) -> None:
        """Log the sample instead of returning it, so that training data is not saved in the output directory."""
        self.latest_sample = self.create_sample_text()
        if self.latest_sample is not None:
            log.info("%s", indent(self.latest_sample.strip(), "    "))

    def get_summary(self) -> Metrics:
        return {
            **({} if self.latest_sample is None else {"sample": self.latest_sample}),
            "records": len(self.train_items),
            "held_out": len(self.validation_items),
            "dropped": self.dropped_count,
            "cut": self.truncated_count,
        }

    def log_setup(self) -> None:
        """Log the model's size and the record counts, and warn about dropped and truncated records."""
        model, context_length = self.model, self.model.config.n_positions
        log.info(f"model: {model.n_parameters:,} parameters, {model.precision} on {model.ops.name}")
        log.info(f"data: {len(self.train_items):,} training records, {len(self.validation_items):,} validation records")
        if self.config.holdout and not self.validation_items:
            log.warning("too few records for a validation split, so no metric is on unseen data: add --validation FILE")
        if self.empty_prompt_count:
            log.warning(f"{self.empty_prompt_count:,} of the records have no prompt, instruction or messages")
        if self.dropped_count:
            log.warning(f"dropped {self.dropped_count:,} of the records: {self._format_drop_reason()}")
        if self.truncated_count:
            log.warning(f"truncated {self.truncated_count:,} of the records to the {context_length:,}-token context")

    def _format_drop_reason(self) -> str:
        return self.drop_reason.format(context=f"the context of {self.model.config.n_positions:,} tokens")

    def _encode_records(self, records: list[Record]) -> list[Item]:
        items = []
        for record in records:
            with wrap_record_errors(record.location):
                items.append(self.encode_record(record))
        return [item for item in items if item is not None]


class SupervisedStage[Item](Stage[Item]):
    """A stage that trains on a fixed data set, with one update per batch."""

    @abstractmethod
    def compute_loss(self, trainer: Trainer, ctx: ForwardContext, items: list[Item], /) -> Metrics:
        """Return the loss and other metrics on `items`. If `ctx.requires_grad`, also accumulate the gradient."""

    def run_step(self, trainer: Trainer, step: int) -> Metrics:
        items = self.get_batch(step, min(self.config.batch, len(self.train_items)))
        metrics = self.compute_loss(trainer, self.model.create_training_context(requires_grad=True), items)
        trainer.apply_gradients()
        return metrics

    def compute_validation_metrics(self, trainer: Trainer) -> Metrics:
        if not self.validation_items:
            return {}
        metrics = self.compute_loss(trainer, self.model.create_training_context(), self.validation_items)
        return {f"val_{name}": value for name, value in metrics.items() if name != "tokens"}


def run_stage(
    stage_type: type[Stage[Any]],
    data: Data | None,
    out: str | Path,
    stage_kwargs: dict[str, Any],
    *,
    resume: bool = False,
    backend: str | Backend = "auto",
    threads: int | None = None,
    validation: Data | None = None,
    **options: Any,
) -> Metrics:
    """Validate the options and `data`, then load the model and train. `stage_kwargs` are passed to `stage_type`."""
    paths = {name: path for name, path in [("data", data), ("validation", validation)] if isinstance(path, str | Path)}
    overrides = {name for name, value in options.items() if value is not None}
    with open_run(out, resume) as run_directory:
        process_group = run_directory.process_group
        config = stage_type.config_type.resolve_config(options | paths, run_directory.saved_config)
        data = config.data if data is None else data
        validation = config.validation if validation is None else validation
        if data is None:
            raise MiniGPTError("data is required: pass the path of the training file")
        records = read_records(data, stage_type.parse_record)
        validation_records = None if validation is None else read_records(validation, stage_type.parse_record)

        ops = select_training_backend(backend, config.precision, threads, process_group)
        source = run_directory.path if resume else config.model
        model_config, process_count = read_config(source), process_group.count_local_processes()
        context_length = model_config.n_positions
        check_memory(ops, model_config, config.precision, config.batch, context_length, process_count, config.freeze)
        model = load_initial_model(source, ops, config.precision)
        stage = stage_type(model, config, records, validation_records, **stage_kwargs)
        if config.epochs and "steps" not in overrides and ("epochs" in overrides or not resume):
            steps = math.ceil(config.epochs * max(len(stage.train_items) / config.batch, 1))
            config = replace(config, steps=steps if "epochs" in overrides else max(steps, MIN_DEFAULT_STEPS))
        if "warmup" not in overrides and not resume:
            config = config.limit_warmup()
        stage.log_setup()
        metrics = run_training_loop(stage, config, run_directory)
        return metrics | stage.get_summary() if process_group.is_main_process else {}

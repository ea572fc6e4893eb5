"""`minigpt train`: prepare the corpus, the tokenizer and the model, then run the training loop."""

import logging
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import Any, get_type_hints

import minigpt_weights
from minigpt.errors import MiniGPTError, reraise_as_minigpt_error
from minigpt.loading import create, load, read_config
from minigpt.model.config import GPT2_FIELDS, Config, set_added_fields
from minigpt.ops.backend import Backend
from minigpt.tokenizer import CharTokenizer, Tokenizer, load_tokenizer, train_bpe
from minigpt.training.checkpoint import open_run
from minigpt.training.config import check_setting_unchanged
from minigpt.training.corpus import Corpus
from minigpt.training.loop import run_training_loop, select_training_backend
from minigpt.training.memory import check_memory
from minigpt.training.next_token import NextTokenObjective
from minigpt.training.objective import Metrics
from minigpt.training.pretraining_config import FINE_TUNING_CONTEXT, PretrainingConfig
from minigpt.training.settings import validate_json_value

log = logging.getLogger("minigpt")

MAX_BPE_CHARACTERS = 2**25  # more text would hardly change the merges


def train_on_text(
    files: Any,
    out: str | Path,
    *,
    resume: bool = False,
    backend: str | Backend = "auto",
    threads: int | None = None,
    **options: Any,
) -> Metrics:
    """Train a new model on the text or token files in `files`, or fine-tune `model=...`.

    `options` are the fields of PretrainingConfig, and any fields that the user has added to the model's Config.
    """
    options, config_fields = _split_options(options)
    with open_run(out, resume) as run:
        settings = PretrainingConfig.resolve_config(options | {"files": files or None}, run.saved_config)
        ops = select_training_backend(backend, settings.precision, threads, run.process_group)
        corpus = Corpus(settings.files, settings.corpus_version)
        source = run.path if resume else settings.model
        if source is None:
            if corpus.id_files:
                if options.get("tokenizer") is not None and settings.tokenizer != "gpt2":
                    raise MiniGPTError(
                        f"--tokenizer {settings.tokenizer} needs text, but {next(iter(corpus.id_files))} holds token "
                        "ids: use --tokenizer gpt2, or a --model with the tokenizer that wrote them"
                    )
                log.info("reading the token ids as those of GPT-2's tokenizer")
                settings = replace(settings, tokenizer="gpt2")
            tokenizer = _create_tokenizer(settings, corpus, ops)
            assert settings.context is not None
            sizes = tokenizer.vocab_size, settings.context, settings.width, settings.layers, settings.heads
            config = Config(*sizes, **config_fields)
        else:
            config = read_config(source)
            if resume:
                for name, value in config_fields.items():
                    check_setting_unchanged(name, _validate_config_field(name, getattr(config, name)), value)
            config = set_added_fields(config, config_fields)
        context = settings.context or min(FINE_TUNING_CONTEXT, config.n_positions)
        if context > config.n_positions:
            raise MiniGPTError(f"--context is {context:,}, but {source} allows at most {config.n_positions:,} tokens")
        row_count = settings.batch * settings.accumulate
        process_count = run.process_group.count_local_processes()
        check_memory(ops, config, settings.precision, row_count, context, process_count, settings.freeze)

        if source is None:
            init_std = settings.effective_init_std
            model = create(config, ops, settings.precision, settings.seed, tokenizer, init_std=init_std)
        else:
            model = load(source, ops, settings.precision, quantise=False, config_fields=config_fields)
        model.config = replace(model.config, dropout=settings.dropout)
        tokens = corpus.load_tokens(model.tokenizer, config.vocab_size, settings.special)
        objective = NextTokenObjective(model, corpus.digest, tokens, settings, context)
        steps_per_epoch = len(objective.training_set) / (row_count * context)
        if not resume:
            settings = settings.scale_default_schedule(options, steps_per_epoch)
        _log_summary(objective, settings, settings.steps / steps_per_epoch)
        return run_training_loop(objective, settings, run)


def _split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split `options` into training settings and the values of user-defined Config fields."""
    added_names = {field.name for field in fields(Config)} - set(GPT2_FIELDS)
    added_names -= {field.name for field in fields(PretrainingConfig)}
    config_fields = {
        name: _validate_config_field(name, options[name]) for name in added_names if options.get(name) is not None
    }
    return {name: value for name, value in options.items() if name not in added_names}, config_fields


def _validate_config_field(name: str, value: Any) -> Any:
    return validate_json_value(name, get_type_hints(Config)[name], value)


def _create_tokenizer(settings: PretrainingConfig, corpus: Corpus, ops: Backend) -> Tokenizer:
    if settings.tokenizer == "char":
        return CharTokenizer.from_text(chain(corpus.iter_text_chunks(), [corpus.declared_characters]))
    if settings.tokenizer == "bpe":
        return train_bpe(corpus.iter_text_chunks(MAX_BPE_CHARACTERS), settings.vocab, ops)
    with reraise_as_minigpt_error(minigpt_weights.WeightsError, OSError):
        tokenizer = load_tokenizer(minigpt_weights.locate("hf://gpt2", weights=False), ops)
    if tokenizer is None:
        raise MiniGPTError("the model gpt2 has no tokenizer files")
    return tokenizer


def _log_summary(objective: NextTokenObjective, settings: PretrainingConfig, epoch_count: float) -> None:
    model, limit = objective.model, "up to " if settings.early_stopping else ""
    log.info(f"model: {model.n_parameters:,} parameters, {model.precision} on {model.ops.name}")
    log.info(f"text: {len(objective.training_set):,} training tokens; {len(objective.validation_set):,} held out")
    log.info(f"schedule: {limit}{settings.steps:,} steps, or {epoch_count:.3g} epochs")

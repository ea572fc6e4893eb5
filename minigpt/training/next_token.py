"""The objective of pre-training and of fine-tuning: next-token prediction on random windows of the corpus."""

import math

import numpy as np

from minigpt.api import Model
from minigpt.errors import MiniGPTError
from minigpt.model.batch import split_range
from minigpt.model.loss import compute_log_probs, create_next_token_examples
from minigpt.ops.arrays import Array
from minigpt.tokenizer import Tokenizer
from minigpt.training.corpus import TokenDataset
from minigpt.training.objective import Metrics, Objective, create_rng, create_unquantised_view
from minigpt.training.pretraining_config import PretrainingConfig
from minigpt.training.split import split_tokens
from minigpt.training.trainer import Trainer

SAMPLE_CHARACTERS = 240


class NextTokenObjective(Objective):
    """Next-token prediction on the training split. The end of each file is held out as the validation split."""

    def __init__(
        self, model: Model, data_id: str, tokens: TokenDataset, config: PretrainingConfig, context: int
    ) -> None:
        super().__init__(model, data_id)
        self.config, self.context = config, context
        self.training_set, self.validation_set = split_tokens(tokens, config.holdout, config.corpus_version)
        if len(self.training_set) <= context:
            raise MiniGPTError(
                f"the text has {len(tokens):,} tokens, {len(self.training_set):,} of them for training, but a context "
                f"of {context:,} needs at least {context + 1:,}: use more text, or lower --context"
            )
        if config.holdout and len(self.validation_set) < 2:
            raise MiniGPTError(
                f"only {len(self.validation_set)} of {len(tokens):,} tokens would be held out: raise --holdout, or "
                "use 0"
            )
        self._prompt_ids = _encode_prompt(model.tokenizer, config.prompt) if model.tokenizer else []

    def run_step(self, trainer: Trainer, number: int) -> Metrics:
        config = self.config
        row_count = config.batch * config.accumulate
        starts = create_rng(config.seed, number, 0).integers(len(self.training_set) - self.context, size=row_count)
        batch = self.training_set.read_windows(starts, self.context + 1)
        loss = trainer.step(*(batch[rows] for rows in split_range(row_count, config.batch)))
        return {"loss": loss, "tokens": row_count * self.context}

    def compute_validation_metrics(self, trainer: Trainer) -> Metrics:
        if not self.config.holdout:
            return {}
        starts, length = self._select_validation_windows()
        local_starts, total_loss = starts[trainer.process_group.get_shard(len(starts))], 0.0
        ctx = self.model.create_training_context()
        for rows in split_range(len(local_starts), ctx.ops.tokens_per_pass // length):
            ids = self.model.validate_training_batch(self.validation_set.read_windows(local_starts[rows], length + 1))
            total_loss -= float(compute_log_probs(ctx, trainer.params, create_next_token_examples(ids)).sum())
        return {"val_loss": trainer.process_group.all_reduce_scalar(total_loss) / (len(starts) * length)}

    def generate_progress_sample(self) -> str | None:
        """Generate from `config.prompt`, never from corpus text: the sample is saved in the model directory."""
        tokenizer = self.model.tokenizer
        if tokenizer is None:
            return None
        ids = self.training_set.read_windows([0], min(len(self.training_set), SAMPLE_CHARACTERS))[0]
        max_tokens = max(SAMPLE_CHARACTERS * len(ids) // len(tokenizer.decode(ids)), 1)
        model = create_unquantised_view(self.model)
        completion = model.generate(self._prompt_ids, max_tokens, seed=self.config.seed, truncate=True)
        return self.config.prompt + tokenizer.decode(completion.ids)

    def _select_validation_windows(self) -> tuple[Array, int]:
        """Return the start offsets and length of evenly spaced validation windows, identical at every evaluation."""
        target_count = len(self.validation_set) - 1
        length = min(self.context, target_count)
        window_count = math.ceil(target_count / length)
        if window_count * length <= self.config.eval_tokens and self.config.corpus_version > 1:  # cover every target
            return np.linspace(0, target_count - length, window_count).round().astype(np.int64), length
        window_count = max(min(target_count, self.config.eval_tokens) // length, 1)
        return np.arange(window_count) * (target_count // window_count), length


def _encode_prompt(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """Encode `prompt`. An empty prompt encodes as a newline, or token 0 if the vocabulary has no newline."""
    try:
        return list(tokenizer.encode(prompt or "\n").tolist())
    except MiniGPTError:
        if prompt:
            raise
        return [0]

"""Stage 2, the reward model: learns a scalar score for completions from human preferences.

It is a GPT with a scalar head instead of the language-model head. The head is evaluated at the last token, the only
one that attends to the entire completion.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from minigpt.alignment.format import encode_text, get_tokenizer, has_builtin_template
from minigpt.alignment.models import create_scalar_head, encode_prompt
from minigpt.alignment.records import Data, Prompt, Record, parse_prompt_record, parse_ranking, to_text
from minigpt.alignment.stage import FineTuningConfig, SupervisedStage, run_stage
from minigpt.alignment.template import encode_end_of_turn
from minigpt.api import Model
from minigpt.errors import MiniGPTError
from minigpt.loading import load
from minigpt.model.batch import compute_spans, partition_passes
from minigpt.model.context import ForwardContext
from minigpt.model.loss import Example, count_tokens, run_heads
from minigpt.ops.arrays import Array
from minigpt.ops.backend import Backend
from minigpt.training.objective import Metrics
from minigpt.training.trainer import Trainer
from minigpt_weights.atomic import read_files
from minigpt_weights.files import MODEL_PATTERNS

HEAD_FILE = "reward.safetensors"
NORMALISATION_RECORD_COUNT = 64  # the rewards' mean and standard deviation are estimated on this many records

type RewardsBackward = Callable[[Array], None]  # accumulates the parameters' gradients, given d_rewards


def bradley_terry_loss(rewards: Array) -> tuple[float, Array]:
    """Return the mean of -log σ(r_chosen - r_rejected) over all pairs of `rewards`, best first, and its gradient."""
    chosen, rejected = np.triu_indices(len(rewards), k=1)
    margins = rewards[chosen] - rewards[rejected]
    misorder_probabilities = np.exp(-np.logaddexp(0, margins))  # σ(-margin)
    d_rewards = np.bincount(rejected, misorder_probabilities, len(rewards))
    d_rewards -= np.bincount(chosen, misorder_probabilities, len(rewards))
    return float(np.logaddexp(0, -margins).mean()), d_rewards / len(margins)


class RewardModel:
    """A callable (prompt, completion) -> reward, normalised to mean 0 and standard deviation 1 on the training data."""

    def __init__(self, model: Model) -> None:
        self.model, self.head, self.params = model, create_scalar_head(model), model.get_training_params()
        self.mean, self.std = 0.0, 1.0

    def __call__(self, prompt: Prompt, completion: str) -> float:
        return float(self.compute_scores([parse_prompt_record(prompt)[0]], [completion])[0])

    def compute_scores(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> Array:
        """Return the normalised reward of each pair from `prompts` and `completions`."""
        sequences = [self.encode_sequence(*pair) for pair in zip(prompts, completions, strict=True)]
        return (self.compute_raw_scores([self.create_example(ids) for ids in sequences]) - self.mean) / self.std

    def compute_raw_scores(self, examples: Sequence[Example]) -> Array:
        outputs, _ = run_heads(self.model.create_training_context(), self.params, examples, self.head)
        return outputs[0]

    def encode_sequence(self, prompt: Prompt, completion: str) -> list[int]:
        tokenizer = get_tokenizer(self.model)
        end_of_turn = encode_end_of_turn(tokenizer)
        if has_builtin_template(self.model):
            return encode_prompt(self.model, prompt) + encode_text(tokenizer, completion) + end_of_turn
        return end_of_turn + encode_text(tokenizer, to_text(prompt) + completion) + end_of_turn

    def create_example(self, ids: list[int]) -> Example:
        """Create an `Example` whose only target is the last of `ids`, left-truncated to `n_positions` tokens."""
        window = np.array(ids[-self.model.config.n_positions :], np.int32)
        return Example(window, target_positions=np.array([len(window) - 1]), targets=window[-1:])

    def save_model(self, directory: Path) -> None:
        self.model.save(directory)
        tensors = {"weight": self.model.ops.to_numpy(self.head.weight), "scale": np.array([self.mean, self.std])}
        (directory / HEAD_FILE).write_bytes(save(tensors))


def load_reward(directory: str | Path, backend: str | Backend = "auto", precision: str = "float32") -> RewardModel:
    """Load the reward model that `train_reward` saved in `directory`. Model and head are from the same checkpoint."""

    def read_reward_model(path: Path) -> RewardModel:
        if not (path / HEAD_FILE).is_file():
            raise MiniGPTError(f"{directory} is not a reward model (no {HEAD_FILE}): train one with `minigpt reward`")
        reward_model = RewardModel(load(path, backend, precision, quantise=False))
        try:
            tensors, weight = load_file(path / HEAD_FILE), reward_model.head.weight
            saved_weight = tensors["weight"].astype(weight.dtype).reshape(weight.shape)
            weight[...] = reward_model.model.ops.from_numpy(saved_weight)
            reward_model.mean, reward_model.std = tensors["scale"].tolist()
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            head_path = Path(directory, HEAD_FILE)
            raise MiniGPTError(f"{head_path} is corrupt, or belongs to another model: {error}") from None
        return reward_model

    return read_files(Path(directory).expanduser(), [*MODEL_PATTERNS, HEAD_FILE], read_reward_model)


class PreferenceStage(SupervisedStage[list[Example]]):
    """Training on rankings with the Bradley-Terry loss. A subclass defines the reward of a completion."""

    parse_record = parse_ranking
    panels = (("loss", "val_loss"), ("accuracy", "val_accuracy"))

    @abstractmethod
    def compute_rewards(
        self, trainer: Trainer, ctx: ForwardContext, examples: list[Example]
    ) -> tuple[Array, RewardsBackward]:
        """Return the reward of each of `examples`, and the backward function."""

    def compute_loss(self, trainer: Trainer, ctx: ForwardContext, rankings: list[list[Example]]) -> Metrics:
        """Return the mean loss over `rankings`. One forward pass of K completions gives K (K - 1) / 2 comparisons."""
        process_group, loss, correct_count = trainer.process_group, 0.0, 0.0
        local_rankings = rankings[process_group.get_shard(len(rankings))]
        for indices in partition_passes(list(map(count_tokens, local_rankings)), ctx.ops.tokens_per_pass):
            examples = [example for ranking in local_rankings[indices] for example in ranking]
            rewards, backward = self.compute_rewards(trainer, ctx, examples)
            d_rewards = np.zeros_like(rewards)
            for span in compute_spans([len(ranking) for ranking in local_rankings[indices]]):
                ranking_loss, d_rewards[span] = bradley_terry_loss(rewards[span])
                loss += ranking_loss
                correct_count += _count_correct_pairs(rewards[span])
            if ctx.requires_grad:
                backward(d_rewards / len(rankings))
        pair_count = sum(math.comb(len(ranking), 2) for ranking in rankings)
        return {
            "loss": process_group.all_reduce_scalar(loss) / len(rankings),
            "accuracy": process_group.all_reduce_scalar(correct_count) / pair_count,
            "tokens": sum(map(count_tokens, rankings)),
        }

    def deduplicate_ranking(self, examples: list[Example], is_truncated: bool) -> list[Example] | None:
        """Deduplicate `examples` by token ids, keeping the best-ranked copy. Return None if fewer than two remain."""
        unique: dict[bytes, Example] = {}
        for example in examples:
            unique.setdefault(example.ids.tobytes() + example.targets.tobytes(), example)
        if len(unique) < 2:
            return None
        self.truncated_count += is_truncated
        return list(unique.values())


def _count_correct_pairs(rewards: Array) -> float:
    """Count the pairs in `rewards` in which the chosen completion has the higher reward. A tie counts as 0.5."""
    chosen, rejected = np.triu_indices(len(rewards), k=1)
    return float(np.heaviside(rewards[chosen] - rewards[rejected], 0.5).sum())


class RewardStage(PreferenceStage):
    config_type = FineTuningConfig
    drop_reason = "the completions are identical in {context}"

    def __init__(self, model: Model, *args: Any) -> None:
        self.reward_model = RewardModel(model)
        super().__init__(model, *args)

    def bind_trainer(self, trainer: Trainer) -> None:
        head = self.reward_model.head
        head.d_weight = trainer.add_parameter_group("reward", head.weight)

    def encode_record(self, record: Record) -> list[Example] | None:
        sequences = [self.reward_model.encode_sequence(record.prompt, completion) for completion in record.completions]
        examples = [self.reward_model.create_example(ids) for ids in sequences]
        return self.deduplicate_ranking(examples, is_truncated=max(map(len, sequences)) > self.model.config.n_positions)

    def compute_rewards(
        self, trainer: Trainer, ctx: ForwardContext, examples: list[Example]
    ) -> tuple[Array, RewardsBackward]:
        (rewards,), backward = run_heads(ctx, trainer.params, examples, self.reward_model.head)
        return rewards, lambda d_rewards: backward([d_rewards], trainer.grads)

    def save_model(self, directory: Path) -> None:
        """Save the model to `directory` with the reward mean and standard deviation, which normalise PPO's rewards."""
        examples = [example for ranking in self.train_items[:NORMALISATION_RECORD_COUNT] for example in ranking]
        scores = self.reward_model.compute_raw_scores(examples)
        self.reward_model.mean, self.reward_model.std = float(scores.mean()), float(scores.std()) or 1.0
        self.reward_model.save_model(directory)


def train_reward(data: Data | None, out: str | Path, **options: Any) -> Metrics:
    """Train a reward model on the rankings in `data`. `options` are passed to `run_stage` and `FineTuningConfig`."""
    return run_stage(RewardStage, data, out, {}, **options)

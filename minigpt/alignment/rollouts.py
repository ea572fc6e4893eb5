"""Rollouts, the data of reinforcement learning: completions sampled from the policy, each with its reward and its KL
divergence from the reference model. The loss that uses them is in ppo.py.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from statistics import median_low
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, FiniteFloat

from minigpt.alignment.format import has_builtin_template
from minigpt.alignment.models import create_scalar_head, encode_prompt
from minigpt.alignment.records import Prompt, Record, parse_prompt_record, to_text, wrap_record_errors
from minigpt.alignment.reward import RewardModel, load_reward
from minigpt.alignment.stage import FineTuningConfig, PathOrName, Stage
from minigpt.api import Model
from minigpt.errors import MiniGPTError
from minigpt.generation.settings import Completion
from minigpt.model.batch import compute_spans
from minigpt.model.heads import LanguageHead
from minigpt.model.loss import Example, create_completion_example, run_heads
from minigpt.ops.arrays import Array
from minigpt.training.objective import Metrics, create_rng, create_unquantised_view
from minigpt.training.settings import PositiveInt
from minigpt.training.trainer import Trainer

RewardFunction = Callable[[Any, str], float]  # (prompt as text or messages, completion) -> reward

BASE_MAX_TOKENS, CHAT_MAX_TOKENS = 20, 64  # the default `max_tokens` of a base model and of a chat model
SAMPLE_COUNT = 6  # completions that are reported before and after training


@dataclass(frozen=True)
class RolloutConfig(FineTuningConfig):
    batch: PositiveInt = 32  # rollouts per step
    reward: PathOrName | None = None  # a reward model's directory
    max_tokens: PositiveInt | None = None
    temperature: Annotated[FiniteFloat, Field(ge=0.01)] = 1.0


class Query(NamedTuple):
    prompt: Prompt
    ids: list[int]


class Rollout(NamedTuple):
    """One sampled completion. Each array has one entry per completion token, computed with the sampling policy."""

    example: Example
    text: str
    reward: float
    log_probs: Array
    values: Array
    kl: Array  # log π - log π_ref


class RolloutStage(Stage[Query]):
    """An on-policy stage, which samples its own training data. A subclass implements `step`."""

    config: RolloutConfig
    parse_record = parse_prompt_record
    panels = (("reward", "val_reward"), ("kl", "val_kl"))
    drop_reason = "the prompt plus --max-tokens exceeds {context}"

    def __init__(
        self,
        model: Model,
        config: RolloutConfig,
        records: list[Record],
        validation_records: list[Record] | None,
        reward: RewardFunction | None = None,
    ) -> None:
        self.max_tokens = config.max_tokens or _choose_max_tokens(model, records)
        super().__init__(model, config, records, validation_records)
        if reward is None and config.reward is None:
            raise MiniGPTError("--reward is required: a reward model's directory or, from Python, a function")
        self.reward_function = reward or load_reward(str(config.reward), model.ops, model.precision)
        self.reference_model = self.load_reference_model()
        self.reference_params = self.reference_model.get_training_params()
        self.samples: list[dict[str, str]] = []  # not in `state`: a checkpoint must not quote the records
        self.policy_head, self.value_head = LanguageHead(config.temperature), create_scalar_head(model)

    def bind_trainer(self, trainer: Trainer) -> None:
        self.value_head.d_weight = trainer.add_parameter_group("value", self.value_head.weight)

    def restore_state(self, state: dict[str, Any]) -> None:
        """Restore `state`, and regenerate the samples of step 0 with the reference model and the same seeds."""
        super().restore_state({name: value for name, value in state.items() if name != "samples"})
        queries = self._get_evaluation_queries()[:SAMPLE_COUNT]
        completions = self.generate_completions(
            queries, _sample_seeds(create_rng(0), len(queries)), self.reference_model
        )
        self._record_samples(queries, [completion.text for completion in completions])

    def encode_record(self, record: Record) -> Query | None:
        token_budget = self.model.config.n_positions - self.max_tokens
        ids = encode_prompt(self.model, record.prompt, token_budget)
        return Query(record.prompt, ids) if len(ids) <= token_budget else None

    def collect_rollouts(self, trainer: Trainer, queries: list[Query], rng: np.random.Generator) -> list[Rollout]:
        """Return a rollout for each of `queries`. Each rank generates its shard, and the results are all-gathered."""
        shard, seeds = trainer.process_group.get_shard(len(queries)), _sample_seeds(rng, len(queries))
        local_rollouts = []
        if local_queries := queries[shard]:
            completions = self.generate_completions(local_queries, seeds[shard])
            local_rollouts = self.score_rollouts(trainer, local_queries, completions)
        return [rollout for rollouts in trainer.process_group.all_gather(local_rollouts) for rollout in rollouts]

    def generate_completions(
        self, queries: list[Query], seeds: Sequence[int], model: Model | None = None
    ) -> list[Completion]:
        """Sample a completion for each of `queries` from the unmodified policy: no top-k, top-p or dropout."""
        prompts, policy = [query.ids for query in queries], create_unquantised_view(model or self.model)
        return policy.generate_batch(prompts, self.max_tokens, temperature=self.config.temperature, seed=seeds)

    def score_rollouts(self, trainer: Trainer, queries: list[Query], completions: list[Completion]) -> list[Rollout]:
        """Compute the log-probabilities, values, KL and reward of each of `completions`.

        This uses the training forward pass, so the probability ratios start at 1 in any precision.
        """
        ctx = self.model.create_training_context()
        examples = [
            create_completion_example(query.ids, _get_action_ids(completion))
            for query, completion in zip(queries, completions, strict=True)
        ]
        (log_probs, values), _ = run_heads(ctx, trainer.params, examples, self.policy_head, self.value_head)
        (reference_log_probs,), _ = run_heads(ctx, self.reference_params, examples, self.policy_head)
        kl = log_probs - reference_log_probs
        texts = [completion.text for completion in completions]
        rewards = self.compute_rewards([query.prompt for query in queries], texts)
        spans = compute_spans([len(example.targets) for example in examples])
        return [
            Rollout(example, text, reward, log_probs[span], values[span], kl[span])
            for example, text, reward, span in zip(examples, texts, rewards, spans, strict=True)
        ]

    def compute_rewards(self, prompts: list[Prompt], completions: list[str]) -> list[float]:
        if isinstance(self.reward_function, RewardModel):
            rewards = self.reward_function.compute_scores(prompts, completions).tolist()
        else:
            rewards = list(map(self.reward_function, prompts, completions))
        for reward, completion in zip(rewards, completions, strict=True):
            if not isinstance(reward, Real | np.bool_) or not math.isfinite(reward):
                raise MiniGPTError(
                    f"reward must be a finite number, not {reward!r:.40} (for the completion {completion!r:.40})"
                )
        return list(map(float, rewards))

    def compute_validation_metrics(self, trainer: Trainer) -> Metrics:
        """Return the validation metrics. Every evaluation uses the same prompts and seeds, so they are comparable."""
        queries = self._get_evaluation_queries()
        rollouts = self.collect_rollouts(trainer, queries, create_rng(0))
        self._record_samples(queries[:SAMPLE_COUNT], [rollout.text for rollout in rollouts])
        return {f"val_{name}": value for name, value in compute_rollout_metrics(rollouts).items()}

    def create_sample_text(self) -> str:
        separator = " -> " if has_builtin_template(self.model) else ""
        texts = (sample["prompt"] + separator + sample.get("after", sample["before"]) for sample in self.samples[:3])
        return "\n".join(" ".join(text.split()) for text in texts)

    def get_summary(self) -> Metrics:
        return super().get_summary() | {"samples": self.samples}

    def _get_evaluation_queries(self) -> list[Query]:
        queries = self.validation_items or self.train_items
        return [queries[index % len(queries)] for index in range(self.config.batch)]

    def _record_samples(self, queries: list[Query], completions: list[str]) -> None:
        self.samples = self.samples or [{"prompt": to_text(query.prompt)} for query in queries]
        for sample, completion in zip(self.samples, completions, strict=False):
            sample["after" if "before" in sample else "before"] = completion


def compute_rollout_metrics(rollouts: list[Rollout]) -> Metrics:
    """Return the mean reward, KL divergence and completion length of `rollouts`."""
    rows = [(rollout.reward, rollout.kl.sum(), len(rollout.kl)) for rollout in rollouts]
    reward, kl, length = np.mean(rows, axis=0).tolist()
    return {"reward": reward, "kl": kl, "length": length}


def _get_action_ids(completion: Completion) -> list[int]:
    """Return all sampled token ids, including the end-of-sequence token that `completion.ids` omits."""
    ids: list[int] = completion.ids.tolist()
    return ids if completion.eos_token_id is None else [*ids, completion.eos_token_id]


def _sample_seeds(rng: np.random.Generator, count: int) -> list[int]:
    seeds: list[int] = rng.integers(2**62, size=count).tolist()
    return seeds


def _choose_max_tokens(model: Model, records: list[Record]) -> int:
    """Return CHAT_MAX_TOKENS or BASE_MAX_TOKENS, capped at `n_positions` / 2 and at the median token budget."""
    context_length, token_budgets = model.config.n_positions, []
    for record in records:
        with wrap_record_errors(record.location):
            token_budgets.append(context_length - len(encode_prompt(model, record.prompt, token_budget=0)))
    median_budget = median_low([budget for budget in token_budgets if budget > 0] or [1])
    default = CHAT_MAX_TOKENS if has_builtin_template(model) else BASE_MAX_TOKENS
    return min(default, max(context_length // 2, 1), median_budget)

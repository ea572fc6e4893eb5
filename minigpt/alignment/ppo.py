"""Stage 3, proximal policy optimisation (PPO): maximise the expected reward with a clipped policy gradient.

Each step samples and scores a batch of completions (rollouts.py). Every token has a KL penalty against the reference
model, and an advantage: its return minus the value head's estimate. A few clipped minibatch updates follow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minigpt.alignment.records import Data
from minigpt.alignment.rollouts import RewardFunction, Rollout, RolloutConfig, RolloutStage, compute_rollout_metrics
from minigpt.alignment.stage import EpochCount, run_stage
from minigpt.model.batch import partition_passes, split_range
from minigpt.model.loss import Example, count_tokens, run_heads
from minigpt.ops.arrays import Array
from minigpt.training.objective import Metrics, create_rng
from minigpt.training.settings import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Probability
from minigpt.training.trainer import Trainer

KL_MULTIPLIER_KEY = "pressure"  # its name in checkpoints


@dataclass(frozen=True)
class PPOConfig(RolloutConfig):
    steps: PositiveInt = 40
    epochs: EpochCount | None = None
    learning_rate: NonNegativeFloat = 7e-5
    warmup: NonNegativeInt = 3
    eval_every: PositiveInt = 20

    minibatch: PositiveInt = 16  # rollouts per update
    ppo_epochs: PositiveInt = 1  # passes over each step's rollouts
    beta: NonNegativeFloat = 0.05  # the KL coefficient: the reward penalty per nat
    kl_limit: PositiveFloat = 7.0  # in nats per completion: above it, the KL coefficient increases
    gamma: Probability = 1.0  # the discount factor
    gae_lambda: Probability = 0.98
    clip_range: PositiveFloat = 0.2  # of the probability ratio, and of the value's change
    value_weight: NonNegativeFloat = 0.1  # the coefficient of the value loss


def compute_advantages(rewards: Array, values: Array, gamma: float, gae_lambda: float) -> Array:
    """Generalised advantage estimation (GAE): A_t = δ_t + γ λ A_t+1, where δ_t = r_t + γ V_t+1 - V_t."""
    next_values = np.append(values[1:], 0)  # the terminal state has value 0
    advantage = rewards + gamma * next_values - values
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += gamma * gae_lambda * advantage[t + 1]
    return advantage


def policy_loss(log_probs: Array, old_log_probs: Array, advantage: Array, clip_range: float) -> tuple[Array, Array]:
    """Return -min(ρ A, clip(ρ) A) per token, where ρ = π / π_old, and its gradient: -ρ A, or 0 where clipped."""
    ratio = np.exp(log_probs - old_log_probs)
    unclipped = -advantage * ratio
    clipped = -advantage * ratio.clip(1 - clip_range, 1 + clip_range)
    return np.maximum(unclipped, clipped), np.where(unclipped >= clipped, unclipped, 0)


def value_loss(values: Array, old_values: Array, returns: Array, clip_range: float) -> tuple[Array, Array]:
    """Return max((V - R)², (clip(V) - R)²) / 2 per token, and its gradient: V - R, or 0 where clipped."""
    unclipped = values - returns
    clipped = values.clip(old_values - clip_range, old_values + clip_range) - returns
    return np.maximum(unclipped**2, clipped**2) / 2, np.where(unclipped**2 >= clipped**2, unclipped, 0)


class Experience(NamedTuple):
    """A rollout with the advantage and the return of each completion token."""

    example: Example
    log_probs: Array
    values: Array
    advantages: Array
    returns: Array


def create_experiences(rollouts: Sequence[Rollout], beta: float, config: PPOConfig) -> list[Experience]:
    """Compute per-token returns and advantages for `rollouts`. Advantages are whitened to mean 0 and variance 1."""
    raw_advantages = []
    for rollout in rollouts:
        rewards = -beta * rollout.kl
        rewards[-1] += rollout.reward
        raw_advantages.append(compute_advantages(rewards, rollout.values, config.gamma, config.gae_lambda))
    mean, std = np.concatenate(raw_advantages).mean(), np.concatenate(raw_advantages).std() + 1e-8
    batch = []
    for rollout, advantage in zip(rollouts, raw_advantages, strict=True):
        returns = rollout.values + advantage
        batch.append(Experience(rollout.example, rollout.log_probs, rollout.values, (advantage - mean) / std, returns))
    return batch


class PPO(RolloutStage):
    config: PPOConfig
    config_type = PPOConfig

    def run_step(self, trainer: Trainer, step: int) -> Metrics:
        config, rng = self.config, create_rng(self.config.seed, step, 1)
        rollouts = self.collect_rollouts(trainer, self.get_batch(step, config.batch), rng)
        kl_multiplier = self.state.get(KL_MULTIPLIER_KEY, 1.0)
        beta = config.beta * kl_multiplier
        batch, minibatch_metrics = create_experiences(rollouts, beta, config), []
        for _ in range(config.ppo_epochs):
            order = rng.permutation(len(batch))
            for span in split_range(len(batch), config.minibatch):
                minibatch_metrics.append(self.accumulate_gradients(trainer, [batch[index] for index in order[span]]))
                trainer.apply_gradients()

        metrics = compute_rollout_metrics(rollouts)
        for name in minibatch_metrics[0]:
            metrics[name] = float(np.mean([row[name] for row in minibatch_metrics]))
        # Adaptive KL control. The error is clipped, because the KL lags behind changes to beta.
        kl_error = min(max(metrics["kl"] / config.kl_limit - 1, -0.1), 0.1)
        self.state[KL_MULTIPLIER_KEY] = max(kl_multiplier * (1 + kl_error), 1.0)
        return metrics | {"beta": beta, "tokens": count_tokens([rollout.example for rollout in rollouts])}

    def accumulate_gradients(self, trainer: Trainer, minibatch: list[Experience]) -> Metrics:
        """Accumulate the gradient of policy loss + `value_weight` · value loss, per completion token of `minibatch`."""
        config, ctx = self.config, self.model.create_training_context(requires_grad=True)
        token_count, totals = sum(len(experience.returns) for experience in minibatch), np.zeros(4)
        local_batch = minibatch[trainer.process_group.get_shard(len(minibatch))]
        lengths = [len(experience.example.ids) for experience in local_batch]
        for indices in partition_passes(lengths, ctx.ops.tokens_per_pass):
            examples, *columns = zip(*local_batch[indices], strict=True)
            old_log_probs, old_values, advantage, returns = map(np.concatenate, columns)
            (log_probs, values), backward = run_heads(ctx, trainer.params, examples, self.policy_head, self.value_head)
            policy_losses, d_log_probs = policy_loss(log_probs, old_log_probs, advantage, config.clip_range)
            value_losses, d_values = value_loss(values, old_values, returns, config.clip_range)
            backward([d_log_probs / token_count, config.value_weight * d_values / token_count], trainer.grads)
            ratio = np.exp(log_probs - old_log_probs)
            is_clipped = abs(ratio - 1) > config.clip_range
            totals += np.sum([policy_losses, value_losses, ratio, is_clipped], axis=1) / token_count
        names = "policy_loss", "value_loss", "ratio", "clipped"
        return {name: trainer.process_group.all_reduce_scalar(total) for name, total in zip(names, totals, strict=True)}


def train_ppo(
    prompts: Data | None, out: str | Path, reward: str | Path | RewardFunction | None = None, **options: Any
) -> Metrics:
    """Train a policy to maximise `reward`: a reward model's directory, or a function of the prompt and completion."""
    if callable(reward):
        return run_stage(PPO, prompts, out, {"reward": reward}, **options)
    return run_stage(PPO, prompts, out, {}, reward=reward, **options)

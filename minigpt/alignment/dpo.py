"""Direct preference optimisation (DPO): replaces reward model training and PPO, and requires no sampling.

The optimal policy of PPO's objective is π(completion) ∝ π_ref(completion) · exp(reward / β). Solving for the reward
gives an implicit reward, β log(π / π_ref), which DPO trains with the reward model's Bradley-Terry loss.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from minigpt.alignment.format import encode_text, get_tokenizer
from minigpt.alignment.models import encode_prompt
from minigpt.alignment.records import Data, Record
from minigpt.alignment.reward import PreferenceStage, RewardsBackward
from minigpt.alignment.stage import FineTuningConfig, run_stage
from minigpt.alignment.template import encode_end_of_turn
from minigpt.model.batch import compute_spans
from minigpt.model.context import ForwardContext
from minigpt.model.heads import LanguageHead
from minigpt.model.loss import Example, compute_log_probs, create_completion_example, run_heads
from minigpt.ops.arrays import Array
from minigpt.training.objective import Metrics
from minigpt.training.settings import NonNegativeFloat, PositiveFloat
from minigpt.training.trainer import Trainer


@dataclass(frozen=True)
class DPOConfig(FineTuningConfig):
    learning_rate: NonNegativeFloat = 1e-5
    beta: PositiveFloat = 0.3  # the KL coefficient: higher keeps the policy closer to the reference model


class DPO(PreferenceStage):
    config: DPOConfig
    config_type = DPOConfig
    drop_reason = "the prompt is too long, or the completions are identical, in {context}"

    def bind_trainer(self, trainer: Trainer) -> None:
        self.reference_params = self.load_reference_model().get_training_params()

    def encode_record(self, record: Record) -> list[Example] | None:
        tokenizer, prompt = get_tokenizer(self.model), encode_prompt(self.model, record.prompt)
        token_budget = self.model.config.n_positions + 1 - len(prompt)
        if token_budget < 1:
            return None
        completions = [encode_text(tokenizer, text) + encode_end_of_turn(tokenizer) for text in record.completions]
        examples = [create_completion_example(prompt, completion[:token_budget]) for completion in completions]
        return self.deduplicate_ranking(examples, is_truncated=max(map(len, completions)) > token_budget)

    def compute_rewards(
        self, trainer: Trainer, ctx: ForwardContext, examples: list[Example]
    ) -> tuple[Array, RewardsBackward]:
        """reward = β Σ (log π(token) - log π_ref(token)), over the completion's tokens."""
        beta, lengths = self.config.beta, [len(example.targets) for example in examples]
        reference_log_probs = compute_log_probs(self.model.create_training_context(), self.reference_params, examples)
        (log_probs,), heads_backward = run_heads(ctx, trainer.params, examples, LanguageHead())
        log_ratios = log_probs - reference_log_probs

        def backward(d_rewards: Array) -> None:
            heads_backward([beta * d_rewards.repeat(lengths)], trainer.grads)

        return np.array([beta * log_ratios[span].sum() for span in compute_spans(lengths)]), backward


def train_dpo(data: Data | None, out: str | Path, **options: Any) -> Metrics:
    """Train a policy with DPO on the rankings in `data`. `options` are passed to `run_stage` and `DPOConfig`."""
    return run_stage(DPO, data, out, {}, **options)

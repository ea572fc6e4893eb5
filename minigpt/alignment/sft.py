"""Stage 1, supervised fine-tuning (SFT) on demonstrations.

The loss is pre-training's cross-entropy, -log p(next token), masked to the assistant's tokens. The end-of-turn token is
a target too, so the model learns to stop.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from minigpt.alignment.format import TEMPLATE, Message, get_tokenizer
from minigpt.alignment.records import Data, Record, parse_demonstration, to_messages
from minigpt.alignment.stage import EpochCount, FineTuningConfig, SupervisedStage, run_stage
from minigpt.alignment.template import ChatTemplate
from minigpt.model.context import ForwardContext
from minigpt.model.loss import Example, backpropagate_cross_entropy, compute_log_probs, count_tokens, create_example
from minigpt.training.objective import Metrics, create_unquantised_view
from minigpt.training.trainer import Trainer

MAX_SAMPLE_TOKENS = 48


@dataclass(frozen=True)
class SFTConfig(FineTuningConfig):
    epochs: EpochCount | None = 2.0


class SFT(SupervisedStage[Example]):
    config_type = SFTConfig
    parse_record = parse_demonstration
    drop_reason = "the prompt alone fills {context}"

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(TEMPLATE, get_tokenizer(self.model))

    def bind_trainer(self, trainer: Trainer) -> None:
        tokenizer = get_tokenizer(self.model)
        tokenizer.chat_template = TEMPLATE
        tokenizer.roles["eos_token"] = tokenizer.decode([tokenizer.eot_id or 0])  # the template ends turns with it

    def encode_record(self, record: Record) -> Example | None:
        messages = [*to_messages(record.prompt), Message(role="assistant", content=record.completions[0])]
        ids, loss_mask = self.template.encode_with_loss_mask(messages)
        max_length = self.model.config.n_positions + 1  # the last token is only ever a target
        if not any(loss_mask[:max_length]):
            return None
        self.truncated_count += len(ids) > max_length
        return create_example(ids[:max_length], loss_mask[:max_length])

    def compute_loss(self, trainer: Trainer, ctx: ForwardContext, examples: list[Example]) -> Metrics:
        """loss = -Σ log p(target) / N, over the N target tokens of all the examples."""
        weight = 1 / sum(len(example.targets) for example in examples)
        local_examples = examples[trainer.process_group.get_shard(len(examples))]
        if ctx.requires_grad:
            loss = backpropagate_cross_entropy(ctx, trainer.params, local_examples, weight, trainer.grads)
        elif local_examples:
            loss = -weight * float(compute_log_probs(ctx, trainer.params, local_examples).sum())
        else:
            loss = 0.0
        return {"loss": trainer.process_group.all_reduce_scalar(loss), "tokens": count_tokens(examples)}

    def create_sample_text(self) -> str:
        """Decode the first assistant turn of one example greedily, and return it with its prompt."""
        example, tokenizer = (self.validation_items or self.train_items)[0], get_tokenizer(self.model)
        prompt = example.ids[: example.target_positions[0] + 1].tolist()
        completion = create_unquantised_view(self.model).generate(prompt, MAX_SAMPLE_TOKENS, temperature=0)
        return tokenizer.decode(prompt).replace(tokenizer.roles["eos_token"], "\n")[-400:] + completion.text


def train_sft(data: Data | None, out: str | Path, **options: Any) -> Metrics:
    """Fine-tune a model on the demonstrations in `data`. `options` are passed to `run_stage` and `SFTConfig`."""
    return run_stage(SFT, data, out, {}, **options)

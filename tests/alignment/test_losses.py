"""Each stage's loss, compared with its definition and with finite differences."""

import json
import math
import shutil

import numpy as np
import pytest

import minigpt
from minigpt.alignment.dpo import DPO
from minigpt.alignment.ppo import PPO, compute_advantages, create_experiences, policy_loss, value_loss
from minigpt.alignment.reward import RewardStage, bradley_terry_loss
from minigpt.alignment.sft import SFT
from minigpt.model.context import ForwardContext
from minigpt.model.heads import LanguageHead
from minigpt.model.loss import create_completion_example, run_heads
from minigpt.training.objective import create_rng

DEMONSTRATIONS = [
    {"prompt": "a", "completion": "b"},
    {"instruction": "say more", "output": "a good deal more than that"},
    [{"role": role, "content": "xy"} for role in ("user", "assistant", "tool", "assistant")],
]
RANKINGS = [
    {"prompt": "why", "chosen": "because", "rejected": "no"},
    {"prompt": "", "ranked": ["first", "the second", "3", "", "fifth of five"]},
]
PROMPTS = ["a", "a longer prompt", "mid"]


def count_vowels(prompt, completion):
    return sum(map(completion.count, "aeiou"))


def create_context(trainer, requires_grad=False):
    return ForwardContext(trainer.ops, trainer.model.config, requires_grad=requires_grad)


def perturb_parameters(trainer, std):
    """Add Gaussian noise of `std` to `trainer`'s parameters, since initially the heads are 0 and the ratios 1."""
    for group in trainer.parameter_groups.values():
        noise = std * np.random.default_rng(1).standard_normal(group.values.shape)
        group.values[...] += trainer.ops.from_numpy(noise.astype(group.values.dtype))


def create_ppo_loss_function(stage, trainer):
    batch = create_experiences(stage.collect_rollouts(trainer, stage.train_items, create_rng(0)), 0.1, stage.config)
    perturb_parameters(trainer, 0.02)

    def compute_loss():
        metrics = stage.accumulate_gradients(trainer, batch)
        assert 0 < metrics["clipped"] < 1
        return metrics["policy_loss"] + stage.config.value_weight * metrics["value_loss"]

    return compute_loss


def create_supervised_loss_function(stage, trainer):
    return lambda: stage.compute_loss(trainer, create_context(trainer, requires_grad=True), stage.train_items)["loss"]


CASES = {
    "sft": (SFT, DEMONSTRATIONS, create_supervised_loss_function, {}),
    "reward": (RewardStage, RANKINGS, create_supervised_loss_function, {}),
    "dpo": (DPO, RANKINGS, create_supervised_loss_function, {}),
    "ppo": (
        PPO,
        PROMPTS,
        create_ppo_loss_function,
        {"stage_kwargs": {"reward": count_vowels}, "temperature": 0.6, "max_tokens": 12},
    ),
}


def compute_gradients(create_stage, name, backend="numpy", precision="float64", tokens_per_pass=1024):
    stage_type, data, create_loss_function, options = CASES[name]
    stage, trainer = create_stage(stage_type, data, backend, precision, **options)
    trainer.ops.tokens_per_pass = tokens_per_pass
    perturb_parameters(trainer, 0.05)
    compute_loss = create_loss_function(stage, trainer)
    compute_loss()
    grads = {name: trainer.ops.to_numpy(group.grads).copy() for name, group in trainer.parameter_groups.items()}
    return trainer, compute_loss, grads


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(create_stage, name):
    trainer, compute_loss, grads = compute_gradients(create_stage, name)
    rng, step_size = np.random.default_rng(0), 1e-7
    for group_name, group in trainer.parameter_groups.items():
        for _ in range(3):
            direction = rng.standard_normal(group.values.shape)
            group.values[...] += step_size * direction
            upper_loss = compute_loss()
            group.values[...] -= 2 * step_size * direction
            lower_loss = compute_loss()
            group.values[...] += step_size * direction
            assert grads[group_name] @ direction == pytest.approx((upper_loss - lower_loss) / (2 * step_size), rel=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_independent_of_backend_and_pass_size(create_stage, name, backend):
    expected = compute_gradients(create_stage, name)[2]
    for tokens_per_pass in (1024, 20):  # 20 is less than one ranking
        for group, actual in compute_gradients(create_stage, name, backend, "float32", tokens_per_pass)[2].items():
            assert np.linalg.norm(actual - expected[group]) < 2e-4 * np.linalg.norm(expected[group])


def test_packed_log_probs_match_unpacked(tiny_model, backend):
    model, pairs = tiny_model(backend), [([1], [2]), ([3, 4, 5], [6, 7, 8, 9, 1, 2]), ([9, 9], [0, 0])]
    ctx, examples = ForwardContext(model.ops, model.config), [create_completion_example(*pair) for pair in pairs]
    expected = [model.score(prompt + completion)[len(prompt) - 1 :] for prompt, completion in pairs]
    np.testing.assert_allclose(
        run_heads(ctx, model.weights.params, examples, LanguageHead())[0][0], np.concatenate(expected), atol=1e-5
    )


def test_temperature_divides_the_logits(tiny_model):
    model = tiny_model(precision="float64")
    logits, examples = model.logits([1, 2])[-1] / 0.6, [create_completion_example([1, 2], [3])]
    actual = run_heads(ForwardContext(model.ops, model.config), model.weights.params, examples, LanguageHead(0.6))[0]
    assert actual.item() == pytest.approx(logits[3] - np.logaddexp.reduce(logits))


def test_sft_targets_are_completions_and_end_of_turn_tokens(create_stage):
    stage, trainer = create_stage(SFT, DEMONSTRATIONS)
    targets = {stage.model.tokenizer.decode(item.targets) for item in stage.train_items}
    assert targets == {"b<|endoftext|>", "a good deal more than that<|endoftext|>", "xy<|endoftext|>" * 2}
    scores = [stage.model.score([*item.ids, item.targets[-1]])[item.target_positions] for item in stage.train_items]
    loss = stage.compute_loss(trainer, create_context(trainer), stage.train_items)["loss"]
    assert loss == pytest.approx(-np.concatenate(scores).mean())  # a mean over tokens, not over examples


def test_record_without_targets_after_truncation_is_dropped(create_stage):
    data = [{"prompt": "a" * length, "completion": "bcd"} for length in (1, 46, 47, 500)]  # the format adds 18 tokens
    stage, _ = create_stage(SFT, data)
    assert stage.get_summary() == {"records": 2, "held_out": 0, "dropped": 2, "cut": 1}
    assert sorted(stage.model.tokenizer.decode(item.targets) for item in stage.train_items) == [
        "b",
        "bcd<|endoftext|>",
    ]


def test_bradley_terry_is_the_mean_over_all_pairs():
    rewards = np.array([0.3, 2.0, -1.0, 0.1])
    pairs = [math.log(1 + math.exp(rewards[j] - rewards[i])) for i in range(4) for j in range(i + 1, 4)]
    assert bradley_terry_loss(rewards)[0] == pytest.approx(np.mean(pairs))
    loss, d_rewards = bradley_terry_loss(np.array([-1e4, 1e4]))
    assert (loss, d_rewards.tolist()) == (2e4, [-1, 1])


def test_batched_rewards_match_individual_rewards(create_stage, backend):
    stage, trainer = create_stage(RewardStage, RANKINGS, backend, "float32")
    perturb_parameters(trainer, 0.3)
    completions = ["a", "a much longer reply than the others", "ab", "ac"]
    batched = stage.reward_model.compute_scores(["q"] * 4, completions)
    np.testing.assert_allclose(batched, [stage.reward_model("q", completion) for completion in completions], atol=1e-5)
    assert abs(batched[2] - batched[3]) > 1e-3


@pytest.mark.parametrize("stage_type", [RewardStage, DPO])
def test_initial_preference_loss_is_log_2_and_identical_pairs_are_dropped(create_stage, stage_type):
    stage, trainer = create_stage(stage_type, [*RANKINGS, {"chosen": "same", "rejected": "same"}])
    metrics = stage.compute_loss(trainer, create_context(trainer), stage.train_items)
    assert (metrics["loss"], metrics["accuracy"], stage.dropped_count) == (pytest.approx(math.log(2)), 0.5, 1)


def test_gae_limits_are_monte_carlo_return_and_td_error():
    rewards, values = np.array([0.1, -0.2, 1.0]), np.array([0.5, 0.3, 0.9])
    np.testing.assert_allclose(compute_advantages(rewards, values, 1, 1), [0.9 - 0.5, 0.8 - 0.3, 1.0 - 0.9])
    np.testing.assert_allclose(compute_advantages(rewards, values, 0.5, 0), [0.1 + 0.15 - 0.5, -0.2 + 0.45 - 0.3, 0.1])


def test_clipping_zeroes_only_gradients_that_leave_the_clip_range():
    ratios, advantage = np.array([1.5, 0.5, 1.5, 0.5, 1.1]), np.array([1.0, 1, -1, -1, 1])
    losses, d_log_probs = policy_loss(np.log(ratios), np.zeros(5), advantage, 0.2)
    np.testing.assert_allclose([losses, d_log_probs], [[-1.2, -0.5, 1.5, 0.8, -1.1], [0, -0.5, 1.5, 0, -1.1]])
    losses, d_values = value_loss(np.array([0.1, 0.5, -0.5]), np.zeros(3), np.ones(3), 0.2)
    np.testing.assert_allclose([2 * losses, d_values], [[0.81, 0.64, 2.25], [-0.9, 0, -1.5]])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_zero_learning_rate_produces_unit_ratios_and_zero_kl(create_stage, backend, precision):
    options = {"learning_rate": 0, "temperature": 0.6, "batch": 8, "minibatch": 3, "max_tokens": 10}
    stage, trainer = create_stage(PPO, PROMPTS, backend, precision, {"reward": count_vowels}, **options)
    vars(stage.model.config)["dropout"] = 0.5
    for step in (1, 2):
        metrics = stage.run_step(trainer, step)
        assert (metrics["kl"], metrics["clipped"], metrics["ratio"]) == (0, 0, pytest.approx(1, abs=1e-5))


def test_rollout_frequencies_match_policy_probabilities(create_stage):
    stage, trainer = create_stage(PPO, ["abc"], stage_kwargs={"reward": count_vowels}, temperature=0.6, max_tokens=1)
    rollouts = stage.collect_rollouts(trainer, stage.train_items * 2000, create_rng(0))
    tokens = np.array([rollout.example.targets[0] for rollout in rollouts])
    probabilities = {token: math.exp(rollout.log_probs[0]) for token, rollout in zip(tokens, rollouts, strict=True)}
    for token, probability in probabilities.items():
        assert abs((tokens == token).mean() - probability) < 5 * math.sqrt(probability / 2000) + 1e-3
    assert len(probabilities) > 50 or sum(probabilities.values()) > 0.99  # the tail is not truncated


def test_ragged_rollouts_include_eos_and_have_whitened_advantages(create_stage):
    stage, trainer = create_stage(PPO, PROMPTS, stage_kwargs={"reward": count_vowels}, temperature=3.0, max_tokens=30)
    rollouts, eot = stage.collect_rollouts(trainer, stage.train_items * 8, create_rng(0)), stage.model.tokenizer.eot_id
    stopped = [rollout for rollout in rollouts if len(rollout.text) < 30]
    assert stopped
    for rollout in stopped:
        assert rollout.example.targets[-1] == eot
        assert len(rollout.kl) == len(rollout.text) + 1
    batch = create_experiences(rollouts, 0.1, stage.config)
    whitened = np.concatenate([experience.advantages for experience in batch])
    assert (whitened.mean(), whitened.std()) == (pytest.approx(0, abs=1e-9), pytest.approx(1))
    assert [experience.returns[-1] for experience in batch] == [rollout.reward for rollout in rollouts]


def test_beta_increases_while_kl_exceeds_limit(create_stage):
    options = {"batch": 8, "max_tokens": 8, "beta": 0.1, "kl_limit": 0.01, "learning_rate": 0}
    stage, trainer = create_stage(PPO, PROMPTS, stage_kwargs={"reward": count_vowels}, **options)
    assert [stage.run_step(trainer, step)["beta"] for step in (1, 2)] == [0.1, 0.1]
    perturb_parameters(trainer, 0.3)
    assert [stage.run_step(trainer, step)["beta"] for step in (3, 4)] == pytest.approx([0.1, 0.11])


def test_rollouts_stop_at_every_eos_token_id_and_train_on_it(create_stage, base_directory, tmp_path):
    eos_ids = minigpt.load(base_directory, "numpy").tokenizer.encode("abcdefgh").tolist()
    directory = shutil.copytree(base_directory, tmp_path / "model")
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": eos_ids}))
    options = {"model": directory, "temperature": 3.0, "max_tokens": 30, "batch": 32, "learning_rate": 1e-2}
    stage, trainer = create_stage(PPO, ["x"], stage_kwargs={"reward": lambda prompt, text: -len(text)}, **options)
    tokenizer = stage.model.tokenizer
    eos_ids.append(tokenizer.eot_id)

    final_ids = set()
    for rollout in stage.collect_rollouts(trainer, stage.train_items * 200, create_rng(0)):
        text_ids, target_ids = tokenizer.encode(rollout.text).tolist(), rollout.example.targets.tolist()
        assert set(text_ids).isdisjoint(eos_ids)
        assert target_ids[: len(text_ids)] == text_ids
        assert len(rollout.log_probs) == min(len(text_ids) + 1, 30)
        final_ids.update(target_ids[len(text_ids) :])
    assert final_ids == set(eos_ids)

    def compute_eos_probability():
        logits = stage.model.logits(stage.train_items[0].ids)[-1] / 3.0
        return np.exp(logits - np.logaddexp.reduce(logits))[eos_ids[:-1]].sum()

    initial_probability = compute_eos_probability()
    for step in range(1, 11):
        stage.run_step(trainer, step)
    assert compute_eos_probability() > 1.5 * initial_probability

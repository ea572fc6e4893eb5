def test_replies_are_well_formed_only_after_sft(lesson):
    stages = lesson("rlhf")["stages"]
    assert stages["pre-training"]["sound"] < 0.05
    assert stages["SFT"]["sound"] > 0.8
    assert stages["SFT"]["kind"] < 0.4


def test_ppo_replies_are_positive_and_well_formed(lesson):
    findings = lesson("rlhf")
    assert findings["reward_accuracy"] > 0.9
    assert findings["stages"]["PPO"]["sound"] > 0.8
    assert findings["stages"]["PPO"]["kind"] > 0.8
    assert findings["kl"]["PPO"] < 4


def test_multiplication_requires_calculator(lesson):
    accuracies = lesson("rlhf")["tool"]["SFT"]
    assert accuracies["with"] >= 0.9
    assert accuracies["without"] <= 0.1

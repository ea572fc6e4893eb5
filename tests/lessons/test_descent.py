import pytest


def test_initial_weights_determine_the_local_minimum(lesson):
    right, left, also_left = lesson("descent")["valleys"]
    assert right["end"][0] > 1
    assert left["end"][0] < -1
    assert right["loss"] < 0.7 * left["loss"]
    assert also_left["end"] == pytest.approx(left["end"], abs=0.05)


def test_backprop_matches_finite_differences(lesson):
    findings = lesson("descent")["gradient"]
    assert findings["difference"] < 1e-8
    assert findings["largest"] > 0.1


def test_tuned_adam_has_lower_loss_than_sgd(lesson):
    findings = lesson("descent")["race"]
    assert findings["Adam"]["loss"] < findings["SGD"]["loss"] / 5


def test_validation_loss_increases_with_overfitting(lesson):
    first, best, last = lesson("descent")["curves"].values()
    assert first["loss"] > best["loss"] > last["loss"]
    assert first["held_out"] > last["held_out"] > 1.1 * best["held_out"]


def test_networks_with_different_seeds_extrapolate_differently(lesson):
    findings = lesson("descent")["beyond"]
    assert max(findings["losses"]) < 1e-3
    assert findings["outside"] > 10 * findings["inside"]

"""Detection of Arm's dot-product instruction. `make test-arm` runs the Linux case on emulated processors."""

import ctypes
from types import SimpleNamespace

import pytest

from minigpt_kernels.cpu.target import describe_target, detect_extra_features

NEOVERSE_N1_HWCAP, CORTEX_A72_HWCAP = 0x119FFB, 0x8FB


@pytest.mark.parametrize(
    ("machine", "platform", "hwcap", "expected_features"),
    [
        ("aarch64", "linux", NEOVERSE_N1_HWCAP, ["+dotprod"]),
        ("aarch64", "linux", CORTEX_A72_HWCAP, []),
        ("arm64", "darwin", 0, ["+dotprod"]),
        ("aarch64", "win32", NEOVERSE_N1_HWCAP, []),
        ("x86_64", "linux", NEOVERSE_N1_HWCAP, []),
        ("x86_64", "darwin", 0, []),
    ],
)
def test_detect_extra_features(monkeypatch, machine, platform, hwcap, expected_features):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(getauxval=lambda entry: {16: hwcap}[entry]))
    assert detect_extra_features(machine, platform) == expected_features


@pytest.mark.parametrize(("features", "has_int8_dot"), [("-sve,+dotprod", True), ("-dotprod", False), ("", False)])
def test_neon_target_depends_on_cpu_features(features, has_int8_dot):
    assert bool(describe_target("aarch64", features).int8_dot) == has_int8_dot

"""The same kernels, compiled for older processors. Each target has its own cache entries, so its first run is slow."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from numba.core.codegen import get_host_cpu_features

HASWELL = "+sse,+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt,+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+lzcnt"
SCRIPT = Path(__file__).with_name("check_small_cases.py")


@pytest.mark.parametrize(("cpu", "features", "target"), [("haswell", HASWELL, "AVX2"), ("generic", "", "generic")])
def test_parity_on_older_instruction_sets(cpu, features, target):
    if platform.machine().lower() not in ("x86_64", "amd64"):
        if features:
            pytest.skip("only an x86 processor can run the AVX2 kernels")
        target = "NEON" if platform.machine().lower() in ("arm64", "aarch64") else target
    elif features and "+avx2" not in get_host_cpu_features().split(","):
        pytest.skip("this processor has no AVX2")
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    process = subprocess.run([sys.executable, SCRIPT, target], env=environment, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stdout + process.stderr
    assert sum(map(int, re.findall(r"(\d+) of \d+ passed", process.stdout))) > 300


def test_auto_falls_back_to_numpy_when_jit_is_disabled():
    script = "import minigpt; print(minigpt.get_backend('auto', 'int8').name)"
    process = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, capture_output=True
    )
    assert process.stdout.split() == [b"numpy"]

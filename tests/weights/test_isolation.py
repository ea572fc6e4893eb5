"""tests/conftest.py unsets the user's environment variables. Tests marked `weights` keep the hub variables."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HUB_VARIABLES = {"HF_HUB_ETAG_TIMEOUT": "77", "HTTPS_PROXY": "unused"}
OTHER_VARIABLES = {"NUMBA_DISABLE_JIT": "1", "MINIGPT_CACHE": "unused", "FORCE_COLOR": "1", "COLUMNS": "20"}
TESTS = f"""
import os, pytest
from huggingface_hub import constants

@pytest.mark.parametrize("is_marked", [False, pytest.param(True, marks=pytest.mark.weights), False])
def test_variables(is_marked):
    visible = {HUB_VARIABLES | OTHER_VARIABLES}.items() & os.environ.items()
    assert dict(visible) == ({HUB_VARIABLES} if is_marked else {{}})
    assert (constants.HF_HUB_ETAG_TIMEOUT == 77) == is_marked
"""


def test_only_marked_tests_inherit_hub_variables(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "conftest.py", tmp_path)
    (tmp_path / "test_variables.py").write_text(TESTS)
    environment = os.environ | HUB_VARIABLES | OTHER_VARIABLES
    process = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, env=environment, capture_output=True)
    assert process.returncode == 0, process.stdout.decode()

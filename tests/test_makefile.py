"""The Makefile rejects a Python older than 3.15, both for a new virtual environment and for an existing one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix" or not shutil.which("make"), reason="needs make and a POSIX shell")


def write_mock_python(path, version):
    """Write an executable that runs `python -c CODE` with `sys.version_info` set to `version`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "import sys; sys.version_info = {version}; $2"\n')
    path.chmod(0o755)


def run_make(*arguments):
    return subprocess.run(["make", *arguments], cwd=Path(__file__).parents[1], capture_output=True, encoding="utf-8")


def test_unsupported_python_creates_no_environment(tmp_path):
    write_mock_python(tmp_path / "python", (3, 14))
    process = run_make("demo", f"PYTHON={tmp_path}/python", f"VENV={tmp_path}/venv")
    assert process.returncode != 0
    assert "is not Python 3.15 or later" in process.stderr
    assert not (tmp_path / "venv").exists()


@pytest.mark.parametrize(("version", "is_accepted"), [((3, 14), False), ((3, 15), True)])
def test_existing_environment_is_checked_and_not_reinstalled(tmp_path, version, is_accepted):
    write_mock_python(tmp_path / "bin/python", version)
    (tmp_path / "pyvenv.cfg").touch()
    (tmp_path / "installed-cpu").touch()
    process = run_make(f"{tmp_path}/installed-cpu", f"VENV={tmp_path}")
    assert (process.returncode == 0) == is_accepted
    assert ("has no Python 3.15 or later" in process.stderr) != is_accepted
    assert "pip install" not in process.stdout

"""`minigpt train` sets the fields that a user adds to Config, in an edited copy of the package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import minigpt

ADDED_FIELDS = """\
    n_kv_head: int | None = None
    logit_scale: float = 1.0
    use_bias: bool = True
    gate: Literal["relu", "gelu"] = "gelu"
    window_sizes: tuple[int, ...] = ()
"""
EDITS = [
    ("model/config.py", "\n    def __post_init__", ADDED_FIELDS + "\n    def __post_init__"),
    ("model/config.py", "import Any", "import Any, Literal"),
    ("model/gpt2.py", "    return logits, backward", "    return logits * ctx.config.logit_scale, backward"),
    ("model/gpt2.py", "linear_backward(d_logits,", "linear_backward(d_logits * ctx.config.logit_scale,"),
]
PREAMBLE = """
import sys
sys.modules["matplotlib"] = None
from minigpt.cli import main

def run_command(arguments):
    try:
        main(arguments.split())
    except SystemExit as exit:
        return exit.code or 0

def load_model(name):
    import minigpt
    return minigpt.load(name, "numpy")

NEW_MODEL = "train text.txt --backend numpy --layers 1 --width 16 --context 8 --steps 4"
"""


@pytest.fixture(scope="module")
def package_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("edited")
    shutil.copytree(Path(minigpt.__file__).parent, directory / "minigpt", ignore=shutil.ignore_patterns("__pycache__"))
    for name, old, new in EDITS:
        path = directory / "minigpt" / name
        source = path.read_text(encoding="utf-8")
        assert source.count(old) == 1, f"{name} must contain {old!r} once"
        path.write_text(source.replace(old, new), encoding="utf-8")
    return directory


@pytest.fixture
def run_script(package_directory, tmp_path):
    """Return a function that runs a script in tmp_path with the edited package, and asserts that it succeeds."""
    (tmp_path / "text.txt").write_text("abc def " * 40, encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(package_directory), *sys.path]), "COLUMNS": "160"}

    def run_script_process(script):
        command = sys.executable, "-c", PREAMBLE + script
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8")
        assert process.returncode == 0, process.stderr
        return process

    return run_script_process


def test_help_lists_added_fields_without_importing_numpy(run_script):
    help_text = run_script("assert run_command('train --help') == 0\nassert 'numpy' not in sys.modules").stdout
    assert re.search(r"--n-kv-head .* Config\.n_kv_head: None by default", help_text)
    assert re.search(r"--use-bias +--no-use-bias .* Config\.use_bias: True by default", help_text)


def test_flags_toml_and_keywords_set_added_fields(run_script, tmp_path):
    toml = "n-kv-head = 2\nlogit_scale = 5\nuse-bias = false\ngate = 'relu'\nwindow-sizes = [4, 8]\n"
    (tmp_path / "run.toml").write_text(toml, encoding="utf-8")
    run_script("""
from minigpt.training.pretraining import train_on_text
flags = "--n-kv-head 2 --logit-scale 3 --no-use-bias --gate relu --window-sizes [4,8]"
assert run_command(f"{NEW_MODEL} --out flags {flags}") == 0
assert run_command(f"{NEW_MODEL} --out toml --config run.toml --logit-scale 3") == 0
fields = {"n_kv_head": 2, "logit_scale": 3, "use_bias": False, "gate": "relu", "window_sizes": [4, 8]}
train_on_text(["text.txt"], "keywords", backend="numpy", layers=1, width=16, context=8, steps=4, **fields)
for name in "flags", "toml", "keywords":
    model = load_model(name)
    actual = {field: getattr(model.config, field) for field in fields}
    assert actual | {"window_sizes": list(actual["window_sizes"])} == fields, actual
    assert model.weights.flat.tobytes() == load_model("flags").weights.flat.tobytes()
""")


def test_added_field_applies_to_a_pretrained_model(run_script, tiny_directory, tmp_path):
    shutil.copytree(tiny_directory, tmp_path / "base")
    run_script("""
import numpy as np
assert run_command("train text.txt --backend numpy --model base --out run --steps 1 --lr 0 --logit-scale 2") == 0
np.testing.assert_array_equal(load_model("run").logits([1, 2]), 2 * load_model("base").logits([1, 2]))
""")


def test_resumed_run_keeps_added_fields(run_script):
    process = run_script("""
flags = "--logit-scale 3 --window-sizes [4]"
assert run_command(f"{NEW_MODEL} {flags} --out uninterrupted") == 0
assert run_command(f"{NEW_MODEL} {flags} --out resumed --stop-at 1") == 0
assert run_command("train --backend numpy --out resumed --resume --logit-scale 2") == 1
assert run_command(f"train --backend numpy --out resumed --resume {flags} --stop-at 2") == 0
assert run_command("train --backend numpy --out resumed --resume") == 0
assert load_model("resumed").config.logit_scale == 3
assert load_model("resumed").weights.flat.tobytes() == load_model("uninterrupted").weights.flat.tobytes()
""")
    assert "error: a resumed run keeps its logit_scale (3.0), and cannot change it to 2.0\n" in process.stderr


def test_value_of_the_wrong_type_is_rejected(run_script, tmp_path):
    (tmp_path / "run.toml").write_text("n-kv-head = 'two'", encoding="utf-8")
    process = run_script("""
assert run_command(f"{NEW_MODEL} --out run --config run.toml") == 1
assert run_command(f"{NEW_MODEL} --out run --gate tanh") == 1
""")
    assert process.stderr.splitlines() == [
        "error: n_kv_head must be a valid integer, not 'two'",
        "error: gate must be 'relu' or 'gelu', not 'tanh'",
    ]
    assert not (tmp_path / "run").exists()

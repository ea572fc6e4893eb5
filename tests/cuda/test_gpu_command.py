"""The parts of benchmarks/gpu.py that run without a GPU."""

import json
import sys

import pytest

from benchmarks import gpu as command
from benchmarks.engines import on_gpu


def create_python_step(script, timeout_seconds=3600):
    return command.Step(timeout_seconds, [sys.executable, "-c", script])


def run_main(monkeypatch, output_directory):
    monkeypatch.setattr(sys, "argv", ["gpu", "--out", str(output_directory)])
    monkeypatch.setattr(sys, "path", sys.path.copy())  # the command changes both search paths
    monkeypatch.setenv("PYTHONPATH", "")
    with pytest.raises(SystemExit) as exit:
        command.main()
    return exit.value.code


def test_timeouts_sum_to_under_eight_minutes():
    assert sum(step.timeout_seconds for step in command.STEPS.values()) <= 8 * 60 - 15


def test_command_fails_without_gpu(machine, monkeypatch, tmp_path):
    machine.device_count = 0
    assert "no usable GPU" in run_main(monkeypatch, tmp_path)


def test_failed_step_keeps_measurements_and_later_steps_run(machine, monkeypatch, tmp_path, capsys):
    steps = {
        "hangs": create_python_step("import time; time.sleep(3600)", timeout_seconds=0),
        "absent": command.Step(1, ["no-such-sanitizer"]),
        "minigpt": create_python_step("print('measured: [\"decode\", 300]'); exit(1)"),
        "pytorch-graphs": create_python_step("print('a warning\\nmeasured: [\"decode\", 200]')"),
    }
    monkeypatch.setattr(command, "STEPS", steps)
    assert run_main(monkeypatch, tmp_path) == 1
    assert "1.50× as fast: MISSES the target of 2×" in capsys.readouterr().out
    report = json.loads((tmp_path / "gpu.json").read_text(encoding="utf-8"))
    assert report["outcomes"] == {
        "hangs": f"timed out after 0 s: see {tmp_path / 'gpu-hangs.log'}",
        "absent": "no-such-sanitizer is not on the PATH",
        "minigpt": f"failed: see {tmp_path / 'gpu-minigpt.log'}",
        "pytorch-graphs": "passed",
    }
    assert report["tokens_per_second"] == {
        "hangs": {},
        "absent": {},
        "minigpt": {"decode": 300},
        "pytorch-graphs": {"decode": 200},
    }


def test_minigpt_workloads_launch_expected_kernels(machine, monkeypatch):
    monkeypatch.setattr(on_gpu, "REPETITIONS", 1)
    sizes = {"vocab_size": 41, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1}
    throughputs = dict(on_gpu.measure_minigpt(sizes, batch_size=1, new_token_count=2)) | dict(
        on_gpu.measure_tokenization(500)
    )
    assert list(throughputs) == ["decode", "sampled", "training", "tokenize on GPU", "tokenize on CPU"]
    assert "merge_words" in machine.launched_kernels
    assert "attention<bf16>" in machine.launched_kernels

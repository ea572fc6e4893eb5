"""Data-parallel training under mpiexec, and the detection of launchers."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from types import SimpleNamespace

import numpy as np
import pytest

from minigpt import MiniGPTError
from minigpt.training.process_group import SINGLE_PROCESS, init_process_group

NUMPY = "--backend", "numpy"
SLURM_ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_PROCID": "0"}


@pytest.fixture
def run_two_ranks(require_posix):
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
    assert mpiexec, "the dev extra supplies mpiexec"
    return lambda arguments: subprocess.run(
        [mpiexec, "-n", "2", *arguments], capture_output=True, text=True, timeout=600
    )


@pytest.mark.parametrize("launcher_flags", [[], ["-pmi-port"]], ids=["PMI_FD", "PMI_PORT"])
def test_two_ranks_match_single_process(run_two_ranks, build_command, run_training, read_weights, launcher_flags):
    flags = "--steps", 6, "--dropout", 0.2, "--precision", "float64", "--accumulate", 2
    process = run_two_ranks(
        [*launcher_flags, *build_command("two", *flags)]
    )  # with a batch of 3, the shards are unequal
    assert process.returncode == 0, process.stderr
    expected = run_training("one", steps=6, dropout=0.2, precision="float64", accumulate=2)
    np.testing.assert_allclose(read_weights("two"), read_weights("one"), atol=1e-10)
    assert process.stdout.count("val_loss") == 1
    assert f"val_loss {expected['val_loss']:.3f}" in process.stdout


@pytest.mark.parametrize("failure_code", ["os.kill(os.getpid(), 9)", "1 / 0"])
def test_failed_rank_aborts_the_job_and_preserves_the_checkpoint(
    run_two_ranks, build_command, run_training, read_weights, tmp_path, failure_code
):
    setup_code = (
        "import os, minigpt; update = minigpt.Trainer.apply_gradients\n"
        "def fail_or_update(trainer):\n"
        f"    if trainer.process_group.rank == 1 and trainer.update_count == 3: {failure_code}\n"
        "    update(trainer)\n"
        "minigpt.Trainer.apply_gradients = fail_or_update"
    )
    flags = "--steps", 6, "--eval-every", 2, "--precision", "float64"
    assert run_two_ranks(build_command("run", *flags, setup_code=setup_code)).returncode != 0
    assert (tmp_path / "run" / "state-2.safetensors").exists()
    run_training("run", resume=True)
    run_training("one", steps=6, precision="float64")
    np.testing.assert_allclose(read_weights("run"), read_weights("one"), atol=1e-10)


@pytest.mark.parametrize(
    "environment",
    [
        SLURM_ALLOCATION | {"SLURM_STEP_NUM_TASKS": "2", "PMIX_RANK": "0"},
        SLURM_ALLOCATION | {"SLURM_STEP_NUM_TASKS": "2"},
        SLURM_ALLOCATION | {"PMIX_RANK": "0"},
        {"PMIX_RANK": "0"},
        {"OMPI_COMM_WORLD_SIZE": "2"},
    ],
    ids=["srun --mpi=pmix", "srun --mpi=none", "PMIx in Slurm", "PMIx", "Open MPI"],
)
def test_unsupported_launcher_is_rejected(require_posix, build_command, tmp_path, environment):
    process = subprocess.run(
        build_command("run", "--steps", 1), env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert process.returncode != 0
    # MPICH itself aborts in MPI_Init when it sees PMIX_RANK.
    assert ("PMI" if "PMIX_RANK" in environment else "reports a world size of 1") in process.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "environment",
    [
        SLURM_ALLOCATION,
        SLURM_ALLOCATION | {"SLURM_STEP_NUM_TASKS": "1", "PMIX_RANK": "0"},
        SLURM_ALLOCATION | {"SLURM_STEP_NUM_TASKS": "2", "PMIX_RANK": "0", "SLURM_PTY_PORT": "40000"},
        SLURM_ALLOCATION | {"SLURM_STEP_NUM_TASKS": "2", "PMI_SIZE": "1"},
    ],
    ids=["sbatch", "srun -n 1", "srun --pty", "mpiexec -n 1"],
)
def test_single_process_in_a_slurm_allocation_needs_no_mpi(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with init_process_group() as process_group:
        assert process_group is SINGLE_PROCESS


@pytest.mark.parametrize("variable", ["PMIX_RANK", "PMI_PORT"])
def test_unknown_world_size_is_not_assumed_to_be_one(monkeypatch, variable):
    mpi = SimpleNamespace(COMM_WORLD=SimpleNamespace(rank=0, size=1), get_vendor=lambda: ("Open MPI", (5, 0, 0)))
    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(MPI=mpi))
    monkeypatch.setitem(sys.modules, "mpi4py.run", SimpleNamespace(set_abort_status=None))
    monkeypatch.setenv(variable, "0")
    with pytest.raises(MiniGPTError, match="reports a world size of 1"), init_process_group():
        pass
    mpi.COMM_WORLD.size = 2
    with init_process_group() as process_group:
        assert process_group.size == 2


def test_invalid_world_size_names_its_variable(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "two")
    with pytest.raises(MiniGPTError, match="PMI_SIZE must be a positive integer, not 'two'"), init_process_group():
        pass


@pytest.mark.parametrize("variable", ["PMI_SIZE", "PMI_PORT", "PMIX_RANK", "SLURM_STEP_NUM_TASKS"])
def test_parallel_launch_without_mpi4py_names_the_extra(monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(MiniGPTError, match=r"\.\[mpi\]"), init_process_group():
        pass


def test_ppo_runs_on_two_ranks_and_reports_once(run_two_ranks, tiny_directory, cli, tmp_path):
    (data := tmp_path / "pairs.jsonl").write_text(json.dumps({"prompt": "a", "chosen": "b", "rejected": "c"}))
    assert cli("reward", data, "--out", tmp_path / "rm", "-m", tiny_directory, "--steps", 1, *NUMPY).code == 0
    script = "import sys; sys.modules['matplotlib'] = None; from minigpt.cli import main; main()"
    arguments = "ppo", data, "--reward", tmp_path / "rm", "--out", tmp_path / "ppo", "-m", tiny_directory, *NUMPY
    process = run_two_ranks([sys.executable, "-c", script, *map(str, arguments), "--steps", "1", "--batch", "3"])
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("val_reward") == 1
    assert process.stdout.count("before") == 1

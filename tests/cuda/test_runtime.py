"""Backend selection, argument validation and CUDA graphs, on emulated machines with missing or faulty components."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigpt
from minigpt import MiniGPTError
from minigpt.generation.runner import Chunk
from minigpt.ops.arrays import Linear
from minigpt.ops.sampling import SamplingParams
from minigpt.training import memory


def create_ones(ops, *shape, dtype=np.float32):
    return ops.from_numpy(np.ones(shape, dtype))


@pytest.mark.parametrize(
    ("missing", "cause"),
    [
        ("cupy", 'pip install ".[cuda13]"'),
        ("library", "libcudart.so.13: cannot open shared object file"),
        ("gpu", "no CUDA-capable device"),
        ("capability", "compute capability 7.5"),
    ],
)
def test_missing_requirement_raises_one_line_error(machine, cli, tiny_directory, tmp_path, monkeypatch, missing, cause):
    if missing == "cupy":
        sys.modules["cupy"] = None
    elif missing == "library":  # as CuPy's __init__.py reports it
        (tmp_path / "cupy.py").write_text(f"raise ImportError('\\n=====\\nFailed') from OSError({cause!r})", "utf-8")
        monkeypatch.syspath_prepend(tmp_path)
        del sys.modules["cupy"]
    machine.device_count, machine.capability = int(missing != "gpu"), "75" if missing == "capability" else "90"
    result = cli("generate", "abc", "--model", tiny_directory, "--backend", "cupy")
    assert result.code == 1
    assert cause in result.err
    assert result.err.count("\n") == 1
    assert minigpt.get_backend("auto").name == "numba"
    assert not machine.launched_kernels


def test_auto_runs_self_check_once(machine, cli):
    assert minigpt.get_backend("auto").name == "cupy"
    from minigpt_kernels.cuda.launch import KERNELS

    all_kernels = {name for names in KERNELS.values() for name in names}
    assert all_kernels - set(machine.launched_kernels) == {"merge_words"}  # which would need Numba
    machine.launched_kernels.clear()
    assert minigpt.get_backend("auto", "bfloat16").name == "cupy"
    assert machine.launched_kernels == ["add"]
    assert minigpt.get_backend("auto", "int8").name == "numba"
    assert "Emulator, 80 GiB" in cli("info").out


def test_auto_skips_gpu_that_fails_self_check(machine, caplog):
    machine.mutate_source = lambda source: source.replace("token * width + c, width - c, load", "token, 1, load")
    assert minigpt.get_backend("auto").name == "numba"
    assert "embedding differs from the reference" in caplog.text


@pytest.mark.parametrize("precision", ["int8", "int4", "float64"])
def test_backend_rejects_unsupported_precision(machine, precision):
    with pytest.raises(MiniGPTError, match=f"cupy backend does not run {precision}"):
        minigpt.get_backend("cupy", precision)


def test_out_of_memory_error_leaves_trainer_usable(machine, tiny_model):
    model, batch = tiny_model("cupy"), np.ones((4, 17), int)
    trainer, expected = minigpt.Trainer(model), minigpt.Trainer(tiny_model()).step(batch)
    machine.memory = 10_000
    with pytest.raises(MiniGPTError, match=r"memory are exhausted .* smaller batch"):
        trainer.step(batch)
    machine.memory = 1 << 30
    assert trainer.step(batch) == pytest.approx(expected, rel=1e-5)


def test_host_memory_check_excludes_gpu_activations(machine, monkeypatch):
    monkeypatch.setattr(memory, "get_available_bytes", lambda: 4 << 30)
    memory.check_memory(minigpt.get_backend("cupy"), minigpt.Config(), "bfloat16", batch=16, context=1024)
    with pytest.raises(MiniGPTError, match="GB"):
        memory.check_memory(minigpt.get_backend("numpy"), minigpt.Config(), "bfloat16", batch=16, context=1024)


@pytest.mark.parametrize("variable", ["MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"])
@pytest.mark.parametrize(("rank", "device_id"), [(0, 0), (3, 3), (5, 1)])
def test_local_rank_selects_device_in_every_thread(machine, monkeypatch, variable, rank, device_id):
    machine.device_count = 4
    monkeypatch.setenv(variable, str(rank))
    ops = minigpt.get_backend("cupy")
    x = create_ones(ops, 5, 5)
    with ThreadPoolExecutor(1) as pool:
        product = pool.submit(ops.linear, x, Linear(x, None)).result()
    assert product.allocation.device_id == device_id
    np.testing.assert_array_equal(ops.to_numpy(product), np.full((5, 5), 5))


def test_launcher_rejects_invalid_arguments(machine):
    ops = minigpt.get_backend("cupy")
    table = create_ones(ops, 4, 4)
    with pytest.raises(TypeError, match="ids must be a device array of int32"):
        ops.embedding(create_ones(ops, 2, dtype=np.int64), table)
    with pytest.raises(TypeError, match=r"x must be a device array of float32, not numpy\.ndarray"):
        ops.gelu(np.ones(4, np.float32))
    with pytest.raises(TypeError, match="d_table must be contiguous"):
        ops.embedding_backward(table, create_ones(ops, 4, dtype=np.int32), table.T)
    with pytest.raises(TypeError, match="must have the same shape"):
        ops.add(table, table[:2])


def test_graph_replay_copies_strided_input(machine):
    ops = minigpt.get_backend("cupy")
    x = create_ones(ops, 2, 3)
    replay = ops.capture(ops.add, x.T, x.T)
    x[0] = 4
    assert ops.to_numpy(replay()).tolist() == [[8, 2]] * 3


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_decode_graph_has_five_kernels_per_block(machine, tiny_model, precision):
    """The emulator rejects any allocation or host transfer during capture."""
    scheduler = tiny_model("cupy", precision).create_scheduler(1, 4)
    for position in range(2):
        machine.launched_kernels.clear()
        allocations_before = machine.allocation_count
        scheduler.runner.run_forward(scheduler.params, [Chunk(0, position, [1], 1)])
    block = ["gemv", "cached_attention", "gemv", "gemv", "gemv"]
    assert [name.partition("<")[0] for name in machine.launched_kernels] == ["embedding"] * 2 + [
        "add",
        *block * 2,
        "gemv",
    ]
    assert machine.allocation_count == allocations_before + 1  # the step's inputs


def test_kernels_support_64_bit_offsets(machine):
    """Each array is about 20 GB, but only a few of its pages are accessed."""
    from minigpt_kernels.cuda.device import empty

    ops, rng = minigpt.get_backend("cupy"), np.random.default_rng(0)
    values, ids = rng.standard_normal((5, 12), np.float32), np.arange(5, dtype=np.int32)

    logits = empty((5, 2**30))[:, :12]
    logits[...] = ops.from_numpy(values)
    scores, _ = ops.log_probs(logits, ops.from_numpy(ids))
    np.testing.assert_allclose(ops.to_numpy(scores), minigpt.Backend.log_probs(values, ids)[0], rtol=1e-5)
    assert ops.sample(logits, [SamplingParams(0, 12, 1, 0)] * 5) == values.argmax(axis=1).tolist()

    table, ids_near_end = empty((2**29, 12)), ops.from_numpy(2**29 - 5 + ids)
    table[-5:] = 0
    ops.embedding_backward(ops.from_numpy(values), ids_near_end, table)
    np.testing.assert_array_equal(
        [ops.to_numpy(table[-5:]), ops.to_numpy(ops.embedding(ids_near_end, table))], [values] * 2
    )

    cache = empty((2**26 + 1, 8, 2, 1, 4))
    ops.cached_attention(ops.from_numpy(values), cache, ops.from_numpy(0 * ids + 2**26), ops.from_numpy(ids))
    np.testing.assert_array_equal(ops.to_numpy(cache[-1, :5]).reshape(5, 8), values[:, 4:])

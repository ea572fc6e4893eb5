"""Calibration results are cached, and invalidated when the weights change."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigpt
from minigpt.ops.backend import Backend
from minigpt.quantisation import disk_cache
from minigpt.quantisation import model as quantisation_model

IDS = np.arange(10)


@pytest.mark.skipif(os.name != "posix", reason="file modes are POSIX's")
def test_cache_is_private(tiny_model, cache_directory):
    cache_directory.mkdir(0o755)
    tiny_model(precision="int8").quantise_weights()
    (file,) = cache_directory.iterdir()
    assert stat.S_IMODE(cache_directory.stat().st_mode) == 0o700
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


@pytest.mark.parametrize(("precision", "speculative", "bits"), [("int8", False, [8]), ("bfloat16", True, [16, 4])])
def test_load_quantises_and_inference_does_not(tiny_directory, calibration_calls, precision, speculative, bits):
    model = minigpt.load(tiny_directory, "numpy", precision, speculative)
    assert [config.blocks.bits for config in calibration_calls] == bits
    model.generate("abc", 5)
    assert len(calibration_calls) == len(bits)


def test_load_for_training_does_not_quantise(tiny_directory, calibration_calls):
    minigpt.Trainer(minigpt.load(tiny_directory, "numpy", "bfloat16", quantise=False)).step(IDS[None])
    assert calibration_calls == []


FORK_SCRIPT = """
import os, signal, sys, threading
import numpy as np, minigpt
from minigpt.quantisation import calibration, disk_cache

disk_cache.read_entry = lambda key: None
model = minigpt.load(sys.argv[1], sys.argv[2], "int8", quantise=False)
parent, is_calibrating, has_forked = os.getpid(), threading.Event(), threading.Event()
quantise_matrix = calibration.quantise_matrix

def block_quantisation(*arguments):
    if os.getpid() == parent:
        is_calibrating.set()
        has_forked.wait()
    return quantise_matrix(*arguments)

calibration.quantise_matrix = block_quantisation
thread = threading.Thread(target=model.quantise_weights)
thread.start()
is_calibrating.wait()
if (child := os.fork()) == 0:
    signal.alarm(300)  # ends a deadlock
    print(model.logits([1, 2]).tolist(), flush=True)
    os._exit(0)
has_forked.set()
status = os.waitpid(child, 0)[1]
thread.join()
print(model.logits([1, 2]).tolist())
sys.exit(status)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_child_forked_during_calibration_matches_parent_logits(tiny_directory, backend):
    command = [sys.executable, "-c", FORK_SCRIPT, tiny_directory, backend]
    child_logits, parent_logits = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    assert child_logits == parent_logits


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_second_model_reads_the_cached_weights(tiny_model, calibration_calls, cache_directory, precision):
    assert np.array_equal(tiny_model(precision=precision).logits(IDS), tiny_model(precision=precision).logits(IDS))
    assert len(calibration_calls) == len(list(cache_directory.iterdir())) == 1


def test_builtin_backends_share_an_entry_and_custom_backend_does_not(tiny_model, calibration_calls):
    class CustomBackend(Backend):
        pass

    for backend, total in [("numba", 1), ("numpy", 1), (CustomBackend(), 2)]:
        tiny_model(backend, "int8").logits(IDS)
        assert len(calibration_calls) == total


def test_training_and_saving_never_calibrate(tiny_model, calibration_calls, tmp_path):
    model = tiny_model(precision="bfloat16")
    minigpt.Trainer(model).step(IDS[None])
    model.save(tmp_path / "model")
    assert model.bytes_per_token < tiny_model().bytes_per_token
    assert calibration_calls == []


def test_two_threads_calibrate_once(tiny_model, calibration_calls):
    model = tiny_model(precision="int4")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(model.logits, [IDS, IDS])
    assert np.array_equal(first, second)
    assert len(calibration_calls) == 1


def test_one_bit_change_to_any_parameter_recalibrates(tiny_model, calibration_calls):
    model = tiny_model(precision="int8", n_layer=1)
    model.logits(IDS)
    for count, name in enumerate(model.weights.named, start=2):
        with model.weights.editing() as named:
            named[name].reshape(-1).view(np.uint32)[-1] ^= 1
        model.logits(IDS)
        assert len(calibration_calls) == count


def test_key_covers_config_and_architecture(tiny_model, calibration_calls, monkeypatch):
    tiny_model(precision="int8").logits(IDS)
    tiny_model(precision="int8", n_head=4).logits(IDS)
    monkeypatch.setattr(quantisation_model, "get_architecture_key", lambda config: "changed")
    tiny_model(precision="int8").logits(IDS)
    assert len(calibration_calls) == 3


def test_inference_uses_the_trained_weights(tiny_model, backend, tmp_path):
    model = tiny_model(backend, "bfloat16")
    trainer = minigpt.Trainer(model, learning_rate=0.05)
    for _ in range(2):
        before = model.logits(IDS)
        trainer.step(IDS[None])
        model.save(tmp_path)  # the same directory each time
        expected = minigpt.load(tmp_path, "numpy").logits(IDS)
        for actual in model.logits(IDS), minigpt.load(tmp_path, backend, "bfloat16").logits(IDS):
            assert np.abs(actual - expected).max() < 0.1 * np.abs(before - expected).max()


def test_in_place_edit_fails_or_is_detected(tiny_model):
    model, exact = tiny_model(precision="bfloat16"), tiny_model()
    before = model.logits(IDS)
    for array in model.weights.named["h.0.mlp.c_fc.weight"], model.weights.params.lm_head.weight:
        with pytest.raises(ValueError, match="read-only"):
            array[0, 0] = 1
    model.weights.flat *= 0.5
    exact.weights.flat *= 0.5
    assert np.abs(model.logits(IDS) - exact.logits(IDS)).max() < 0.01 < np.abs(before - exact.logits(IDS)).max()


CORRUPTIONS = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[:-100],
    "one bit of the numbers": lambda data: data[:-100] + bytes([data[-100] ^ 1]) + data[-99:],
    "a name": lambda data: data.replace(b"0.offset", b"0.offsat"),
    "a type": lambda data: data.replace(b'"F32"', b'"I32"', 1),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_entry_is_rebuilt(tiny_model, calibration_calls, cache_directory, corruption):
    expected = tiny_model(precision="int4").logits(IDS)
    (file,) = cache_directory.iterdir()
    file.write_bytes(CORRUPTIONS[corruption](file.read_bytes()))
    for _ in range(2):
        assert np.array_equal(tiny_model(precision="int4").logits(IDS), expected)
        assert len(calibration_calls) == 2


def test_renamed_entry_of_another_model_is_ignored(tiny_model, cache_directory):
    expected = tiny_model(precision="int4").logits(IDS)
    (file,) = cache_directory.iterdir()
    file.unlink()
    tiny_model(precision="int4", seed=1).logits(IDS)
    next(cache_directory.iterdir()).rename(file)
    assert np.array_equal(tiny_model(precision="int4").logits(IDS), expected)


def test_unwritable_cache_logs_a_warning(tiny_model, calibration_calls, cache_directory, caplog):
    cache_directory.write_bytes(b"a file where the directory should be")
    model = tiny_model(precision="int8")
    assert np.array_equal(model.logits(IDS), model.logits(IDS))
    assert len(calibration_calls) == 1
    assert "MINIGPT_CACHE" in caplog.text


def test_failed_write_creates_no_file(tiny_model, cache_directory, monkeypatch):
    def raise_enospc(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(disk_cache.safetensors.numpy, "save_file", raise_enospc)
    tiny_model(precision="int8").logits(IDS)
    assert list(cache_directory.iterdir()) == []


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_FILES"])
def test_least_recently_used_entry_is_evicted(tiny_model, calibration_calls, cache_directory, monkeypatch, limit):
    for seed in 0, 1:
        tiny_model(precision="int8", seed=seed).logits(IDS)
    for file in cache_directory.iterdir():
        os.utime(file, (1, 1))
    monkeypatch.setattr(disk_cache, limit, 2 if limit == "MAX_FILES" else 2.5 * file.stat().st_size)
    for seed in 0, 2, 0:
        tiny_model(precision="int8", seed=seed).logits(IDS)
    assert len(calibration_calls) == 3
    assert len(list(cache_directory.iterdir())) == 2


def test_long_calibration_is_logged_once(tiny_model, cache_directory, monkeypatch, caplog):
    monkeypatch.setattr(quantisation_model, "LOG_PARAMETER_THRESHOLD", 0)
    for _ in range(2):
        tiny_model(precision="int8").logits(IDS)
    assert caplog.text.count("calibrating") == 1

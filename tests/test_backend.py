"""Backend selection, and the invariants of the built-in backends."""

import inspect
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigpt
from minigpt import Backend, MiniGPTError
from minigpt.backend import OPERATIONS
from minigpt.ops.backend import list_inherited_operations


def run_python(script, *arguments):
    process = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, encoding="utf-8"
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_builtin_backends_override_every_operation(ops):
    assert list_inherited_operations(ops) == (list(OPERATIONS) if ops.name == "numpy" else [])


def test_signatures_match_the_reference(ops):
    def get_signatures(backend):
        return {
            name: [(p.name, p.kind, p.default) for p in inspect.signature(getattr(backend, name)).parameters.values()]
            for name in dir(Backend)
            if not name.startswith("_") and callable(getattr(Backend, name))
        }

    assert get_signatures(ops) == get_signatures(Backend())


def test_builtin_backend_is_a_static_subclass(ops):
    module = sys.modules[type(ops).__module__]
    assert isinstance(ops, Backend)
    assert getattr(module, type(ops).__name__) is type(ops)


def test_auto_selects_fastest_backend_for_precision():
    assert minigpt.get_backend("auto").name in ("numba", "cupy")
    assert minigpt.get_backend("auto", "int4").name == "numba"
    assert minigpt.get_backend("auto", "float64").name == "numpy"


def test_object_with_one_operation_is_adapted(tiny_model):
    class GeluOnlyBackend:
        def gelu(self, x):
            return np.maximum(x, 0)

    model = tiny_model(GeluOnlyBackend())
    assert model.ops.name == "GeluOnlyBackend"
    assert set(OPERATIONS) - set(list_inherited_operations(model.ops)) == {"gelu"}
    assert not np.allclose(model.logits([1, 2]), tiny_model().logits([1, 2]))


@pytest.mark.parametrize(
    ("choice", "precision", "cause"),
    [
        ("fast", "float32", "unknown backend 'fast'"),
        ("numpy", "int3", "unknown precision 'int3'"),
        ("numba", "float64", "does not run float64"),
        ("no_such_module:Mine", "float32", "no_such_module"),
        ("json:Mine", "float32", "Mine"),
        (object(), "float32", "not a backend"),
    ],
)
def test_invalid_backend_error_names_the_cause(choice, precision, cause):
    with pytest.raises(MiniGPTError, match=cause):
        minigpt.get_backend(choice, precision)


def test_threads_can_share_a_model(backend, tiny_model):
    model = tiny_model(backend, n_embd=40)

    def run_model(seed):
        ids = model.generate([seed], 16, seed=seed).ids
        return ids, model.logits(ids), model.gradients([ids])[1]["wte.weight"]

    expected, interval = list(map(run_model, range(8))), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(4) as pool:
            np.testing.assert_equal(list(pool.map(run_model, range(8))), expected)
    finally:
        sys.setswitchinterval(interval)


FORK_SCRIPT = """
import os, sys, threading, minigpt

model = minigpt.load(sys.argv[1], "numba")
generate = lambda: model.generate("abc", 30, seed=0).text
expected, finished = generate(), threading.Event()
busy = threading.Thread(target=lambda: all(generate() for _ in iter(finished.is_set, True)))
busy.start()  # so that some forks come in the middle of a kernel
for _ in range(5):
    if (child := os.fork()) == 0:
        os._exit(generate() != expected)
    print(os.waitpid(child, 0)[1])
finished.set()
busy.join()
print(int(generate() != expected))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_forked_child_can_use_parent_model(tiny_directory):
    assert run_python(FORK_SCRIPT, tiny_directory).split() == ["0"] * 6


IMPORT_SCRIPT = """
import sys, minigpt

assert "numpy" not in sys.modules
model = minigpt.load(sys.argv[1], "numpy")
model.generate("abc"), model.gradients([[1, 2]])
import minigpt.testing

print(*{"numba", "llvmlite", "cupy", "scipy", "matplotlib", "hypothesis", "torch"} & set(sys.modules))
"""


def test_numpy_backend_imports_no_optional_library(tiny_directory):
    assert run_python(IMPORT_SCRIPT, tiny_directory).split() == []

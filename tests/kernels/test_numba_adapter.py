"""Each use of Numba's private API. If a new release fails here, update cpu/numba_adapter.py and the version bound."""

import ast
import inspect
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

from minigpt_kernels.cpu import numba_adapter

EXPECTED_PARAMETERS = {
    "base:BaseContext.add_linking_libs": "self libs",
    "base:BaseContext.call_internal_no_propagate": "self builder fndesc sig args",
    "base:BaseContext.refresh": "self",
    "caching:Cache.load_overload": "self sig target_context",
    "caching:Cache.save_overload": "self sig data",
    "ccallback:CFunc": "pyfunc sig locals options pipeline_class",
    "codegen:CPUCodegen.magic_tuple": "self",
    "codegen:get_host_cpu_features": "",
    "compiler:CompileResult._reduce": "self",
    "dispatcher:Dispatcher._compilation_chain_init_hook": "self",
    "runtime:rtsys.initialize": "ctx",
    "serialize:dumps": "obj",
    "typing.templates:infer_global": "val typ kwargs",
}


class MemoryStorage(dict):
    read_entry = dict.get
    write_entry = dict.__setitem__


def increment(x):
    return x + 1


def run_python(script, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_CPU")} | variables
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


@pytest.mark.parametrize("name", EXPECTED_PARAMETERS)
def test_a_private_function_keeps_its_parameters(name):
    parameters = " ".join(inspect.signature(pkgutil.resolve_name(f"numba.core.{name}")).parameters)
    assert parameters == EXPECTED_PARAMETERS[name], f"Numba {numba.__version__} changed {name}: update numba_adapter.py"


def test_a_dispatcher_uses_the_storage():
    storage = MemoryStorage()
    dispatchers = [numba_adapter.create_dispatcher(increment, storage, {}) for _ in range(2)]
    assert [dispatcher(1) for dispatcher in dispatchers] == [2, 2]
    assert len(storage) == 1, "Numba no longer saves through Dispatcher._cache"
    assert dispatchers[1].stats.cache_hits, "Numba no longer loads through Dispatcher._cache"


def test_a_cfunc_uses_the_storage():
    storage = MemoryStorage()
    cfuncs = [numba_adapter.compile_cfunc(increment, numba.int64(numba.int64), storage, {}) for _ in range(2)]
    assert [cfunc.ctypes(1) for cfunc in cfuncs] == [2, 2]
    assert [cfunc.cache_hits for cfunc in cfuncs] == [0, 1], "Numba no longer uses CFunc._cache"


def test_a_cache_hit_does_not_import_the_compiler():
    script = """
import sys, numpy as np, minigpt
minigpt.get_backend("numba").bpe_encoder(np.arange(256), np.array([[97, 98, 256]]))("ab")
minigpt.get_backend("numba").gelu(np.ones(1, np.float32))
print("numba.np.linalg" in sys.modules)
"""
    run_python(script)  # fills the cache
    assert run_python(script) == "False"


@pytest.mark.parametrize(
    ("preamble", "variables", "is_added"),
    [("", {}, True), ("", {"NUMBA_CPU_FEATURES": ""}, False), ("import numba; numba.njit(lambda: 0)", {}, False)],
    ids=["default", "features set by the user", "code generator already created"],
)
def test_extra_features_are_reported_only_if_the_code_generator_has_them(preamble, variables, is_added):
    script = f"""{preamble}
from minigpt_kernels.cpu.numba_adapter import initialise_codegen
print(initialise_codegen(["+dotprod"]))
"""
    assert run_python(script, **variables).endswith("+dotprod") == is_added


def test_get_address_reads_the_data_pointer():
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    for view in x, x[1:, 2:], x.T, x[::-1], np.frombuffer(b"read-only", np.uint8):
        assert numba_adapter.get_address(view) == view.ctypes.data, f"NumPy {np.__version__} changed its array struct"


def test_no_other_module_imports_the_private_api():
    public_prefixes = "numba.types", "numba.extending", "numba.core.cgutils"  # as in Numba's extension guide
    imports = [
        (path.name, f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name)
        for path in Path(numba_adapter.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    importers = {file for file, name in imports if name.startswith("numba.") and not name.startswith(public_prefixes)}
    assert importers == {"numba_adapter.py"}

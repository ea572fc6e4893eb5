"""A kernel cache that is corrupt or cannot be written causes a recompilation, and never an error."""

import ast
import errno
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from minigpt_kernels.cpu import cache
from minigpt_kernels.cpu.jit import jit_function
from minigpt_kernels.cpu.launch import Kernel
from minigpt_kernels.cpu.pointers import Floats

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX file modes and resource limits")


def increment(x):
    return x + 1


def fill_array(task: int, scratch: Floats, out: Floats) -> None:
    out[task] = np.float32(7)


def run_dispatcher():
    """Call a new dispatcher, as a new process would, and return whether it was loaded from the cache."""
    dispatcher = jit_function(increment)
    assert dispatcher(6) == 7
    return bool(dispatcher.stats.cache_hits)


def run_kernel():
    kernel, out = Kernel(fill_array), np.zeros(3, np.float32)
    kernel(3, out)
    assert out.tolist() == [7, 7, 7]
    return bool(kernel.code.cache_hits)


def flip_middle_bit(contents):
    corrupt = bytearray(contents)
    corrupt[len(corrupt) // 2] ^= 1
    return corrupt


CORRUPTIONS = {
    "empty": lambda contents: b"",
    "truncated": lambda contents: contents[: len(contents) // 2],
    "zeroed": lambda contents: bytes(len(contents)),
    "bit flip": flip_middle_bit,
    "trailing bytes": lambda contents: contents + b"\0",
}


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    run_kernel()  # the thread pool's own routine goes to the usual cache
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("MINIGPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_logged_messages", set())
    cache.prepare_directory.cache_clear()
    yield tmp_path / "cache"
    cache.prepare_directory.cache_clear()


@pytest.mark.parametrize("run_function", [run_dispatcher, run_kernel])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corrupt_entry_is_recompiled_and_replaced(cache_root, run_function, corruption):
    assert not run_function()
    assert run_function()
    (path,) = cache_root.glob("kernels/*/*")
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert not run_function()
    assert run_function()


def test_the_contents_of_another_entry_are_not_loaded(cache_root):
    run_dispatcher()
    run_kernel()
    (source,), (destination,) = cache_root.glob("*/*/*.increment.*"), cache_root.glob("*/*/*.fill_array.*")
    destination.write_bytes(source.read_bytes())
    assert not run_kernel()


def test_each_signature_has_its_own_entry(cache_root):
    assert jit_function(increment)(1) == 2
    assert jit_function(increment)(1.5) == 2.5
    assert len(list(cache_root.glob("kernels/*/*"))) == 2


@pytest.mark.parametrize("name", cache.IMPORTED_CONSTANTS)
def test_changing_an_imported_constant_invalidates_the_cache(cache_root, monkeypatch, name):
    assert not run_kernel()
    assert run_kernel()
    monkeypatch.setitem(cache.IMPORTED_CONSTANTS, name, 2 * cache.IMPORTED_CONSTANTS[name])
    cache.prepare_directory.cache_clear()
    assert not run_kernel()


def test_the_cache_key_covers_every_imported_constant():
    imported_names = {
        alias.name
        for path in Path(cache.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("minigpt.")
        for alias in node.names
    }
    host_only_names = {"BFLOAT16"}  # a NumPy dtype, which compiled code never reads
    assert {name for name in imported_names if name.isupper()} - host_only_names == set(cache.IMPORTED_CONSTANTS)


@pytest.mark.parametrize("error_number", [errno.EROFS, errno.EACCES, errno.ENOSPC])
def test_a_write_error_is_logged_once(cache_root, monkeypatch, caplog, error_number):
    def raise_write_error(path, contents):
        raise OSError(error_number, os.strerror(error_number))

    assert not run_dispatcher()
    monkeypatch.setattr(Path, "write_bytes", raise_write_error)
    assert run_dispatcher()  # a read-only cache is still read
    assert not run_kernel()
    assert not run_kernel()
    (warning,) = [message for message in caplog.messages if "cannot write the kernel cache" in message]
    assert os.strerror(error_number) in warning
    assert "MINIGPT_CACHE" in warning


def test_a_cache_directory_that_cannot_be_created_is_logged(cache_root, caplog):
    cache_root.write_text("a regular file")
    assert not run_kernel()
    assert "cannot write the kernel cache" in caplog.text


@posix_only
def test_a_partial_write_is_recompiled_by_the_next_process(cache_root):
    script = """
import resource, sys
import numpy as np, minigpt
ops = minigpt.get_backend("numba")
if sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
print(ops.add(np.ones(1, np.float32), np.ones(1, np.float32)))
"""
    runs = [
        subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, encoding="utf-8")
        for arguments in (["limit the file size"], [], [])
    ]
    assert [run.stdout for run in runs] == ["[2.]\n"] * 3
    assert ["cannot write the kernel cache" in run.stderr for run in runs] == [True, False, False]
    assert ["compiling kernels" in run.stderr for run in runs] == [True, True, False]


@posix_only
def test_new_directories_are_private(cache_root):
    directory = cache.prepare_directory()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache_root, directory.parent, directory)] == [0o700] * 3


@posix_only
def test_an_existing_kernel_directory_becomes_private_and_the_root_keeps_its_mode(cache_root):
    for path in cache_root, cache_root / "kernels":
        path.mkdir()
        path.chmod(0o755)
    assert stat.S_IMODE(cache.prepare_directory().parent.stat().st_mode) == 0o700
    assert stat.S_IMODE(cache_root.stat().st_mode) == 0o755

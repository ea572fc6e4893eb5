"""The thread count and the available memory honour the limits of every ancestor cgroup, on a mock file tree."""

import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from minigpt import cgroups
from minigpt.training.memory import get_available_bytes
from minigpt_kernels.cpu import threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")

HOST_SIZE, GIB = 64, 2**30  # the mock host has 64 cores and 64 GiB


@pytest.fixture
def proc_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(HOST_SIZE))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_SIZE * GIB))
    monkeypatch.setattr(cgroups, "PROC_DIRECTORY", tmp_path)
    threads.count_usable_cores.cache_clear()
    yield tmp_path
    threads.count_usable_cores.cache_clear()


def write_tree(directory, version, cgroup, mount_root, limits):
    """Write a mock cgroup tree. `limits` maps a path below the mount point to a limit in cores and GiB, or None."""
    memberships = ["0::/"] if version == 1 else [f"0::{cgroup}"]
    mounts = ["22 1 8:1 / / rw - ext4 /dev/sda1 rw", f"30 22 0:26 {mount_root} {directory}/v2 rw - cgroup2 none rw"]
    if version == 1:
        memberships += [f"4:cpu,cpuacct:{cgroup}", f"3:memory:{cgroup}", "2:cpuset:/sibling"]
        for name in "cpu,cpuacct", "memory", "cpuset":
            mounts.append(f"31 22 0:27 {mount_root} {directory}/{name} rw shared:9 - cgroup cgroup rw,{name}")
    files = {"cgroup": "\n".join(memberships), "mountinfo": "\n".join(mounts)}
    for path, limit in limits.items():
        quota, byte_count = (int(limit * 100_000), int(limit * GIB)) if limit else (None, None)
        if version == 2:
            files[f"v2/{path}/cpu.max"] = f"{quota or 'max'} 100000"
            files[f"v2/{path}/memory.max"] = byte_count or "max"
        else:
            files[f"cpu,cpuacct/{path}/cpu.cfs_quota_us"] = quota or -1
            files[f"cpu,cpuacct/{path}/cpu.cfs_period_us"] = 100_000
            files[f"memory/{path}/memory.limit_in_bytes"] = byte_count or 2**63 - 4096
    for name, contents in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{contents}\n")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("cgroup", "mount_root", "limits", "expected_limit"),
    [
        pytest.param("/", "/", {".": 4}, 4, id="container root"),
        pytest.param("/a/b/c", "/", {"a": None, "a/b": None, "a/b/c": 3}, 3, id="own cgroup"),
        pytest.param("/a/b/c", "/", {"a": 2, "a/b": None, "a/b/c": 8}, 2, id="ancestor"),
        pytest.param("/a/b", "/", {".": 5, "a": 6}, 5, id="mount point"),
        pytest.param("/a", "/", {"a": None, "a/child": 1, "sibling": 1}, HOST_SIZE, id="no limit"),
        pytest.param("/a", "/", {"a": 100}, HOST_SIZE, id="above the host"),
        pytest.param("/docker/id/job", "/docker/id", {".": 8, "job": 2}, 2, id="mounted subtree"),
        pytest.param("/pod:a/b", "/", {"pod:a": 2.5}, 2.5, id="fraction"),
        pytest.param("/a", "/", {"a": 0.5}, 0.5, id="less than one core"),
    ],
)
def test_minimum_ancestor_limit_applies(proc_directory, version, cgroup, mount_root, limits, expected_limit):
    write_tree(proc_directory, version, cgroup, mount_root, limits)
    assert threads.count_usable_cores() == max(int(expected_limit), 1)
    assert get_available_bytes() == expected_limit * GIB


def test_a_system_without_cgroups_has_no_limit(proc_directory):
    assert threads.count_usable_cores() == HOST_SIZE
    assert get_available_bytes() == HOST_SIZE * GIB

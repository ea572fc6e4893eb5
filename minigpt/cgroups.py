"""This process's Linux control group (cgroup) and its memory limit. A limit on any ancestor applies too."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC_DIRECTORY = Path("/proc/self")
LIMIT_FILES = "memory.max", "memory.limit_in_bytes"  # in cgroup v2 and v1


def list_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its visible ancestors, in the v2 and v1 hierarchies."""
    try:
        cgroups, mounts = (os.fsdecode((PROC_DIRECTORY / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except OSError:  # not Linux
        return
    for line in cgroups.splitlines():
        _, controllers, cgroup = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for mount in mounts.splitlines():
            _, _, _, root, mount_point, *_, filesystem, _, options = mount.split(" ")
            is_v1_mount = filesystem == "cgroup" and controller in options.split(",")
            is_matching_mount = is_v1_mount if controllers else filesystem == "cgroup2"
            if is_matching_mount and PurePosixPath(cgroup).is_relative_to(root):  # a container mounts only a subtree
                path = PurePosixPath(cgroup).relative_to(root)
                yield from (Path(mount_point, ancestor) for ancestor in (path, *path.parents))


def read_memory_limits() -> list[int]:
    """Return the memory limits of this process's cgroup and its ancestors, in bytes."""
    limits = []
    for directory in list_cgroup_directories("memory"):
        for name in LIMIT_FILES:
            with contextlib.suppress(OSError, ValueError):  # the other version's file, or "max"
                limits.append(int((directory / name).read_text("ascii")))
    return limits

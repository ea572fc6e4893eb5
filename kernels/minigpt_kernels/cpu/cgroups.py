"""The CPU quota of this process's Linux control group (cgroup). A quota on any ancestor applies too."""

import contextlib

from minigpt.cgroups import list_cgroup_directories

QUOTA_FILES = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]  # in cgroup v2 and v1


def read_cpu_quotas() -> list[int]:
    """Return each applicable quota in cores, rounded down to an integer of at least 1."""
    quotas = []
    for directory in list_cgroup_directories("cpu"):
        for names in QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # the other version's files, or "max"
                quota, period = map(int, " ".join((directory / name).read_text("ascii") for name in names).split())
                if quota > 0:
                    quotas.append(max(quota // period, 1))
    return quotas

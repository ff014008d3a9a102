"""The memory and cores that this process may really use, under Slurm, Docker or `ulimit`."""

import functools
import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

from jaxirl.errors import require

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")

# For cgroup versions 2 and 1: the limit, the usage, and the statistics that count reclaimable page cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def _groups(controller: str) -> list[Path]:
    """This process's control group and its ancestors: a limit on any of them binds."""
    groups: list[Path] = []
    with suppress(OSError):
        for line in (PROC / "self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(name.lstrip("/"))
                groups += [CGROUPS / controllers / group for group in (own, *own.parents)]
    return groups


def available_memory() -> int:
    room = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        for limit, usage, cache in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # the other version's files, or a limit of "max"
                left = int((group / limit).read_text()) - int((group / usage).read_text())
                statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                room.append(left + sum(int(statistics.get(name, 0)) for name in cache))
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        used = process.memory_info()
        for resource, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (most := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                room.append(most - taken)
    return max(min(room), 0)


def require_memory(what: str, needed: float, available: float | None = None) -> None:
    """Refuse a job at once, where it would otherwise swap or be killed."""
    if needed < 2**26 and available is None:  # not worth the system calls
        return
    available = available_memory() if available is None else available
    require(
        needed <= available,
        f"{what} needs about {needed / 1e9:,.2f} GB of memory, and {available / 1e9:,.2f} GB is available",
    )


@functools.cache
def _cpu_quota() -> float:
    quotas = [math.inf]
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                quotas.append(math.ceil(quota / period) if quota > 0 else math.inf)
    return min(quotas)


def cores() -> int:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(min(visible, _cpu_quota()))


def share_of_memory_maps() -> float:
    """How much of Linux's allowance of memory maps is in use. Past all of it, compiling aborts the process."""
    try:
        return (PROC / "self/maps").read_bytes().count(b"\n") / int((PROC / "sys/vm/max_map_count").read_text())
    except OSError:
        return 0.0

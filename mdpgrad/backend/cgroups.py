"""The limits of a container or a SLURM job, which sees the whole machine but is bound by every cgroup above it."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
#: For each cgroup version: the files of the memory limit and usage, and the keys of memory.stat that count the
#: page cache, which the kernel can free.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
    2: ("memory.max", "memory.current", ("inactive_file", "active_file")),
}
#: For each cgroup version: the files that together hold the CPU quota and its period.
_CPU_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def _find_directories(controller: str) -> Iterator[tuple[int, Path]]:
    """Yield the version and the directory of this process's cgroup for `controller`, and of each ancestor."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 lists no controllers
            version, root, group = *((1, _ROOT / controller) if controllers else (2, _ROOT)), Path(name.lstrip("/"))
            yield from ((version, root / level) for level in (group, *group.parents))


def read_available_bytes() -> Iterator[int]:
    """Yield the memory that is available under each limit."""
    for version, directory in _find_directories("memory"):
        limit, usage, cache_keys = _MEMORY_FILES[version]
        with contextlib.suppress(OSError, ValueError):  # the directory is not mounted, or the limit is "max"
            available = int((directory / limit).read_text())
            with contextlib.suppress(OSError):
                stats = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                available -= int((directory / usage).read_text()) - sum(int(stats.get(key, 0)) for key in cache_keys)
            yield max(available, 0)


def read_core_quotas() -> Iterator[int]:
    """Yield each CPU quota as a number of cores, rounded up."""
    for version, directory in _find_directories("cpu"):
        with contextlib.suppress(OSError, ValueError):  # the directory is not mounted, or the quota is "max"
            quota, period = (int(x) for name in _CPU_FILES[version] for x in (directory / name).read_text().split())
            if quota > 0:  # version 1 writes -1 for no quota
                yield math.ceil(quota / period)

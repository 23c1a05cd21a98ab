"""How much memory this process may still take."""

import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """Bytes: the least of what the machine and each enclosing cgroup have left, counting the disk cache as free."""
    machine = _fields(Path("/proc/meminfo")).get("MemAvailable:", 0) * 1024
    free = [machine or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            own = Path(group.lstrip("/"))
            free += [
                left for part in (own, *own.parents) if (left := cgroup_free(_CGROUPS / controllers / part)) is not None
            ]
    return min(free)


def cgroup_free(folder: Path) -> int | None:
    """For a cgroup of version 2 or 1; None if it sets no limit."""
    for name, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
        if (folder / name).exists() and (limit := (folder / name).read_text().strip()).isdecimal():
            return max(0, int(limit) - _fields(folder / "memory.stat").get(used, 0))
    return None


def _fields(path: Path) -> dict[str, int]:
    rows = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return {row[0]: int(row[1]) for row in rows}

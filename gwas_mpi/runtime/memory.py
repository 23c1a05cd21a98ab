"""How much memory this process may still take."""

import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """Bytes: the least of what the machine and each enclosing cgroup have left, counting the disk cache as free."""
    machine = _fields(Path("/proc/meminfo")).get("MemAvailable:", 0) * 1024
    free: list[int | None] = [machine or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):  # version 2 names no controller
            own = Path(group.lstrip("/"))
            free += [cgroup_free(_CGROUPS / controllers / part) for part in (own, *own.parents)]
    return min(n_bytes for n_bytes in free if n_bytes is not None)


def cgroup_free(folder: Path) -> int | None:
    """For a cgroup of version 2 or 1; None if it sets no limit."""
    for name, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
        limit = (folder / name).read_text().strip() if (folder / name).exists() else ""
        if limit.isdecimal():
            return max(0, int(limit) - _fields(folder / "memory.stat").get(used, 0))
    return None


def _fields(path: Path) -> dict[str, int]:
    rows = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return {row[0]: int(row[1]) for row in rows}

"""What was dropped and why."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gwas_mpi.core.records import Count, Counted


class Line(NamedTuple):
    label: str
    n: int
    dropped: int = 0
    reason: str = ""
    group: str = ""


def lines_of(counts: Iterable[Count]) -> Iterator[Line]:
    """A group's first count of samples or of variants goes on from the last one that is for all."""
    left: dict[tuple[str, Counted], int] = {}
    for count in counts:
        if not count.trait:
            before = left.get((count.group, count.of), left.get(("", count.of), count.n))
            dropped = before - count.n if count.reason else 0
            yield Line(count.label, count.n, dropped, count.reason, count.group)
            left[count.group, count.of] = count.n


def by_trait(counts: Iterable[Count]) -> dict[str, list[tuple[int, str]]]:
    """The variants left out of each trait's table, and why."""
    found: dict[str, list[tuple[int, str]]] = {}
    for count in counts:
        if count.trait:
            found.setdefault(count.trait, []).append((count.n, count.reason))
    return found

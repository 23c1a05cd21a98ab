"""What was dropped and why, from the counts in run.json."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_STARTS = {"samples genotyped": "samples", "variants genotyped": "variants", "variants to test from": "variants"}
_FILTERS = {
    "samples in the trait table too": ("samples", "not in the trait table"),
    "samples with every covariate too": ("samples", "lacking a covariate"),
    "variants on modelled chromosomes": ("variants", "on chromosome 0, Y, XY, PAR or MT"),
    "called often enough": ("variants", "under --model-call-rate"),
    "common enough": ("variants", "too rare, or constant"),
    "in the model": ("variants", "thinned to --model-variants"),
    "variants that vary": ("variants", "constant in these samples"),
    "samples tested": ("samples", "without any usable trait, or not in the tested genotypes"),
    "samples": ("samples", "without the trait"),
}
"""What each count is of, and why the rest went."""
_OF_TRAIT = re.compile(r"variants (too rare|under --min-info|with no result) for (.*)", re.DOTALL)
_WHY_OF_TRAIT = {"too rare": "under --min-mac or --min-maf", "under --min-info": "under --min-info"}


class Line(NamedTuple):
    label: str
    n: int
    dropped: int = 0
    reason: str = ""
    group: str = ""


def lines_of(counts: Mapping[str, Any], left: Mapping[str, int] = {}, group: str = "") -> Iterator[Line]:
    """`left` has the samples and variants that came before these counts."""
    left = dict(left)
    for label, count in counts.items():
        if isinstance(count, dict):
            yield from lines_of(count, left, label)
        elif not _OF_TRAIT.fullmatch(label):
            kind, reason = _FILTERS.get(label, (_STARTS.get(label, ""), ""))
            if by_option := re.fullmatch(r"(samples|variants) .*(--[a-z-]+)", label):
                kind, reason = by_option[1], f"by {by_option[2]}"
            yield Line(label, count, left.get(kind, count) - count if reason else 0, reason, group)
            left[kind] = count


def by_trait(counts: Mapping[str, Any]) -> dict[str, list[tuple[int, str]]]:
    """The variants left out of each trait's table, and why."""
    found: dict[str, list[tuple[int, str]]] = {}
    for label, count in counts.items():
        if match := _OF_TRAIT.fullmatch(label):
            found.setdefault(match[2], []).append((count, _WHY_OF_TRAIT.get(match[1], "with no result")))
    return found

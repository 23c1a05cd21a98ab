"""The names of chromosomes, in humans and in species with more of them."""

import re
from collections.abc import Collection, Sequence

PSEUDOAUTOSOMAL = ("PAR1", "PAR2", "XY")
"""Parts of X that males have two copies of. PLINK 1 calls both XY."""
_AFTER_NUMBERS = ("PAR1", "X", "PAR2", "Y", "XY", "MT")
"""The order of the named chromosomes; PAR1 and PAR2 are the two ends of X."""
_HUMAN_CODES = {"X": 23, "PAR1": 23, "PAR2": 23, "XY": 23, "25": 23, "Y": 24, "MT": 25, "26": 25}
"""GWAS-SSF's. PLINK's own 25 and 26 are XY and MT."""


def plain(name: str) -> str:
    """One name for `1`, `01` and `chr1`."""
    name = name.upper().removeprefix("CHR")
    if name.isdecimal():
        return str(int(name))
    return "MT" if name == "M" else name


def has_more_autosomes(names: Collection[str]) -> bool:
    """Whether these `plain` names are of a species whose chromosome 23 is not X."""
    return {"23", "X"} <= set(names) or any(name.isdecimal() and int(name) > 26 for name in names)


def canonical(spellings: Sequence[str]) -> list[str]:
    """The `plain` names of one cohort's chromosomes, with X for 23 unless that is an autosome."""
    names = [plain(name) for name in spellings]
    return names if has_more_autosomes(names) else ["X" if name == "23" else name for name in names]


def find(name: str, known: Collection[str]) -> str | None:
    """Which of the names `known` is meant by `name`, if any."""
    name = plain(name)
    return next((guess for guess in (name, {"23": "X", "X": "23"}.get(name)) if guess in known), None)


def natural_order(name: str) -> list[str]:
    """A key that sorts chr2 before chr10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def genome_order(name: str) -> tuple[int, list[str], str]:
    """A key that sorts numbers first, then the sex chromosomes and mitochondria, and then scaffolds."""
    short = plain(name)
    if short.isdecimal():
        place = 0
    elif short in _AFTER_NUMBERS:
        place = 1 + _AFTER_NUMBERS.index(short)
    else:
        place = 1 + len(_AFTER_NUMBERS)
    return place, natural_order(short), name


def human_code(name: str) -> int | None:
    """1 to 25, or None for an unplaced variant or a scaffold."""
    name = plain(name)
    return _HUMAN_CODES.get(name) or (int(name) if name.isdecimal() and 1 <= int(name) <= 24 else None)

"""The names of chromosomes, in humans and in other species."""

import re
from collections.abc import Collection
from dataclasses import dataclass

PSEUDOAUTOSOMAL = ("PAR1", "PAR2", "XY")
"""Parts of X that males have two copies of. PLINK 1 calls both XY."""
_PARTS = {"X": PSEUDOAUTOSOMAL, "XY": PSEUDOAUTOSOMAL}
_NUMBERED = ("X", "Y", "XY", "MT")
"""PLINK numbers these in turn after the autosomes."""
_AFTER_NUMBERS = ("PAR1", "X", "PAR2", "Y", "XY", "MT")
"""The order of the named chromosomes; PAR1 and PAR2 are the two ends of X."""
_SSF_CODES = {"X": 23, "PAR1": 23, "PAR2": 23, "XY": 23, "Y": 24, "MT": 25}
_NUCLEAR = [*map(str, range(1, 23)), "X", "Y"]
_SYNONYMS = {
    **{f"NC_{1 + i:06}": name for i, name in enumerate(_NUCLEAR)},  # RefSeq's GRCh37 and GRCh38
    **{f"CM{663 + i:06}": name for i, name in enumerate(_NUCLEAR)},  # GenBank's
    **{f"NC_{60925 + i:06}": name for i, name in enumerate(_NUCLEAR)},  # T2T-CHM13
    **dict.fromkeys(("M", "0M", "MITO", "NC_012920", "NC_001807", "J01415"), "MT"),
    **{"0X": "X", "0Y": "Y"},
}
"""Accessions are without their versions."""


def plain(name: str) -> str:
    """One name for `1`, `01`, `1.0`, `chr1` and `NC_000001.11`."""
    name = re.sub(r"^CHR(OM(OSOME)?)?[_-]?(?=.)", "", name.upper())
    if number := re.fullmatch(r"0*(\d+)(\.0)?", name):
        return number[1]
    return _SYNONYMS.get(re.sub(r"\.\d+$", "", name), name)


@dataclass(frozen=True)
class ChromosomeSet:
    """Which numbers are autosomes in a species."""

    n_autosomes: int | None
    """None if it is only known that 23 is one. No number then stands for X, Y, XY or MT."""

    @staticmethod
    def guess(spellings: Collection[str]) -> "ChromosomeSet":
        """From one cohort's names alone."""
        names = set(map(plain, spellings))
        return MORE_AUTOSOMES if {"23", "X"} <= names or has_high_numbers(names) else HUMAN

    @property
    def numbers(self) -> dict[str, str]:
        """PLINK's number for each of X, Y, XY and MT."""
        if self.n_autosomes is None:
            return {}
        return {name: str(number) for number, name in enumerate(_NUMBERED, self.n_autosomes + 1)}

    def canonical(self, spelling: str) -> str:
        """The `plain` name, with X, Y, XY and MT for their numbers."""
        short = plain(spelling)
        return next((name for name, number in self.numbers.items() if number == short), short)

    def includes(self, asked: str, spelling: str) -> bool:
        """Whether a user who asks for one chromosome means this one. X has its pseudoautosomal parts."""
        whole = self.canonical(asked)
        return self.canonical(spelling) in (whole, *_PARTS.get(whole, ()))

    def find(self, spelling: str, known: Collection[str]) -> str | None:
        """Which of the `plain` names `known` is meant, if any."""
        name = self.canonical(spelling)
        return next((guess for guess in (plain(spelling), name, self.numbers.get(name)) if guess in known), None)

    def find_modelled(self, spelling: str, modelled: Collection[str]) -> str | None:
        """The chromosome of a model to leave out for this one. The model's own files may have had other names."""
        if (name := plain(spelling)) in modelled:
            return name
        if self.canonical(name) not in _AFTER_NUMBERS and HUMAN.canonical(name) not in _AFTER_NUMBERS:
            return None
        # Leaving out a wrong chromosome costs a little power, and keeping the right one in costs its signal.
        may_be_human = not has_high_numbers(modelled)
        species = MORE_AUTOSOMES if self == HUMAN and not may_be_human else self
        guesses = [spelling, self.canonical(spelling)]
        if may_be_human:
            guesses.append(HUMAN.canonical(spelling))
        if any(guess in PSEUDOAUTOSOMAL for guess in guesses):
            guesses += ["XY", "X"]
        return next(filter(None, (species.find(guess, modelled) for guess in guesses)), None)


HUMAN = ChromosomeSet(22)
MORE_AUTOSOMES = ChromosomeSet(None)
find = HUMAN.find


def has_high_numbers(names: Collection[str]) -> bool:
    """Whether any of these `plain` names is a number past the last that PLINK gives a human chromosome."""
    return any(name.isdecimal() and int(name) > int(HUMAN.numbers["MT"]) for name in names)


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
    """GWAS-SSF's, from 1 to 25; or None for an unplaced variant or a scaffold."""
    name = HUMAN.canonical(name)
    return _SSF_CODES.get(name) or (int(name) if name in _NUCLEAR else None)

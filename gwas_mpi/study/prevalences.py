"""`--prevalence`: which trait each value is for."""

import re
from collections.abc import Collection, Mapping, Sequence

from gwas_mpi.core.families import BINOMIAL, Family
from gwas_mpi.errors import GwasError, few


def match_prevalences(items: Sequence[str], families: Mapping[str, Family], asked: Collection[str]) -> dict[str, float]:
    """By trait, from TRAIT=K items or one lone K. Of the traits `asked` for, `families` has those that are usable."""
    if not items:
        return {}
    if len(items) == 1 and "=" not in items[0]:
        binary = [name for name in asked if families.get(name, BINOMIAL) is BINOMIAL]
        if len(binary) != 1:
            found = f"{few(binary)} may each be meant; write TRAIT={items[0]}" if binary else "no trait is binary"
            raise GwasError(f"--prevalence {items[0]}: {found}")
        items = [f"{binary[0]}={items[0]}"]
    # A list is cut at every comma, also within a trait's name.
    named = {_tidy(name): name for name in asked}
    prevalences: dict[str, float] = {}
    rest = _tidy(",".join(items))
    while rest:
        name = max((name for name in named if re.match(rf"{re.escape(name)} *=", rest)), key=len, default=None)
        if name is None:
            raise GwasError(f"--prevalence: {rest.split(',')[0]!r} is not TRAIT=VALUE for any of {few(list(asked))}")
        text, _, rest = rest[len(name) :].partition("=")[2].partition(",")
        trait = named[name]
        if families.get(trait, BINOMIAL) is not BINOMIAL:
            raise GwasError(f"--prevalence: {trait} is not a binary trait")
        value = _share(trait, text.strip())
        if prevalences.setdefault(trait, value) != value:
            raise GwasError(f"--prevalence: {trait} has two values, {prevalences[trait]:g} and {value:g}")
    return prevalences


def _tidy(text: str) -> str:
    return ",".join(part.strip() for part in text.split(","))


def _share(trait: str, text: str) -> float:
    try:
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        value = float("nan")
    if not 0 < value < 1:
        raise GwasError(f"--prevalence: {trait} has {text!r}; give a share between 0 and 1, as 0.05 or 5%")
    return value

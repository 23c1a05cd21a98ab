"""Which of the files' variants a model may hold, and which chromosomes are truly new to it.

A new chromosome is tested against the whole-genome prediction. If it is a modelled one under another name, that
prediction holds its own effects, and its signal is lost.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gwas_mpi.core.records import variants_left
from gwas_mpi.errors import GwasError, few
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.results import pgs, writing
from gwas_mpi.io.results.model_file import ModelReader
from gwas_mpi.io.tables.chromosomes import HUMAN, genome_order, plain
from gwas_mpi.io.tables.variants import Located, Variants
from gwas_mpi.mixed.selection import modelled_variants
from gwas_mpi.runtime.session import Session

_CHROMOSOME = re.compile(r"[1-9]\d*|XY?|Y|Z|W|MT|PAR[12]")
_SCAFFOLD = re.compile(r"SCAF|CONTIG|CTG|^UN|_RANDOM|_ALT|_FIX|_DECOY|PATCH|^(N[TW]_|GL|KI|JH)\d|^HLA|^EBV|^HS37D5")
"""Both are matched against `plain` names."""
_NUMBERS_OF_X = ("20", "27", "30", "32", "39")
"""PLINK's, in mice, sheep, cattle, horses and dogs."""
_FEWEST_AUTOSOMES = 18
"""Of the species whose X is commonly given a number: the pig."""
_SHARE_OF_SITES = 0.05
"""Of the smaller of two lists. Two different chromosomes share far fewer positions and alleles by chance."""
_REMEDY = "so its signal would be lost; spell its chromosome as in the genotypes of `fit`"


def model_candidates(session: Session, variants: Located, kept: np.ndarray) -> np.ndarray:
    """Those of the variants `kept` that may enter a model, as far as their descriptions tell."""
    passed = kept & (variants.failed.to_numpy() == 0)
    if not passed.any():
        raise GwasError("every variant has failed a filter, by the FILTER column of its .pvar; a model needs PASS or .")
    if passed.sum() < kept.sum():
        session.count(variants_left("variants that pass the FILTER of their .pvar", passed.sum(), "by their FILTER"))
    return modelled_variants(*variants.chromosomes, passed)


def refuse_renamed(model: ModelReader, files: GenotypeFiles, tested: Collection[str]) -> None:
    """`tested` are the chromosomes of `files` that will be tested, as results spell them."""
    species = files.genome.chromosome_set
    modelled = set(model.chromosomes)
    found = {name: species.find_modelled(name, modelled) for name in files.genome.spelling_of.values()}
    absent = sorted(modelled - set(found.values()), key=genome_order)
    last = max((int(name) for name in modelled if name.isdecimal()), default=0)

    def suspects(name: str, among: list[str]) -> Iterator[str]:
        return (other for other in among if not _are_distinct(plain(name), other, last))

    unmodelled = (name for name in tested if not found[name])
    new = [name for name in unmodelled if not _CHROMOSOME.fullmatch(plain(name)) or any(suspects(name, absent))]
    if not new:
        return
    is_compared = False
    for variants in _model_variants(model):
        _refuse_shared(variants, set(absent), files, new)
        is_compared = True
    absent = [name for name in absent if not _SCAFFOLD.search(name)]
    for name in (name for name in new if not _SCAFFOLD.search(plain(name))):
        if others := [other for other in suspects(name, absent) if _is_doubtful(plain(name), other, is_compared)]:
            raise GwasError(
                f"{model.path} has no chromosome {name}, which may be its {few(others)} under another name, "
                f"{_REMEDY}. If it is new, give --geno the model's chromosomes too, and choose it with --chr"
            )


def _are_distinct(name: str, modelled: str, last: int) -> bool:
    """Whether two names alone show two chromosomes. The model's `last` number, or a higher one, may stand for X."""
    if not (_CHROMOSOME.fullmatch(name) and _CHROMOSOME.fullmatch(modelled)):
        return False
    number, letters = sorted((name, modelled))
    if letters != "X" or not number.isdecimal():
        return True
    return number == str(HUMAN.n_autosomes) or int(number) <= _FEWEST_AUTOSOMES or int(number) < last


def _is_doubtful(name: str, modelled: str, is_compared: bool) -> bool:
    """Of two that may be one, and are no scaffolds. If `is_compared`, the first has none of the model's variants."""
    if name == "0":
        return not is_compared
    if not _CHROMOSOME.fullmatch(name):
        return True
    if not _CHROMOSOME.fullmatch(modelled):
        return name.isdecimal() or not is_compared
    return not is_compared and (name in _NUMBERS_OF_X or modelled in _NUMBERS_OF_X)


def _model_variants(model: ModelReader) -> Iterator[Variants]:
    """For each group of traits, from a file of weights beside the model, if there is one."""
    file_of = writing.file_names(list(model.families), pgs.SUFFIX)
    for group in range(model.n_groups):
        paths = (model.path.with_name(file_of[trait]) for trait in model.members(group)[0])
        if path := next((path for path in paths if path.is_file()), None):
            yield pgs.read_weights(path)[0]


def _refuse_shared(modelled: Variants, absent: Collection[str], files: GenotypeFiles, new: Collection[str]) -> None:
    """A variant is the model's by its ID and alleles. Positions count only for the model's `absent` chromosomes."""
    names, chromosome = modelled.spellings
    species = files.genome.chromosome_set
    is_absent = np.array([species.find_modelled(name, absent) is not None for name in names])[chromosome]
    rsid = pc.dictionary_encode(modelled.rsid).indices.to_numpy()
    named = modelled.take(np.flatnonzero(np.bincount(rsid)[rsid] == 1))  # a repeated ID is a placeholder, such as .
    placed = np.flatnonzero(is_absent & (modelled.position.to_numpy() > 0))
    identifiers = _keys(named, named.rsid)
    sites = _keys(modelled, modelled.position).take(placed)
    n_listed = Counter[str]()
    n_shared = Counter[tuple[str, int]]()
    for run in filter(len, files.on_chromosomes(set(new))):
        ours, theirs = _matches(identifiers, _keys(run, run.rsid))
        if len(ours):
            raise GwasError(
                f"{named.rsid[ours[0]]} is on chromosome {run.chromosome[theirs[0]]} in the genotypes, but on "
                f"{named.chromosome[ours[0]]} in the model, {_REMEDY}, or leave it out with --chr"
            )
        ours, theirs = _matches(sites, _keys(run, run.position))
        n_listed.update(run.chromosome.to_pylist())
        n_shared.update(zip(run.chromosome.take(theirs).to_pylist(), chromosome[placed[ours]].tolist(), strict=True))
    sizes = np.bincount(chromosome)
    for (name, other), count in n_shared.most_common():
        if count > max(1, _SHARE_OF_SITES * min(sizes[other], n_listed[name])):
            raise GwasError(
                f"chromosome {name} of the genotypes has the positions and alleles of the model's variants on "
                f"{names[other]}, {_REMEDY}"
            )


def _matches(ours: pa.Array, theirs: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The places in each of the keys that both have."""
    place = pc.index_in(ours, theirs).fill_null(-1).to_numpy()
    return np.flatnonzero(place >= 0), place[place >= 0]


def _keys(variants: Variants, column: pa.Array) -> pa.Array:
    """A column, with the alleles in either order."""
    alt, ref = pc.ascii_upper(variants.alt), pc.ascii_upper(variants.ref)
    text = pa.large_string()
    parts = (column.cast(text), pc.min_element_wise(alt, ref), pc.max_element_wise(alt, ref))
    return pc.binary_join_element_wise(*parts, pa.scalar(" ", text))

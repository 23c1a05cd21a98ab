"""`convert`: writes the genotype store."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gwas_mpi.backend.layout import LEVEL
from gwas_mpi.commands.base import command
from gwas_mpi.core.records import Count
from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes import store
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.genotypes.subset import SampleSubset
from gwas_mpi.options.common import Genotypes
from gwas_mpi.options.gwas import Converting
from gwas_mpi.runtime.session import Session


@command
def convert(session: Session, source: Genotypes, options: Converting) -> Path:
    """Writes the files of `geno` as one genotype store in `out`, and returns its path."""
    files = GenotypeFiles.of(source)
    everyone = SampleSubset(np.ones(len(files.samples), bool))
    step = session.claim([store.NAME], files.paths, *files.settings)
    session.count(Count("samples", len(files.samples)), Count("variants", len(files.variants)))

    def runs() -> Iterator[np.ndarray]:
        for done, index in files.batches(np.arange(len(files.variants)), everyone):
            if files.has_dosages and not options.hard_calls:
                _refuse_fractions(files, index, everyone)
            yield files.read(index, everyone)
            session.progress.update(done, 1)

    with session.output.staging(step) as folder, session.progress.stage("Converting genotypes"):
        if session.ranks.rank == 0:
            store.write_store(folder / store.NAME, files.samples, files.variants, runs(), files.declared)
    return session.output.path / store.NAME


def _refuse_fractions(files: GenotypeFiles, index: np.ndarray, everyone: SampleSubset) -> None:
    for run in np.array_split(index, 16):  # dosages take several times the memory of the calls that size a batch
        levels = files.read_dosages(run, everyone).levels
        fractional = run[((levels > 0) & (levels != LEVEL) & (levels != 2 * LEVEL)).any(axis=1)]
        if len(fractional):
            raise GwasError(
                f"{files.variants.rsid[fractional[0]]} has fractional dosages, but a store holds hard calls; pass "
                "--hard-calls to round them, which suits `fit`, and give `test` the original files"
            )

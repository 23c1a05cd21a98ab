"""`simulate`: writes a cohort, its traits and the truth."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import cast

import numpy as np

from gwas_mpi.commands.base import command
from gwas_mpi.commands.designs import DesignModule
from gwas_mpi.core.records import Count
from gwas_mpi.errors import GwasError
from gwas_mpi.io.genotypes import bed
from gwas_mpi.io.genotypes.files import GenotypeFiles
from gwas_mpi.io.results import writing
from gwas_mpi.io.tables.samples import Samples
from gwas_mpi.options.simulation import DESIGNS, CohortDesign, TraitDesign
from gwas_mpi.runtime.output import SharedFiles
from gwas_mpi.runtime.session import Session
from gwas_mpi.simulation.cohort import Pedigree, draw_pedigree, genotype_rows, positions
from gwas_mpi.simulation.traits import draw_covariates

_TABLES = _PHENO, _COVAR, _EFFECTS, _SAMPLES = "traits.tsv", "covariates.tsv", "true_effects.tsv.gz", "true_samples.tsv"
_COHORT = _BED, _BIM, _FAM = "cohort.bed", "cohort.bim", "cohort.fam"


@dataclass(frozen=True)
class Simulation:
    """The files of a simulated study."""

    geno: tuple[str, ...]
    pheno: Path
    covar: Path | None
    effects: Path
    """The true effect of each causal variant on each trait."""
    samples: Path
    """Each sample's population, family, degree of relationship and true genetic values."""
    extras: dict[str, Path]
    """The design's own tables, by file name."""


@command
def simulate(session: Session, cohort: CohortDesign, design: TraitDesign) -> Simulation:
    """Simulates a cohort, or takes the one in `geno`, and writes traits for it with their truth."""
    out = session.output.path
    files = GenotypeFiles(cohort.geno) if cohort.geno else None
    module = cast(DesignModule, import_module(DESIGNS[cohort.design].module))
    outputs = [*_TABLES, *module.TABLES, *(() if files else _COHORT)]
    step = session.claim(outputs, files.paths if files else [], cohort, design, session.seed)
    with session.output.staging(step) as folder:
        if files:
            zeros = np.zeros(len(files.samples), np.int32)
            pedigree = Pedigree(zeros, np.arange(len(zeros)), zeros)  # one population, with no relatives
        else:
            pedigree = _write_cohort(session, cohort, folder)
            files = GenotypeFiles([str(folder / _BED)])
        session.count(Count("samples", len(files.samples)), Count("variants", len(files.variants)))
        with session.progress.stage("Simulating traits"):
            covariates = draw_covariates(design, len(files.samples), session.seed)
            truth = module.draw(session, files, pedigree, covariates, design)
            if session.ranks.rank == 0:
                names = [f"Y{t + 1}" for t in range(design.n_traits)]
                _write_table(folder / _PHENO, files.samples, dict(zip(names, truth.traits, strict=True)))
                if len(covariates):
                    _write_table(folder / _COVAR, files.samples, {f"C{c + 1}": x for c, x in enumerate(covariates)})
                _write_effects(folder / _EFFECTS, files, names, truth.effects)
                genetic = dict(zip(names, truth.genetic, strict=True))
                _write_table(folder / _SAMPLES, files.samples, vars(pedigree) | genetic)
                for name, columns in truth.tables.items():
                    writing.write_plain(folder / name, columns)
    return Simulation(
        geno=cohort.geno or (str(out / _BED),),
        pheno=out / _PHENO,
        covar=out / _COVAR if design.n_covariates else None,
        effects=out / _EFFECTS,
        samples=out / _SAMPLES,
        extras={name: out / name for name in module.TABLES},
    )


def _write_cohort(session: Session, design: CohortDesign, folder: Path) -> Pedigree:
    size = design.samples * design.variants // 4
    free = session.ranks.broadcast(shutil.disk_usage(folder).free)
    if size > free:
        raise GwasError(
            f"the cohort takes {size / 1e9:,.1f} GB, but {session.output.path} has {free / 1e9:,.1f} GB free"
        )
    pedigree = draw_pedigree(design, session.seed)
    shared = SharedFiles(folder, session.ranks)
    shared.begin(_BED, bed.MAGIC)
    shared.begin(_BIM, b"")
    shared.begin(_FAM, "".join(f"F{f + 1} S{i + 1} 0 0 0 -9\n" for i, f in enumerate(pedigree.family)).encode())
    with session.progress.stage("Simulating genotypes"):
        mine = session.ranks.share(design.chromosomes)
        for c in mine:
            lines = (f"{c + 1}\tv{c + 1}_{at}\t0\t{at}\tA\tG\n" for at in positions(design, c).tolist())
            shared.append(_BIM, "".join(lines).encode())
            for rows in genotype_rows(design, pedigree, session.seed, c):
                shared.append(_BED, rows.data)
            session.progress.update(c + 1 - mine.start, len(mine))
        shared.finish(_COHORT, trailer=b"")
        session.ranks.allgather(None)
    return pedigree


def _write_table(path: Path, samples: Samples, columns: dict[str, np.ndarray]) -> None:
    writing.write_plain(path, {"FID": samples.fid or samples.iid, "IID": samples.iid, **columns})


def _write_effects(path: Path, files: GenotypeFiles, traits: Sequence[str], effects: np.ndarray) -> None:
    with path.open("wb") as file:
        file.write(writing.header(["beta", "rsid", "trait"]))
        for trait, effect in zip(traits, effects, strict=True):
            causal = np.flatnonzero(effect)
            if len(causal):
                writer = writing.RowWriter(files.variants.take(causal))
                file.write(writer.rows([effect[causal]], [np.full(len(causal), trait.encode())]))
        file.write(writing.END_OF_FILE)

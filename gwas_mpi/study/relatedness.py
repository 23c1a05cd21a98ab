"""Population structure and close relatives, from a few thousand markers, for the commands that resample."""

import logging

import numpy as np

from gwas_mpi.backend.operator import GenotypeOperator
from gwas_mpi.backend.rows import Rows
from gwas_mpi.core.covariates import orthonormal_basis, with_intercept
from gwas_mpi.core.designs import make_designs
from gwas_mpi.core.kinship import Kinship
from gwas_mpi.errors import GwasError
from gwas_mpi.io.tables.variants import Variants
from gwas_mpi.mixed.selection import modelled_variants, select_variants
from gwas_mpi.options.gwas import Fitting
from gwas_mpi.parallel import Ranks
from gwas_mpi.runtime.session import Session
from gwas_mpi.structure.ancestry import ancestry_components
from gwas_mpi.structure.relatives import find_relatives
from gwas_mpi.study.genomes import Loaded

log = logging.getLogger(__name__)
_MARKERS = Fitting(model_maf=0.05, model_variants=8192)
_LEAST_MARKERS = 200


def find_relatedness(
    session: Session, variants: Variants, loaded: Loaded, covariates: np.ndarray, kinship: Kinship | None
) -> tuple[np.ndarray, Kinship]:
    """The principal components that stand clear of the rest, beyond `covariates`; and `kinship`, or the relatives."""
    backend = session.backend
    genotypes = loaded.genome.genotypes
    n_samples = loaded.genome.n_samples
    names, chromosome = variants.chromosomes
    chromosome = chromosome[loaded.index]
    try:
        allowed = modelled_variants(names, chromosome, np.ones(len(chromosome), bool))
        markers = select_variants(genotypes.plan.counts[allowed], names, chromosome[allowed], _MARKERS)
    except GwasError:
        markers = None
    if markers is None or len(markers.plan) < _LEAST_MARKERS:
        log.warning(
            "Ancestry and relatives cannot be found without %d common variants over several chromosomes; "
            "give them with --covar and --kinship",
            _LEAST_MARKERS,
        )
        return covariates[:0], kinship or Kinship.unrelated(n_samples)
    ascending, place = np.unique(allowed[markers.index], return_inverse=True)
    rows = backend.to_device(genotypes.gather_rows(ascending)[place])
    ones = np.ones((1, n_samples))
    basis = orthonormal_basis(with_intercept(covariates), ones[0])
    with session.progress.stage("Finding population structure"):
        # Each rank does all of this, since sums across ranks would make the components depend on their number.
        whole = GenotypeOperator(backend, Ranks(), markers.plan, n_samples, Rows(backend, rows))
        components = ancestry_components(whole, basis, session.seed, session.progress)
    if kinship is None:
        with session.progress.stage("Finding relatives"):
            own = rows[markers.plan.shard(session.ranks)]
            sharded = GenotypeOperator(backend, session.ranks, markers.plan, n_samples, Rows(backend, own))
            designs = make_designs(sharded, np.vstack([basis, components]), ones)
            kinship = find_relatives(sharded, designs, session.seed, session.progress)
    return components, kinship

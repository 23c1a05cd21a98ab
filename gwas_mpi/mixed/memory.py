"""The memory that step 1 needs on a rank's device beside its genotypes, and so how many traits it fits at a time."""

from dataclasses import dataclass

from gwas_mpi.backend.base import SLAB
from gwas_mpi.backend.layout import BLOCK
from gwas_mpi.core.designs import ROWS_A_PASS
from gwas_mpi.mixed import loco
from gwas_mpi.mixed.calibration import MAX_REPLICATES
from gwas_mpi.mixed.exact.covariance import N_DIRECTIONS
from gwas_mpi.mixed.search import search_size
from gwas_mpi.structure.components import MAX_DENSE, MAX_DISTINCT

HOST_BYTES = 2**29
"""What Numba and the writers may take during a fit. It counts where the device is the host."""
_FLOAT = 4
_SMALL_ARRAYS = 2**24
"""Bytes that do not grow with the cohort, such as the candidate pairs of relatives."""
_TEMPORARIES = 8
"""Arrays as large as a run of models, which the work between two passes holds at once."""
_CAVI_ROWS, _SVI_ROWS = (7, 2), (12, 30)
"""The float32 rows that each engine holds for a model at its peak: over samples, and over variants."""
_EXACT_ROWS = 32 * N_DIRECTIONS
"""Over samples and as float32, which the exact model's solves hold at their peak."""
_SHARE_FOR_MODELS = 1 / 3
"""Where not everything fits. Each further batch of traits costs more than streaming a few more genotypes does."""
_VARIANTS_PER_MODEL = 2**20
"""With more variants than this to a model, fewer than `max_models` are taken."""
_SEARCH_MODELS = 60
"""The most that `search_size` gives a trait."""
_SVI_ARRAYS = 6
"""Arrays over variants that SVI counts for, against one of coordinate ascent, in choosing a batch's size."""


@dataclass(frozen=True)
class FitMemory:
    """Methods give bytes, unless they say otherwise."""

    n_samples: int
    n_all_variants: int
    n_ranks: int
    n_covariates: int
    """The user's. The intercept and the principal components are allowed for."""
    n_segments: int
    engine: str
    max_models: int
    cells_at_a_time: int

    @property
    def n_variants(self) -> int:
        """Of a rank, which holds whole blocks."""
        return min(self.n_all_variants, self.n_all_variants // self.n_ranks + BLOCK)

    @property
    def _n_columns(self) -> int:
        return 1 + self.n_covariates + MAX_DISTINCT

    def _structure(self) -> int:
        """`PopulationStructure`: the blocks' correlations, the covariates, and components without each segment."""
        n_blocks = self.n_variants // BLOCK + self.n_segments
        rows = 4 * self._n_columns + (self.n_segments + 1) * MAX_DENSE
        return _FLOAT * (n_blocks * BLOCK**2 + rows * self.n_samples + self._n_columns * self.n_variants)

    def _scratch(self) -> int:
        """What any stage may take for a moment: a full pass's rows, three slabs in transit, and temporaries."""
        n_rows = max(ROWS_A_PASS, self._n_columns)
        product = _FLOAT * n_rows * (3 * self.n_samples + 2 * self.n_variants)
        slabs = 3 * min(SLAB, self.n_variants) * self.n_samples // 4
        temporaries = _TEMPORARIES * _FLOAT * min(self.cells_at_a_time, self.max_models * self.n_samples)
        return product + slabs + temporaries + _SMALL_ARRAYS

    def _model(self) -> int:
        over_samples, over_variants = _SVI_ROWS if self.engine == "svi" else _CAVI_ROWS
        return _FLOAT * (over_samples * self.n_samples + over_variants * self.n_variants)

    def _trait(self, is_dense: bool) -> int:
        n_searched, n_folds = search_size(self.n_samples)
        n_models = max(n_searched, loco.loco_size(self.n_segments, is_dense))
        design = _FLOAT * (self._n_columns * self.n_variants + 8 * self.n_samples)
        return n_models * self._model() + (n_folds + 1) * design

    def _most_traits(self) -> int:
        """As many as keep the device busy."""
        cells = _SEARCH_MODELS * self.n_all_variants * (_SVI_ARRAYS if self.engine == "svi" else 1)
        by_models = self.max_models // (self.n_segments + loco.PROBES)
        return max(1, min(by_models, self.max_models * _VARIANTS_PER_MODEL // max(1, cells)))

    def needed(self, n_traits: int) -> int:
        """To fit these traits in batches of the best size."""
        return self._structure() + self._scratch() + min(n_traits, self._most_traits()) * self._trait(is_dense=False)

    def reserve(self, n_traits: int, free: int) -> int:
        """What the genotypes must leave of the `free` bytes: at least enough for one trait at a time."""
        return min(self.needed(n_traits), max(self.needed(1), int(_SHARE_FOR_MODELS * free)))

    def traits_at_a_time(self, free: int, is_dense: bool, is_exact: bool = False) -> int:
        """A count, given what the genotypes and the population structure have left `free`."""
        shared, trait = self._scratch(), self._trait(is_dense and not is_exact)
        if is_exact:
            shared += _EXACT_ROWS * _FLOAT * self.n_samples
            trait += (self.n_segments + 1) * N_DIRECTIONS * _FLOAT // 2 * self.n_samples
        elif is_dense:
            shared += MAX_REPLICATES * self._model()
        return max(1, min(self._most_traits(), (free - shared) // trait))

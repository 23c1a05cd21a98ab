"""The host memory that each job of a study asks for: its main arrays, with a third to spare."""

from dataclasses import dataclass

from gwas_mpi.backend.cpu import CpuBackend
from gwas_mpi.backend.cuda import CudaBackend
from gwas_mpi.commands.test import BATCH_BYTES, BATCH_TRAITS
from gwas_mpi.mixed.memory import HOST_BYTES, FitMemory

_PROGRAM = 600e6
"""Python, and Numba while it compiles."""
_SPARE = 4 / 3
_CUDA_PROGRAM = 1.5e9
"""CuPy, the driver and cuBLAS."""
_PINNED_A_THREAD = 400e6
"""A slab of genotypes on its way to a GPU, and half of one that waits."""
_CHROMOSOMES = 23
"""As in humans."""
_BYTES_A_VARIANT = 400
"""For a job that lists all variants, with their IDs and alleles."""
_LOCUS_VARIANTS = 20_000
"""The largest locus that fine-mapping is given memory for."""


@dataclass(frozen=True)
class Sizes:
    """Methods give the bytes of one rank."""

    n_samples: int
    n_variants: int
    n_model_variants: int
    n_tested: int
    n_traits: int
    n_covariates: int
    n_threads: int

    def _tables(self) -> float:
        return self.n_samples * (400 + 40 * self.n_traits + 60 * self.n_covariates)

    def _for_gpu(self) -> float:
        return _CUDA_PROGRAM + _PINNED_A_THREAD * self.n_threads

    def fit(self, n_ranks: int, engine: str, gpu: bool, limit: int | None) -> float:
        """With a `gpu` the genotypes and the models are on the card, and the host holds their results."""
        backend = CudaBackend if gpu else CpuBackend
        models = FitMemory(
            n_samples=self.n_samples,
            n_all_variants=self.n_model_variants,
            n_ranks=n_ranks,
            n_covariates=self.n_covariates,
            n_segments=_CHROMOSOMES,
            engine=engine,
            max_models=backend.max_models,
            cells_at_a_time=backend.cells_at_a_time,
        ).needed(self.n_traits)
        tables = self._tables() + _BYTES_A_VARIANT * self.n_variants
        if gpu:
            # A snapshot of a fit passes through the host, so that needs as much as the models do.
            return _PROGRAM + self._for_gpu() + _SPARE * (models + tables)
        shard = self.n_model_variants // n_ranks
        genotypes = min(shard * self.n_samples / 4, limit or float("inf"))
        # A session counts on only nine tenths of the free memory, and 1.12 is just over the inverse of that.
        return _PROGRAM + 1.12 * genotypes + _SPARE * (models + HOST_BYTES + tables)

    def test(self, gpu: bool) -> float:
        n_traits = min(self.n_traits, BATCH_TRAITS)
        batch = min(BATCH_BYTES, n_traits * self.n_samples * (20 * (self.n_covariates + 17) + 150))
        threads = self.n_threads * (100e6 + 130 * self.n_samples + 0.5e6 * n_traits)
        return _PROGRAM + (self._for_gpu() if gpu else 0) + _SPARE * (3 * batch + threads + 0.5 * self._tables())

    def finemap(self, dosages: bool) -> float:
        bytes_a_genotype = 2 if dosages else 0.4
        locus = min(self.n_tested, _LOCUS_VARIANTS) * (self.n_samples * bytes_a_genotype + 4000) + 2**29
        return _PROGRAM + _SPARE * (locus + self._tables() + _BYTES_A_VARIANT * self.n_tested)

    def report(self) -> float:
        return 2 * _PROGRAM + _SPARE * _BYTES_A_VARIANT * self.n_tested

"""The host memory that each job of a study asks for: its main arrays, with a third to spare."""

from dataclasses import dataclass

from gwas_mpi.backend.cpu import CpuBackend
from gwas_mpi.backend.cuda import CudaBackend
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
        shard, tables = self.n_model_variants // n_ranks, self._tables() + 400 * self.n_variants
        sizes = (self.n_samples, self.n_model_variants, n_ranks, self.n_covariates, _CHROMOSOMES)
        if gpu:
            # A snapshot of a fit passes through the host, so that needs as much as the models do.
            memory = FitMemory(*sizes, engine, CudaBackend.max_models, CudaBackend.cells_at_a_time)
            return _PROGRAM + self._for_gpu() + _SPARE * (memory.needed(self.n_traits) + tables)
        memory = FitMemory(*sizes, engine, CpuBackend.max_models, CpuBackend.cells_at_a_time)
        genotypes = min(shard * self.n_samples / 4, limit or float("inf"))
        return _PROGRAM + 1.12 * genotypes + _SPARE * (memory.needed(self.n_traits) + HOST_BYTES + tables)

    def test(self, gpu: bool) -> float:
        traits = min(2**31, min(self.n_traits, 128) * self.n_samples * (20 * (self.n_covariates + 17) + 150))
        batches = self.n_threads * (100e6 + 130 * self.n_samples + 0.5e6 * min(self.n_traits, 128))
        return _PROGRAM + (self._for_gpu() if gpu else 0) + _SPARE * (3 * traits + batches + 0.5 * self._tables())

    def finemap(self, dosages: bool) -> float:
        """For loci of up to 20,000 variants."""
        locus = min(self.n_tested, 20_000) * (self.n_samples * (2 if dosages else 0.4) + 4000) + 2**29
        return _PROGRAM + _SPARE * (locus + self._tables() + 400 * self.n_tested)

    def report(self) -> float:
        return 2 * _PROGRAM + _SPARE * 400 * self.n_tested

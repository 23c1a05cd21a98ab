"""Packed products, sweeps and bit counts, on the CPU or a GPU."""

from gwas_mpi.backend.base import Backend
from gwas_mpi.errors import GwasError


def open_backend(device: str, local_rank: int = 0) -> Backend:
    """The backend for `device`: "cpu", "cuda", or "auto" for a GPU where CuPy sees one.

    A CUDA backend is first checked against the CPU. Ranks on one node take its GPUs in turn.
    """
    from gwas_mpi.backend.cpu import CpuBackend

    if device == "cpu":
        return CpuBackend()
    from gwas_mpi.backend.cuda import CudaBackend, why_unavailable
    from gwas_mpi.backend.selfcheck import verify

    if reason := why_unavailable():
        if device == "cuda":
            raise GwasError(f"--device cuda: {reason}")
        return CpuBackend()
    backend = CudaBackend(local_rank)
    verify(backend)
    return backend

"""Packed products, sweeps and bit counts, on the CPU or a GPU."""

import logging

from gwas_mpi.backend.base import Backend
from gwas_mpi.errors import GwasError

log = logging.getLogger(__name__)


def open_backend(device: str, local_rank: int = 0) -> Backend:
    """The backend for `device`: "cpu", "cuda", or "auto" for a GPU where one works.

    A CUDA backend is first checked against the CPU. Ranks on one node take its GPUs in turn.
    """
    from gwas_mpi.backend.cpu import CpuBackend

    if device == "cpu":
        return CpuBackend()
    from gwas_mpi.backend.cuda import CudaBackend
    from gwas_mpi.backend.cuda.card import why_no_gpu
    from gwas_mpi.backend.selfcheck import verify

    reason = why_no_gpu()
    if not reason:
        backend = CudaBackend(local_rank)
        reason = backend.why_unusable()
        if not reason:
            with backend.explaining_errors():
                verify(backend)
            return backend
        if device == "auto":
            log.warning("The CPU is used, because %s", reason)
    if device == "cuda":
        raise GwasError(f"--device cuda: {reason}")
    return CpuBackend()

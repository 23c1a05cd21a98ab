"""Numba kernels for greedy coordinate descent."""

from gwas_mpi.backend.descent import DescentKernels


class CpuDescent(DescentKernels):
    """Part of the CPU backend."""

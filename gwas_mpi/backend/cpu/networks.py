"""Numba kernels for fine-mapping's single-effect models."""

from gwas_mpi.backend.networks import NetworkKernels


class CpuNetworks(NetworkKernels):
    """Part of the CPU backend."""

"""CUDA launchers for fine-mapping's single-effect models."""

from gwas_mpi.backend.cuda.launcher import Launcher
from gwas_mpi.backend.networks import NetworkKernels


class CudaNetworks(Launcher, NetworkKernels):
    """Part of the CUDA backend."""

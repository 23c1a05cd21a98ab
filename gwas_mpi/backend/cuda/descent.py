"""CUDA launchers for greedy coordinate descent."""

from gwas_mpi.backend.cuda.launcher import Launcher
from gwas_mpi.backend.descent import DescentKernels


class CudaDescent(Launcher, DescentKernels):
    """Part of the CUDA backend."""

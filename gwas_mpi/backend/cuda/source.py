"""The CUDA sources, as NVRTC is given them."""

from gwas_mpi.shipped import shipped_text

OPTIONS = ("--std=c++17",)


def kernel_source(name: str) -> str:
    """kernels/`name`.cu with its header pasted in, so that CuPy's cache notices a change to either."""
    header = shipped_text("kernels", "common.cuh")
    return shipped_text("kernels", f"{name}.cu").replace('#include "common.cuh"', header)

"""Ships kernels/ and jobs/ inside the package. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["gwas_mpi*"]), "gwas_mpi.kernels", "gwas_mpi.jobs"],
    package_dir={"gwas_mpi.kernels": "kernels", "gwas_mpi.jobs": "jobs"},
    package_data={
        "gwas_mpi": ["py.typed", "__init__.pyi", "reporting/assets/*"],
        "gwas_mpi.kernels": ["*.cu", "*.cuh"],
        "gwas_mpi.jobs": ["*.sbatch", "*.sh"],
    },
)

#!/usr/bin/env bash
# The main job, with one rank a GPU. Edit the resources, then pass the options of `gwas-mpi run`:
#     sbatch run.sbatch --geno cohort --pheno traits.tsv --out results
# A rank holds 1/ranks of the model's genotypes, which take samples x variants / 4 bytes in all.
#SBATCH --job-name=gwas-mpi
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=02:00:00
set -euo pipefail

# --mpi is pmi2 for MPICH, and pmix for Open MPI.
srun --mpi="${SLURM_MPI_TYPE:-pmi2}" --cpus-per-task="$SLURM_CPUS_PER_TASK" gwas-mpi run --threads="$SLURM_CPUS_PER_TASK" "$@"

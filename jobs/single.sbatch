#!/usr/bin/env bash
# One process, with no GPU.
#SBATCH --job-name=gwas-@NAME@
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=@THREADS@
@MEMORY@
#SBATCH --time=@TIME@
#SBATCH --requeue
set -euo pipefail

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" @COMMAND@ \
  @ARGUMENTS@

#!/usr/bin/env bash
# Step 1. The ranks share the variants. A job that is pre-empted or runs out of time goes on from its checkpoints.
#SBATCH --job-name=gwas-@NAME@
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --ntasks=@COUNT@
#SBATCH --cpus-per-task=@THREADS@
@GPUS@
@MEMORY@
#SBATCH --time=@TIME@
#SBATCH --signal=B:USR1@@NOTICE@
#SBATCH --requeue
set -euo pipefail

@REQUEUE@

# Ranks must see all the GPUs that the job has on their node, or MPI cannot copy from card to card.
or_requeue srun --cpus-per-task="$SLURM_CPUS_PER_TASK"@BIND@@MPI@ @COMMAND@ \
  @ARGUMENTS@

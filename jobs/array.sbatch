#!/usr/bin/env bash
# One part of the work a job. To repeat some: sbatch --array=3,7 @NAME@.sbatch
#SBATCH --job-name=gwas-@NAME@
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --array=1-@COUNT@
#SBATCH --cpus-per-task=@THREADS@
@GPUS@
#SBATCH --ntasks=1
@MEMORY@
#SBATCH --time=@TIME@
#SBATCH --signal=B:USR1@@NOTICE@
#SBATCH --requeue
set -euo pipefail

@REQUEUE@

or_requeue srun --cpus-per-task="$SLURM_CPUS_PER_TASK" @COMMAND@ --task="$SLURM_ARRAY_TASK_ID/@COUNT@" \
  @ARGUMENTS@

#!/usr/bin/env bash
# Submits the study, each job to start when the one before it has ended well. Logs go beside this file.
# To go on after a failure, name the jobs that are left: submit.sh merge report
set -euo pipefail
cd "$(dirname "$0")"
unset SLURM_MEM_PER_{CPU,GPU,NODE}  # those of an enclosing job would clash with these jobs' own
options=(--output="${PWD//%/%%}/%x-%j.log")  # SLURM would expand a % in the folder's name too
options+=(@ARGUMENTS@)
[ $# -gt 0 ] || set -- @JOBS@

ids=()
trap '[ ${#ids[@]} -eq 0 ] || scancel "${ids[@]}"' ERR
for job in "$@"; do
  id=$(sbatch --parsable ${id:+"--dependency=afterok:$id" --kill-on-invalid-dep=yes} "${options[@]}" "$job.sbatch")
  id=${id%%;*}
  ids+=("$id")
  echo "$job $id"
done

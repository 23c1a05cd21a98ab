# SLURM requeues a job that is pre-empted, but not one that runs out of time. So on its notice, the job stops its
# command and requeues itself, until it has been restarted @MOST@ times.
or_requeue() {
  local job=@JOB@ out_of_time=0 status=0
  trap 'out_of_time=1; scancel --signal=TERM "$job" || true' USR1
  "$@" &
  wait $! || status=$?
  ((out_of_time)) || return $status
  wait $! && return  # the signal cut the first wait short
  if ((${SLURM_RESTART_COUNT:-0} < @MOST@)); then
    echo "Out of time; going on from the checkpoints when the job starts again" >&2
    scontrol requeue "$job"
  else
    echo "Out of time after @MOST@ restarts; raise --time, and submit the job again" >&2
  fi
  return 1
}

# shellcheck shell=bash disable=SC2154 # tests/cuda/run sets the options.
# Runs tests in the background, each in a process group with a time limit, and keeps their results.

# After this many hangs a part starts no more tests, each of which might take its whole limit too.
most_hangs=8
jobs_started=0

# record passed|failed|hung|skipped NAME [REASON [OUTPUT_FILE]]
# Adds a line to the part's results. pytest_results.py writes the same lines.
record() {
  local reason=${3:--}
  printf '%s\t%s\t%s\t%s\n' "$1" "$2" "${reason//[$'\t\n']/ }" "${4:--}" >>"$work/$part/results"
  [[ $1 == passed || $1 == skipped ]] || echo "$1: $2" >&2
}

is_chosen() { [[ $1 =~ $filter && (! $exclude || ! $1 =~ $exclude) ]]; }

# await_jobs N returns once at most N are running.
await_jobs() {
  local running
  while mapfile -t running < <(jobs -pr) && ((${#running[@]} > $1)); do wait -n || true; done
}

stop_jobs() { jobs -pr | xargs -r kill 2>/dev/null || true; }

# start_job AT_ONCE SECONDS JUDGE NAME COMMAND...
# Unless the command hangs, `JUDGE NAME STATUS` records its results. Its output is in the file $log.
start_job() {
  await_jobs $(($1 - 1))
  local hangs=("$work/$part"/*.hung)
  if $interrupted; then
    record skipped "$4" "not run, because of the interruption"
  elif ((${#hangs[@]} >= most_hangs)); then
    record skipped "$4" "not run, because too many tests of this part hung"
  else
    log=$work/$part/$((++jobs_started)).log
    run_job "${@:2}" &
  fi
}

run_job() {
  set +e
  local start=$SECONDS group status stopped=false
  trap 'stopped=true' TERM HUP
  # timeout makes the process group. At SIGABRT, Python prints every thread's stack.
  GPU_TEST_LOG=$log timeout --signal=ABRT --kill-after=3 "$1" "${@:4}" </dev/null >"$log" 2>&1 &
  group=$!
  $stopped || wait "$group" 2>/dev/null
  status=$?
  kill -KILL -- "-$group" 2>/dev/null
  if $stopped; then
    record failed "$3" "interrupted after $((SECONDS - start)) s" "$log"
  elif ((status == 124 || (status == 137 && SECONDS - start >= $1))); then
    : >"$log.hung"
    record hung "$3" "killed after $1 s" "$log"
  else
    "$2" "$3" "$status"
  fi
}

# The plainest judge.
judge_status() {
  if (($2 == 0)); then
    record passed "$1"
  elif (($2 > 128)); then
    record failed "$1" "ended by signal $(($2 - 128))" "$log"
  else
    record failed "$1" "exit status $2" "$log"
  fi
}

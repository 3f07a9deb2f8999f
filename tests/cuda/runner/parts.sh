# shellcheck shell=bash disable=SC2154 # tests/cuda/run sets the options.
# Each run_PART starts that part's tests.

judge_gtest() {
  if (($2 == 0)) && grep -q '^\[  SKIPPED \]' "$log"; then
    record skipped "$1" "$(sed -n '/: Skipped$/{n;p;q}' "$log")"
  else
    judge_status "$@"
  fi
}

# run_gtests PROGRAM AT_ONCE GTEST_FILTER
# Tests count what the driver was asked, and break it, so each gets a process of its own.
run_gtests() {
  local listing=$work/$part/listing name names hooks
  if ! "$bin/$1" --gtest_list_tests --gtest_filter="$3" >"$listing" 2>&1; then
    record failed "$1" "it cannot list its tests" "$listing"
    return
  fi
  mapfile -t names < <(awk '/^[A-Z]/ { suite = $1 } /^  / { print suite $1 }' "$listing")
  for name in "${names[@]}"; do
    is_chosen "$name" || continue
    # Without its hooks on the driver, UCX does not see GPU memory being freed.
    hooks=(UCX_MEM_CUDA_HOOK_MODE=none)
    [[ $name != Over/Conformance.* ]] || hooks=()
    start_job "$2" "$limit" judge_gtest "$name" \
      env "${hooks[@]}" "$bin/$1" --gtest_color=no --gtest_filter="$name"
  done
}

run_conformance() { run_gtests cuda_tests "$jobs" '-DriverRules.*'; }

# These measure whether calls wait, which a busy GPU would blur.
run_driver() { run_gtests cuda_tests $((jobs < 2 ? jobs : 2)) 'DriverRules.*'; }

# The plug-in has recorded each test. Status 1 means that it saw a failure, and 5 that no test ran.
judge_pytest() {
  [[ -e $log.finished && $2 == [015] ]] || record failed "$1" "pytest ended with status $2" "$log"
}

run_python() {
  local file name lacks
  lacks=$(python_lacks pytest numpy) # The tests look for PyTorch themselves.
  for file in "$root"/tests/gpu/test_*.py; do
    name=${file#"$root/"}
    if [[ $lacks ]]; then
      record skipped "$name" "$lacks"
      continue
    fi
    start_job "$jobs" $((3 * limit)) judge_pytest "$name" \
      env PYTHONPATH="$root/tests/cuda/runner${PYTHONPATH:+:$PYTHONPATH}" \
      PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$python" -m pytest "$file" --rootdir="$root" \
      --override-ini=addopts= --verbose --capture=no --tb=short --color=no -p no:cacheprovider \
      -p pytest_results --results="$work/$part/results" --filter="$filter" --exclude="$exclude"
  done

  name=tests/python/gpu_program.py
  is_chosen "$name" || return 0
  if [[ $lacks ]]; then
    record skipped "$name" "$lacks"
  else
    start_job "$jobs" "$limit" judge_status "$name" env RANK=3 LOCAL_RANK=3 "$python" "$root/$name"
  fi
}

judge_benchmarks() {
  if (($2 == 77)); then
    record skipped "$1" "$(<"$work/$part/table")"
    rm "$work/$part/table"
  else
    judge_status "$@"
  fi
}

run_benchmarks() {
  local name=perf/gpu/benchmarks.py lacks
  is_chosen "$name" || return 0
  lacks=$(python_lacks numpy)
  if [[ $lacks ]]; then
    record skipped "$name" "$lacks"
  else
    # shellcheck disable=SC2016 # The inner shell expands these.
    start_job 1 $((3 * limit)) judge_benchmarks "$name" \
      sh -c 'exec "$@" >"$0"' "$work/$part/table" "$python" "$root/$name" "${texts[@]}"
  fi
}

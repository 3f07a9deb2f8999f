# shellcheck shell=bash disable=SC2154 # tests/fabric/run sets the options.
# The parts of test-cluster. One test runs at a time, so that none disturbs another.

print_line_rates() {
  local rows=$work/bench/rows
  echo
  echo "## Line rate"
  echo
  echo "$(grep -c 'reaches the goal |$' "$rows") of $(grep -c '^|' "$rows") measurements reach" \
    "the goal, 95% of line rate. That is the port's rate, capped by the PCIe link's."
  echo "Rates are in Gbit/s, from the first host to the second."
  echo "With \`auto\`, Tensorferry chooses the ports."
  echo
  echo "| Card | Memory | Transfer | Line rate | Ours | Share | ib_read_bw | Its share |" \
    "Ours to its | Likely cause |"
  echo "|---|---|---|---|---|---|---|---|---|---|"
  grep '^|' "$rows"
  echo
  awk '/^- / && !seen[$0]++' "$rows"
}

run_bench() {
  local card
  for card in $(planned card) auto; do
    is_chosen "bench/$card" || continue
    # shellcheck disable=SC2016 # The inner shell expands these.
    start_job 1 $((8 * limit)) judge_status "bench/$card" sh -c 'exec "$@" >>"$0"' \
      "$work/bench/rows" "$bin/test_host" measure "$card" "$sizes" "$seconds"
  done
  await_jobs 0
  [[ ! -s $work/bench/rows ]] || print_line_rates >>"$work/summary"
}

run_suite() {
  # In the guest, the mode without eager messages would add minutes and nothing of RDMA's.
  local modes='*'
  [[ $TENSORFERRY_TEST_RDMA != emulated ]] || modes=rdma
  if [[ $(planned card) ]]; then
    run_gtests "$1" 1 "Over/*/$modes"
  else
    record failed "$1" "not run, because a host has no usable RDMA port"
  fi
}

run_cpu() { run_suite conformance_tests; }

run_gpu() {
  if [[ ! $(planned gpus) ]]; then
    record skipped cuda_tests "a host has no GPU, or this build has no support for one"
    return
  fi
  # The tests check that they take the path that `doctor` found on both hosts.
  if (($(grep -c 'to a host like this one: gpudirect' "$work/host") == 2)); then
    export TENSORFERRY_TEST_GPUDIRECT=1
  fi
  run_suite cuda_tests
}

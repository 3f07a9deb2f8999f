# shellcheck shell=bash disable=SC2034,SC2154 # Its variables are shared with the other files.
# The course of a run, for tests/cuda/run and tests/fabric/run. Each of those gives `root`, `usage`,
# `all_parts` with a run_PART for each, and the report's `title` and `setting`.

# shellcheck source-path=SCRIPTDIR
{
  source "$root/tests/cuda/runner/host.sh"
  source "$root/tests/cuda/runner/jobs.sh"
  source "$root/tests/cuda/runner/parts.sh"
  source "$root/tests/cuda/runner/report.sh"
}

# A test gives up by itself after 60 s, and says more than its killing would.
limit=75
[[ ${TENSORFERRY_TEST_RDMA:-} != emulated ]] || limit=600
cores=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc) # nproc obeys these.
parts=() texts=() report='' filter='' exclude='' interrupted=false
declare -A part_seconds

misuse() {
  echo "error: $* (try --help)" >&2
  exit 2
}

need_count() {
  [[ ${!1} =~ ^[1-9][0-9]*$ ]] || misuse "--$1 needs a positive whole number"
}

# read_arguments 'OPTION|...' BIN_FOLDER ARGUMENT...
# Those options and the common ones each set the variable of their name.
read_arguments() {
  local options="--@(report|filter|exclude|limit|$1)" option pattern
  (($# > 1)) || misuse "the folder with the programs is missing"
  bin=$(cd "$2" && pwd)
  shift 2
  while (($#)); do
    # shellcheck disable=SC2254 # It is a pattern.
    case $1 in
      $options=*)
        option=${1%%=*}
        printf -v "${option#--}" %s "${1#*=}"
        ;;
      $options)
        (($# > 1)) || misuse "$1 needs a value"
        printf -v "${1#--}" %s "$2"
        shift
        ;;
      --) texts=("${@:2}") && break ;;
      -h | --help) usage && exit ;;
      *)
        [[ " ${all_parts[*]} " == *" $1 "* && $1 != *' '* ]] ||
          misuse "there is no part or option '$1'"
        [[ " ${parts[*]} " == *" $1 "* ]] || parts+=("$1")
        ;;
    esac
    shift
  done
  ((${#parts[@]})) || parts=("${all_parts[@]}")
  need_count limit
  for pattern in "$filter" "$exclude"; do
    # shellcheck disable=SC2319 # The condition's status is 2 for a malformed pattern.
    [[ '' =~ $pattern ]] || (($? == 1)) || misuse "'$pattern' is not a regular expression"
  done
}

# Makes the folder `work`. Its file `host` goes into the report, and `summary` into the summary.
open_work() {
  [[ ! $report ]] || : >"$report" || misuse "the report cannot be written"
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  trap 'interrupted=true; stop_jobs' INT TERM HUP
}

# Writes the report too, and fails unless that says "passed".
run_parts() {
  local start
  for part in "${parts[@]}"; do
    mkdir "$work/$part"
    : >"$work/$part/results"
    start=$SECONDS
    if $interrupted; then
      record failed "$part" "not run, because of the interruption"
    else
      echo "==> $part" >&2
      "run_$part"
      await_jobs 0
    fi
    part_seconds[$part]=$((SECONDS - start))
  done

  if [[ $report ]]; then
    print_report >"$report"
    print_summary
    echo "The report is in $report."
  else
    print_report
  fi
  [[ $(verdict) == passed ]]
}

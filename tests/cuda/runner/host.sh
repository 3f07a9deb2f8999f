# shellcheck shell=bash disable=SC2154 # tests/cuda/run sets the options.
# What this host has: its driver and its Python.

# Sets `simulated`, and the environment of every test.
prepare_host() {
  simulated=false
  local gpus=(/dev/nvidia[0-9]*)
  if ((${#gpus[@]} == 0)) && ! nvidia-smi -L >/dev/null 2>&1; then
    simulated=true
    export LD_LIBRARY_PATH=${bin%/*}/simulated-gpu${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  fi
  # A kernel without tcp_diag, such as gVisor's, cannot tell the tests' processes from other users'.
  if [[ ! ${TENSORFERRY_TOKEN:-}${TENSORFERRY_TOKEN_FILE:-} ]]; then
    TENSORFERRY_TOKEN=$(head -c 24 /dev/urandom | base64)
    export TENSORFERRY_TOKEN
  fi
  export PATH=$bin:$PATH PYTHONUNBUFFERED=1 PYTHONFAULTHANDLER=1
  ulimit -c 0 # A hung test is aborted.
}

# Prints what keeps Python from running tests that import the given modules, if anything does.
# shellcheck disable=SC2120 # parts.sh names modules.
python_lacks() {
  type -P "$python" >/dev/null || { echo "there is no $python" && return; }
  "$python" "$root/tests/cuda/runner/probe_python.py" lacks "${oldest_python:-3.10}" "$@" ||
    echo "$python is too old or does not work"
}

describe_gpus() {
  if $simulated; then
    echo "- Driver: simulated, because this host has no GPU"
    return
  fi
  timeout 20 nvidia-smi --query-gpu=index,name,memory.total,driver_version --format=csv,noheader |
    sed -E 's/^([0-9]+), (.*), /- GPU \1: \2, driver /'
  timeout 20 nvidia-smi | sed -nE 's/.*CUDA Version: *([0-9.]+).*/- Driver for CUDA \1/p'
}

# A command that fails here leaves its error in the report, and stops nothing.
describe_host() (
  set +e
  exec 2>&1
  describe_gpus
  echo "- Processor: $(sed -n '/^model name/{s/.*: //p;q}' /proc/cpuinfo), $cores cores"
  echo "- System: $(uname -srm), $(getconf GNU_LIBC_VERSION)"
  if [[ " ${parts[*]} " =~ \ (python|benchmarks)\  && ! $(python_lacks) ]]; then
    echo "- $("$python" "$root/tests/cuda/runner/probe_python.py" versions)"
  fi
  describe_run
)

describe_run() {
  local name
  echo "- Started: $(date -u '+%F %R UTC')"
  echo "- Version: $("$bin/tensorferry" --version | paste -sd ' ')"
  [[ ! -f $root/COMMIT ]] || echo "- Commit: $(<"$root/COMMIT")"
  for name in "${!TENSORFERRY_TEST_@}" "${!UCX_@}" CUDA_VISIBLE_DEVICES CUDA_DEVICE_MAX_CONNECTIONS; do
    [[ ! -v $name ]] || echo "- \`$name=${!name}\`"
  done
  [[ ! $filter ]] || echo "- Only the tests that match \`$filter\`"
  [[ ! $exclude ]] || echo "- Without the tests that match \`$exclude\`"
}

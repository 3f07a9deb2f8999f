#!/usr/bin/env bash
# Runs a master on the first node, and a command on every task.
# Usage: sbatch --nodes=4 --ntasks-per-node=8 run.sbatch python ring.py
# MASTER_ADDR and TENSORFERRY_LAUNCH_PORT choose the master's address; workers use the network that it is on.
#SBATCH --job-name=tensorferry
#SBATCH --output=tensorferry-%j.out
set -euo pipefail

die() { echo "error: $*" >&2; exit 1; }
(($#)) || die "usage: sbatch run.sbatch COMMAND [ARGUMENT...]"

# A host's own name often resolves to 127.0.1.1, which the others cannot reach.
own_address() {
  local address
  for address in $(getent ahostsv4 "$(hostname)" | cut -d ' ' -f 1) $(hostname -I); do
    [[ $address == 127.* || $address == *:* ]] || { echo "$address" && return; }
  done
  echo 127.0.0.1
}

master='' token_file=''
clean_up() {
  trap '' TERM
  [[ -z $token_file ]] || rm -f "$token_file"
  [[ -z $master ]] || { kill "$master" && wait "$master"; } 2>/dev/null || true
}
trap clean_up EXIT
trap : TERM  # scancel signals the tasks too, and srun returns once they have stopped.

# In a file, so that the job's owner can watch it from a login node.
if [[ -z ${TENSORFERRY_TOKEN:-}${TENSORFERRY_TOKEN_FILE:-} ]]; then
  token_file=$(mktemp "$PWD/tensorferry-$SLURM_JOB_ID.XXXXXX.token")
  head -c 32 /dev/urandom | base64 >"$token_file"
  export TENSORFERRY_TOKEN_FILE=$token_file
fi

# On a free port, since jobs may share a node.
listen=${MASTER_ADDR:-$(own_address)}:${TENSORFERRY_LAUNCH_PORT:-0}
exec {master_output}< <(exec tensorferry master --listen "$listen")
master=$!
read -r -u "$master_output" _ _ TENSORFERRY_MASTER || die "the master did not start"
export TENSORFERRY_MASTER
echo "To watch: tensorferry status --watch --master $TENSORFERRY_MASTER" \
  ${TENSORFERRY_TOKEN_FILE:+--token-file "${TENSORFERRY_TOKEN_FILE@Q}"}

# Slurm hands down the login node's limit on locked memory, which may be too low for RDMA.
ulimit -S -l hard
# Not every release of srun inherits --cpus-per-task.
srun --export=ALL --kill-on-bad-exit ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} "$@"

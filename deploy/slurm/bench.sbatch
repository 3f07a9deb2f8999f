#!/usr/bin/env bash
# Measures every link between the nodes of an allocation, and writes fabric-JOBID.html and .csv.
# Usage: sbatch --nodes=16 bench.sbatch [FLAGS OF `tensorferry bench`]
#SBATCH --job-name=fabric
#SBATCH --output=fabric-%j.out
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=30
set -euo pipefail

# These are variables, so that flags override them.
export TENSORFERRY_PATTERN=${TENSORFERRY_PATTERN:-all-pairs}
export TENSORFERRY_HTML=${TENSORFERRY_HTML:-fabric-$SLURM_JOB_ID.html}
export TENSORFERRY_CSV=${TENSORFERRY_CSV:-fabric-$SLURM_JOB_ID.csv}

# Rank 0 starts a master for this job alone, beside any that the cluster already has.
unset TENSORFERRY_MASTER
export TENSORFERRY_LAUNCH_PORT=${TENSORFERRY_LAUNCH_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
if [[ -z ${TENSORFERRY_TOKEN:-}${TENSORFERRY_TOKEN_FILE:-} ]]; then
  TENSORFERRY_TOKEN=$(head -c 32 /dev/urandom | base64)
  export TENSORFERRY_TOKEN
fi

# Slurm hands down the login node's limit on locked memory, which may be too low for RDMA.
ulimit -S -l hard
exec srun --export=ALL --cpu-bind=none tensorferry bench "$@"

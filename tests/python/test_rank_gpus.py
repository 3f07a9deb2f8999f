"""Which GPU `Worker.from_env` takes, on the simulated driver with its two."""

import os
from pathlib import Path

import pytest

import tensorferry as ferry

DRIVER = Path(ferry.__file__).parents[2] / "simulated-gpu"

PROGRAM = """
    import ast, sys
    options = ast.literal_eval(sys.argv[1])
    try:
        with ferry.Worker.from_env(job="a", timeout=60, **options) as worker:
            print(worker.device)
    except ferry.InvalidArgument as error:
        print(error)
"""


@pytest.fixture
def outcome(programs, master):
    """The device of one of two ranks that have no LOCAL_RANK, or why it has none."""
    if not DRIVER.exists():
        pytest.skip("this build has no CUDA support")

    def run(assignments, **options):
        env = {
            "LD_LIBRARY_PATH": f"{DRIVER}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":"),
            "TENSORFERRY_MASTER": master.address,
            "WORLD_SIZE": "2",
        }
        env.update(pair.split("=") for pair in assignments.split())
        return programs.run(PROGRAM, repr(options), env=env).strip()

    return run


@pytest.mark.parametrize(
    "hint", ["LOCAL_WORLD_SIZE=2", "MASTER_ADDR=localhost", "SLURM_PROCID={0} SLURM_LOCALID={0}"]
)
def test_ranks_of_one_host_take_different_gpus(outcome, hint):
    assert [outcome(f"RANK={rank} {hint.format(rank)}") for rank in (0, 1)] == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize("variables", ["RANK=0", "RANK=1", "RANK=1 SLURM_PROCID=0 SLURM_LOCALID=0"])
def test_unknown_local_rank_is_refused(outcome, variables):
    error = outcome(variables)
    assert "set LOCAL_RANK" in error
    assert "gpus=" in error


def test_local_rank_is_not_needed_without_a_choice(outcome):
    assert outcome("RANK=1 TENSORFERRY_GPUS=1") == "cuda:1"
    assert outcome("RANK=1", gpus=[1]) == "cuda:1"
    assert outcome("RANK=1", gpus=[]) == "cpu"

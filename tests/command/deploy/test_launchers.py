"""deploy/torchrun and deploy/mpirun under the real launchers, on two machines."""

import json

import pytest
from conftest import finish
from machines import (
    DEPLOY,
    PATH,
    RING,
    RING_ON_TWO_MACHINES,
    Machines,
    needs_package,
    ring_lines,
)
from network import needs_namespaces
from tools import needs

pytestmark = needs_namespaces
TORCHRUN, MPIRUN = DEPLOY / "torchrun/run", DEPLOY / "mpirun/run"


@pytest.fixture
def machines(tmp_path):
    with Machines(tmp_path, 2) as running:
        yield running


@pytest.fixture
def open_mpi(machines):
    """Its settings, with a stand-in for ssh that likewise passes no variable on."""
    shell = machines.folder / "remote-shell"
    shell.write_text(
        f"""#!/bin/sh
        host=$1
        shift
        exec env -i PATH='{PATH}' {machines.folder}/on-"$host" sh -c "$*"
        """
    )
    shell.chmod(0o755)
    return {
        "OMPI_MCA_plm_rsh_agent": str(shell),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }


@needs_package
@needs("torchrun")
def test_torchrun_runs_the_ring(machines):
    command = TORCHRUN, f"node0,{machines.network.address(1)}", "2", *RING
    launches = [machines.start(i, *command, env={"TENSORFERRY_TOKEN": "secret"}) for i in (0, 1)]
    results = [finish(launch) for launch in launches]
    assert [result.returncode for result in results] == [0, 0], results
    assert ring_lines("".join(result.stdout for result in results)) == RING_ON_TWO_MACHINES


def test_torchrun_refuses_a_host_that_is_not_listed(machines):
    result = machines.run(1, TORCHRUN, "node0,node10", "1", "true")
    assert (result.returncode, "node1 is not among the hosts" in result.stderr) == (2, True)


@needs_package
@needs("mpirun")
def test_mpirun_runs_the_ring(machines, open_mpi):
    output = machines.output(0, MPIRUN, "node0,node1", "2", *RING, env=open_mpi)
    assert ring_lines(output) == RING_ON_TWO_MACHINES


@needs("mpirun")
def test_mpirun_runs_bench(machines, open_mpi):
    bench = "tensorferry", "bench", "--pattern=all-pairs", "--seconds=0.05", "--json"
    output = machines.output(0, MPIRUN, "node0,node1", "1", *bench, env=open_mpi)
    rows = json.loads(output)["results"]
    assert sorted((r["source_host"], r["destination_host"], r["verified"]) for r in rows) == [
        ("node0", "node1", True),
        ("node1", "node0", True),
    ]

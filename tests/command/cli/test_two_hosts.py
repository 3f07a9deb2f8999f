"""How test-cluster's hosts meet and part. `scripts/test rdma` runs it on RDMA."""

import os
import signal
from pathlib import Path

import pytest
from conftest import COMMAND, ROOT, eventually, finish
from machines import Machines
from network import needs_namespaces

pytestmark = [
    needs_namespaces,
    pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="this host has RDMA"),
]
TOKEN = {"TENSORFERRY_TOKEN": "a secret"}
BRIEFLY = "--sizes=64K", "--seconds=0.05"


@pytest.fixture
def machines(tmp_path):
    with Machines(tmp_path, 2) as both:
        yield both


def start(machines, index, *arguments, env=TOKEN):
    runner = ROOT / "tests/fabric/run", Path(COMMAND).parent
    return machines.start(index, *runner, *arguments, env=env)


def family(pid):
    """The arguments of a process and of each of its descendants."""
    try:
        found = {pid: Path(f"/proc/{pid}/cmdline").read_text().split("\0")}
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                found |= family(int(child))
    except (FileNotFoundError, ProcessLookupError):
        return {}
    return found


def find(process, argument):
    return eventually(lambda: [p for p, line in family(process.pid).items() if argument in line])[0]


@pytest.mark.parametrize("launcher", [False, True])
def test_hosts_without_cards_report_the_fallback(machines, tmp_path, launcher):
    slurm = {"SLURM_NTASKS": "2", "SLURM_STEP_NODELIST": "node[1,0]", "SLURM_STEP_NUM_NODES": "2"}
    line = *BRIEFLY, "--report=report.md", *([] if launcher else ["--first=node1"])
    hosts = [
        start(
            machines,
            i,
            *line,
            env=TOKEN | (slurm | {"SLURM_PROCID": str(1 - i)}) if launcher else TOKEN,
        )
        for i in range(2)
    ]
    second, first = map(finish, hosts)
    assert (first.returncode, second.returncode) == (1, 0), first.stderr + second.stderr
    assert "Result between node1 and node0: **failed**" in first.stdout
    report = (tmp_path / "report.md").read_text()
    for expected in (
        "On node0, **no RDMA port is usable**",
        "| auto | host | read 64 KiB | - |",
        "| fell back to TCP |",
        "there is no RDMA device",
        "not run, because a host has no usable RDMA port",
        "### node0\n",
        "tcp works",
    ):
        assert expected in report


@pytest.mark.parametrize(("index", "missing"), [(0, "second"), (1, "first")])
def test_host_that_never_comes_is_an_error(machines, index, missing):
    result = finish(start(machines, index, "--first=node0", "--wait=1"))
    assert (result.returncode, f"did not meet the {missing} host" in result.stderr) == (1, True)


def test_hosts_need_the_same_token(machines):
    result = finish(start(machines, 0, "--first=node0", env={"TENSORFERRY_INSECURE": "1"}))
    assert (result.returncode, "both need the same secret" in result.stderr) == (1, True)
    first = start(machines, 0, "--first=node0")
    result = finish(start(machines, 1, "--first=node0", env={"TENSORFERRY_TOKEN": "another"}))
    assert (result.returncode, "token" in result.stderr, first.poll()) == (1, True, None)


@pytest.mark.parametrize(("victim", "lost"), [(0, "first"), (1, "second")])
def test_lost_host_ends_the_other_and_its_programs(machines, victim, lost):
    line = "--first=node0", "bench", "--sizes=64K", "--seconds=1000"
    hosts = [start(machines, index, *line) for index in range(2)]
    ranks = [find(host, "--json") for host in hosts]
    for rank in ranks:  # So that none ends by itself.
        os.kill(rank, signal.SIGSTOP)
    os.kill(find(hosts[victim], "meet"), signal.SIGKILL)
    results = [finish(host) for host in hosts]
    other = results[1 - victim]
    assert (other.returncode, f"the {lost} host was lost" in other.stderr) == (1, True)
    assert "### node1" in results[0].stdout
    eventually(lambda: not any(family(rank).get(rank, [""])[0] for rank in ranks))


def test_one_host_without_a_launcher_is_told_how(machines):
    result = finish(start(machines, 0))
    assert (result.returncode, "the same --first HOST" in result.stderr) == (1, True)

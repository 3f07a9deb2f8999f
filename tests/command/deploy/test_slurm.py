"""deploy/slurm on a real Slurm, whose two nodes are network namespaces."""

import csv
import json
import os
import shlex

import pytest
from conftest import eventually
from machines import (
    DEPLOY,
    RING,
    RING_ON_TWO_MACHINES,
    Machines,
    needs_package,
    ring_lines,
)
from network import needs_namespaces
from tools import needs

pytestmark = [needs_namespaces, needs("munged", "slurmctld", "slurmd", "sbatch")]
BENCH, RUN = DEPLOY / "slurm/bench.sbatch", DEPLOY / "slurm/run.sbatch"
# Sockets need a short path, and munge's one that everybody can reach.
MUNGE_SOCKET = "/dev/shm/munge.socket"
CONFIGURATION = """
ClusterName=test
SlurmctldHost=node0({first})
SlurmUser=root
AuthInfo=socket={munge_socket}
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile=/dev/shm/slurmd.pid
SlurmdSpoolDir=/dev/shm/spool
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
ReturnToService=2
NodeName=node0 NodeAddr={first} CPUs=4
NodeName=node1 NodeAddr={second} CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, machines):
        self.machines, self.folder = machines, machines.folder
        key = self.folder / "munge.key"
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        for index in 0, 1:
            self._start_munge(index, key)
        first, second = (machines.network.address(index) for index in (0, 1))
        configuration = self.folder / "slurm.conf"
        configuration.write_text(
            CONFIGURATION.format(
                folder=self.folder, munge_socket=MUNGE_SOCKET, first=first, second=second
            )
        )
        # No cgroup is used, but the plugin for version 2 would ask systemd for one.
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        machines.env["SLURM_CONF"] = str(configuration)
        self._start_daemon(0, "slurmctld", "-D")
        for index in 0, 1:
            self._start_daemon(index, "slurmd", "-D")
        eventually(lambda: self._ask("sinfo", "--format=%D %t") == "2 idle")

    def submit(self, *arguments, **options):
        return self.machines.output(1, "sbatch", "--parsable", *arguments, **options).strip()

    def wait(self, job):
        """Returns the job's state and output."""
        state = "squeue", "--states=all", "--format=%T", f"--jobs={job}"
        eventually(lambda: self._ask(*state) not in ("PENDING", "RUNNING", "COMPLETING"))
        return self._ask(*state), self.printed(job)

    def printed(self, job):
        return "".join(path.read_text() for path in self.folder.glob(f"*-{job}.out"))

    def token_files(self, job):
        return list(self.folder.glob(f"tensorferry-{job}.*.token"))

    def _ask(self, *command):
        return self.machines.output(0, *command, "--noheader").strip()

    def _start_munge(self, index, key):
        flags = "--foreground", f"--socket={MUNGE_SOCKET}", f"--key-file={key}"
        flags += "--pid-file=/dev/shm/munge.pid", "--seed-file=/dev/shm/munge.seed"
        self._start_daemon(index, "munged", *flags)
        trial = "munge", "--no-input", f"--socket={MUNGE_SOCKET}"
        eventually(lambda: self.machines.run(index, *trial).returncode == 0)

    def _start_daemon(self, index, name, *flags):
        with (self.folder / f"{name}-{index}.log").open("w") as log:
            self.machines.start(index, name, *flags, stdout=log, stderr=log)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with Machines(tmp_path_factory.mktemp("slurm"), 2) as machines:
        yield Slurm(machines)


def test_bench_measures_the_allocation(slurm):
    job = slurm.submit(BENCH, "--seconds=0.05")
    state, output = slurm.wait(job)
    assert state == "COMPLETED", output
    rows = csv.DictReader((slurm.folder / f"fabric-{job}.csv").read_text().splitlines())
    assert sorted((r["source_host"], r["destination_host"], r["verified"]) for r in rows) == [
        ("node0", "node1", "true"),
        ("node1", "node0", "true"),
    ]
    assert "node1" in (slurm.folder / f"fabric-{job}.html").read_text()


@needs_package
def test_a_program_runs_on_every_task(slurm):
    job = slurm.submit("--nodes=2", "--ntasks-per-node=2", RUN, *RING)
    state, output = slurm.wait(job)
    assert (state, ring_lines(output)) == ("COMPLETED", RING_ON_TWO_MACHINES), output
    assert slurm.token_files(job) == []


@needs_package
def test_two_jobs_share_one_node(slurm):
    one_node = "--nodelist=node1", "--nodes=1", "--ntasks=2", RUN
    waiting = slurm.submit(*one_node, "sleep", "600")
    eventually(lambda: "To watch: " in slurm.printed(waiting))
    state, output = slurm.wait(slurm.submit(*one_node, *RING))
    slurm.machines.output(0, "scancel", waiting)
    assert state == "COMPLETED", output
    assert ring_lines(output) == [
        "ring/0 on node1 sent to ring/1 by shm",
        "ring/1 on node1 sent to ring/0 by shm",
    ]


def test_a_failed_task_ends_the_job(slurm):
    task = "sh", "-c", '[ "$SLURM_PROCID" = 0 ] && exec sleep 600'
    job = slurm.submit("--nodes=2", RUN, *task)
    assert slurm.wait(job)[0] == "FAILED"
    assert slurm.token_files(job) == []


def test_a_job_is_watched_and_cancelled(slurm):
    machines = slurm.machines
    worker = "sh", "-c", 'exec tensorferry worker --name "w/$SLURM_PROCID"'
    settings = {"TENSORFERRY_METRICS": "0.0.0.0"}
    job = slurm.submit("--nodes=2", RUN, *worker, env=settings)
    eventually(lambda: slurm.printed(job).count("ready\n") == 2)
    assert [path.stat().st_mode & 0o777 for path in slurm.token_files(job)] == [0o600]

    watch = shlex.split(slurm.printed(job).splitlines()[0].removeprefix("To watch: "))
    watch[watch.index("--watch")] = "--json"
    workers = json.loads(machines.output(1, *watch))["workers"]
    addresses = [machines.network.address(index) for index in (0, 1)]
    assert [each["address"].split(":")[0] for each in workers] == addresses
    targets = json.loads(machines.network.get(1, f"{addresses[0]}:7421", "/targets")[1])
    assert sorted(t.split(":")[0] for group in targets for t in group["targets"]) == addresses

    machines.output(0, "scancel", job)
    assert slurm.wait(job)[0] == "CANCELLED"
    assert slurm.token_files(job) == []

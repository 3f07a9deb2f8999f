"""`Worker.from_env` under real torchrun and mpirun, and with Slurm's and Kubernetes' variables."""

import sys

import pytest

import tensorferry as ferry

RING = """
    import os
    with ferry.Worker.from_env(timeout=120) as worker:
        session = worker.join("ring", wait_for={"worker": 2})
        other = f"worker/{1 - worker.task}"
        sent = session.isend("x", bytes([worker.task]), to=other)
        got = session.recv("x", source=other).memoryview()[0]
        sent.wait()
        os.write(1, f"{worker.task} got {got}\\n".encode())
"""


def torchrun(nproc, port):
    rendezvous = (
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{port}",
        "--local-addr=127.0.0.1",
    )
    return sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={nproc}", *rendezvous


def test_torchrun(programs, isolated):
    launch = programs.launch(*isolated, *torchrun(2, 29400), programs.write(RING))
    assert sorted(programs.finish(launch, quiet=False).splitlines()) == ["0 got 1", "1 got 0"]


def test_two_torchrun_launches_share_a_master(programs, isolated):
    program = programs.write(
        """
        import os, sys
        job, other = sys.argv[1:]
        with ferry.Worker.from_env(job=job, timeout=120) as worker:
            session = worker.join("both", wait_for={job: 2, other: 2})
            peer = f"{other}/{worker.task}"
            sent = session.isend("x", job.encode(), to=peer)
            got = bytes(session.recv("x", source=peer).memoryview()).decode()
            sent.wait()
            os.write(1, f"{job}/{worker.task} of {worker.world_size}: {got}\\n".encode())
        """
    )
    commands = [
        [*torchrun(2, 29400), str(program), "actor", "learner"],
        [*torchrun(2, 29401), str(program), "learner", "actor"],
    ]
    both = programs.write(
        f"""
        import os, subprocess
        with ferry.Master("127.0.0.1:0") as master:
            env = os.environ | {{"TENSORFERRY_MASTER": master.address}}
            launches = [subprocess.Popen(command, env=env) for command in {commands!r}]
            assert [launch.wait() for launch in launches] == [0, 0]
        """
    )
    output = programs.finish(programs.launch(*isolated, sys.executable, both), quiet=False)
    assert sorted(output.splitlines()) == [
        "actor/0 of 2: learner",
        "actor/1 of 2: learner",
        "learner/0 of 2: actor",
        "learner/1 of 2: actor",
    ]


def test_mpirun(programs, isolated):
    mpirun = (
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--mca",
        "oob_tcp_if_include",
        "lo",
        "-n",
        "2",
    )
    launch = programs.launch(*isolated, *mpirun, sys.executable, programs.write(RING))
    assert sorted(programs.finish(launch, quiet=False).splitlines()) == ["0 got 1", "1 got 0"]


@pytest.mark.parametrize(
    ("rank", "shared"),
    [
        ("SLURM_PROCID", {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "1"}),
        ("JOB_COMPLETION_INDEX", {"MASTER_ADDR": "localhost"}),
    ],
)
def test_ranks_with_a_schedulers_variables(programs, free_port, rank, shared):
    ranks = [
        programs.start(RING, env=shared | {rank: str(i), "TENSORFERRY_LAUNCH_PORT": free_port})
        for i in (1, 0)
    ]
    assert [programs.finish(each) for each in ranks] == ["1 got 0\n", "0 got 1\n"]


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ("", "not started by torchrun"),
        ("RANK=first", 'RANK="first"'),
        ("RANK=0 TENSORFERRY_MASTER=127.0.0.1:1", "name their job"),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=head", "insecure=True"),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", "set MASTER_ADDR"),
    ],
)
def test_what_is_missing_is_named(env, words, monkeypatch):
    for pair in env.split():
        monkeypatch.setenv(*pair.split("="))
    with pytest.raises(ValueError, match=words):
        ferry.Worker.from_env(timeout=1)


def test_port_of_another_launch_is_named(master, monkeypatch):
    port = master.address.rpartition(":")[2]
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "TENSORFERRY_LAUNCH_PORT": port}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ferry.Error, match=f"{port}.*set TENSORFERRY_LAUNCH_PORT"):
        ferry.Worker.from_env()

"""Workers keep to a range of ports. Each program has a network of its own, where all are free."""

import sys

import pytest

import tensorferry as ferry

PREAMBLE = """
import concurrent.futures, pathlib, tensorferry as ferry

master = ferry.Master()

def start(task, ports, **options):
    return ferry.Worker(f"w/{task}", master.address, transport="tcp", ports=ports, **options)

def cross(a, b):
    with a.join("s") as one, b.join("s") as other:
        sent = one.isend("x", b"z" * 100_000, to=b.name, timeout=60)
        received = other.irecv("x", source=a.name, timeout=60)
        sent.wait()
        assert len(received.wait().memoryview()) == 100_000

def listening():
    tables = [pathlib.Path("/proc/self/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for t in tables if t.exists() for line in t.read_text().splitlines()]
    return {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"} - {7420}
"""


@pytest.fixture
def run(programs, isolated):
    def in_own_network(source):
        program = programs.write(source, PREAMBLE)
        return programs.finish(programs.launch(*isolated, sys.executable, program), quiet=False)

    return in_own_network


def test_workers_that_start_at_once_fill_the_range_and_the_next_is_refused(run):
    refusal = run("""
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            starts = [threads.submit(start, n, range(7500, 7524), metrics=":0") for n in range(8)]
        workers = [each.result() for each in starts]
        for worker in workers[1:]:
            cross(workers[0], worker)
        assert listening() == set(range(7500, 7524)), listening()
        try:
            start(8, " 7500:7523 ")
        except ferry.ResourceExhausted as error:
            print(error)
    """)
    assert "no port of 7500-7523 is free" in refusal


def test_a_ucx_port_that_is_taken_between_links_is_replaced_or_missed_by_name(run, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_BACKEND", "ucx-tcp")
    failure = run("""
        import socket
        a, b = start(0, "7500-7502"), start(1, "7510-7511")
        with socket.create_server(("127.0.0.1", 7501)), socket.create_server(("127.0.0.1", 7502)):
            try:
                cross(a, b)
            except ferry.Error as error:
                print(error)
        with socket.create_server(("127.0.0.1", 7501)):
            cross(a, c := start(2, "7520-7521"))
            assert listening() - {7511} == {7500, 7501, 7502, 7510, 7520, 7521}, listening()
    """)
    assert "no port of 7500-7502 is free" in failure


def test_a_worker_that_has_stopped_frees_its_ports_at_once(run):
    run("""
        kept = []
        for _ in range(2):
            kept += start(0, "7500-7501"), start(1, "7510-7511")
            cross(*kept[-2:])
            for worker in kept:
                worker.close()
            assert not listening(), listening()
    """)


def test_a_named_port_is_kept(run):
    run("""
        worker = start(0, "7500-7500", listen=":7600", metrics=":7601")
        assert (worker.address, worker.metrics_address) == ("127.0.0.1:7600", "127.0.0.1:7601")
    """)


def test_a_named_port_may_lie_in_the_range(run):
    run("""
        cross(start(0, "7500-7502", listen=":7500", metrics=":7501"), start(1, "7510-7511"))
    """)


def test_several_interfaces_share_one_port(run):
    run("""
        import subprocess
        subprocess.check_call("PATH=$PATH:/usr/sbin ip address add 127.0.0.2/8 dev lo", shell=True)
        both = {"data_interface": ["127.0.0.1", "127.0.0.2"]}
        cross(start(0, "7500-7501", **both), start(1, "7510-7511", **both))
    """)


@pytest.mark.parametrize("ports", ["7500", "9-1", "0-9", "1-65536", "a", range(1, 9, 2), range(0)])
def test_what_is_no_range_is_refused(master, ports):
    with pytest.raises(ferry.InvalidArgument, match="ports"):
        ferry.Worker("a/0", master.address, ports=ports)

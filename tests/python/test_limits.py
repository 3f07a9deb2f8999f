"""Running out of descriptors, threads or address space is an error, and passes."""

import contextlib
import os
import socket
import ssl
import urllib.request

import pytest
from conftest import eventually

import tensorferry as ferry

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become an unused user")

PREAMBLE = """
import contextlib, os, resource, sys, threading
import tensorferry as ferry

def limit(kind, soft):
    resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))

def lift(kind):
    limit(kind, resource.getrlimit(kind)[1])

# The test holds the lowest descriptor numbers. With the limit just above them, nothing can be
# opened, even after the library closes a descriptor of its own.
lowest = [os.open("/dev/null", os.O_RDONLY) for _ in range(13)]

@contextlib.contextmanager
def without_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    limit(resource.RLIMIT_NOFILE, lowest[-1] + 1)
    try:
        yield
    finally:
        limit(resource.RLIMIT_NOFILE, before)

@contextlib.contextmanager
def descriptors_left(count):
    limit(resource.RLIMIT_NOFILE, 256)
    held = []
    with contextlib.suppress(OSError):
        while True:
            held.append(os.open("/dev/null", os.O_RDONLY))
    for _ in range(count):
        os.close(held.pop())
    try:
        yield
    finally:
        for each in held:
            os.close(each)

def become_an_unused_user():
    os.setuid(3_000_000 + os.getpid())

def use_everything():
    with (
        ferry.Master("127.0.0.1:0", metrics="127.0.0.1:0") as master,
        ferry.Worker("a/0", master.address, timeout=20, run_tasks=True, metrics="127.0.0.1") as a,
        ferry.Client(master.address, timeout=20) as client,
    ):
        a.join("s")
        assert len(client.list_devices()) >= 1
"""
SERVERS = """
limit(resource.RLIMIT_NOFILE, 256)
master = ferry.Master("127.0.0.1:0", token="t", metrics="127.0.0.1:0")
worker = ferry.Worker("w/0", master.address, token="t", transport="tcp", metrics="127.0.0.1")
session = worker.join("s")
print(master.address, worker.address, master.metrics_address)
"""
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


def connect(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), 60)


def connect_and_greet(address):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    tls.set_alpn_protocols(["h2"])
    connection = tls.wrap_socket(connect(address))
    connection.sendall(HTTP2_GREETING)
    return connection


def health_of(metrics_address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(f"http://{metrics_address}/healthz", timeout=60).read()


@pytest.mark.parametrize(
    ("dial", "count"), [(connect, 280), (connect_and_greet, 40)], ids=["silent", "greeting"]
)
def test_idle_connections_neither_take_the_descriptors_nor_keep_callers_out(programs, dial, count):
    servers = programs.start(SERVERS + "input()", preamble=PREAMBLE)
    master, worker, metrics = servers.stdout.readline().split()
    with contextlib.ExitStack() as held, ferry.Worker("old/0", master, token="t") as old:
        kept = old.join("s")
        kept.path_to("w/0")
        for address, opener in (master, dial), (worker, dial), (metrics, connect):
            for _ in range(count):
                held.enter_context(opener(address))
        with ferry.Worker("new/0", master, token="t", timeout=60) as new:
            assert new.join("s").path_to("w/0").transport == "tcp"
        assert health_of(metrics) == b"serving\n"
        assert len(os.listdir(f"/proc/{servers.pid}/fd")) < 160
        with ferry.Client(master, token="t") as client:
            links = {each.name: each.links for each in client.describe().workers}
        assert "/job:w/replica:0/task:0" in links[old.name]  # An admitted connection is spared.


def test_finished_scrapes_keep_no_descriptor(programs):
    servers = programs.start(SERVERS + "input()", preamble=PREAMBLE)
    _, _, metrics = servers.stdout.readline().split()
    descriptors = f"/proc/{servers.pid}/fd"
    before = len(os.listdir(descriptors))
    scrapers = [connect(metrics) for _ in range(10)]
    for scraper in scrapers:
        scraper.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        assert scraper.recv(12) == b"HTTP/1.0 200"
    for scraper in scrapers:
        scraper.close()
    eventually(lambda: len(os.listdir(descriptors)) <= before)


def test_servers_accept_again_once_descriptors_are_free(programs):
    source = """
with without_descriptors():
    print("full")
    input()
input()
"""
    servers = programs.start(SERVERS + source, preamble=PREAMBLE)
    master, worker, metrics = servers.stdout.readline().split()
    assert servers.stdout.readline() == "full\n"
    with connect(master), connect(worker), connect(metrics):
        for _ in master, worker:
            assert "must wait: too few descriptors" in servers.stderr.readline()
    print(file=servers.stdin, flush=True)
    with ferry.Worker("new/0", master, token="t", timeout=60) as new:
        assert new.join("s").path_to("w/0").transport == "tcp"
    assert health_of(metrics) == b"serving\n"


def test_calls_on_open_connections_need_no_descriptor(programs):
    programs.run(
        """
        master = ferry.Master("127.0.0.1:0")
        worker = ferry.Worker("a/0", master.address, timeout=60)
        with without_descriptors():
            worker.join("s").barrier("b")
        """,
        preamble=PREAMBLE,
        quiet=False,  # The master's probe of the worker's port may come now, and has to wait.
    )


def test_starting_with_any_number_of_descriptors(programs):
    failures = programs.run(
        """
        for left in range(200):
            try:
                with descriptors_left(left):
                    use_everything()
                break
            except ferry.ResourceExhausted as error:
                print(error)
        else:
            sys.exit("it never started")
        """,
        preamble=PREAMBLE,
        quiet=False,
    )
    assert "ulimit -n" in failures


@needs_root
def test_starting_with_any_number_of_threads(programs):
    failures = programs.run(
        """
        become_an_unused_user()
        for most in range(1, 200):
            limit(resource.RLIMIT_NPROC, most)
            try:
                use_everything()
                break
            except ferry.ResourceExhausted as error:
                print(error)
        else:
            sys.exit("it never started")
        """,
        preamble=PREAMBLE,
        quiet=False,
    ).splitlines()
    assert len(failures) > 10
    assert all("cannot start a thread" in line for line in failures)


def test_starting_with_any_address_space(programs):
    failures = programs.run(
        """
        with open("/proc/self/statm") as sizes:
            used = int(sizes.read().split()[0]) * resource.getpagesize()
        for spare in range(4, 16_000, 44):
            limit(resource.RLIMIT_AS, used + (spare << 20))
            try:
                use_everything()
                break
            except MemoryError as error:
                print(error)
        else:
            sys.exit("it never started")
        """,
        preamble=PREAMBLE,
        quiet=False,
    )
    assert "ulimit -v" in failures


@needs_root
def test_a_worker_without_spare_threads_refuses_calls_and_still_stops(programs):
    programs.run(
        """
        become_an_unused_user()
        master = ferry.Master("127.0.0.1:0")
        worker = ferry.Worker("a/0", master.address, timeout=60)
        limit(resource.RLIMIT_NPROC, 1)
        try:
            worker.join("s")
            sys.exit("it joined")
        except ferry.ResourceExhausted as error:
            assert "ulimit -u" in str(error)
        lift(resource.RLIMIT_NPROC)
        worker.join("s")
        limit(resource.RLIMIT_NPROC, 1)
        worker.shutdown()
        assert worker.wait(60)
        """,
        preamble=PREAMBLE,
    )

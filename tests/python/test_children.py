"""Child processes keep none of our sockets."""

import os
import signal

import pytest

import tensorferry as ferry

CLUSTER = """
import contextlib, os, socket, sys, time, warnings
import tensorferry as ferry
warnings.simplefilter("ignore")

def sockets_of(process):
    links = set()
    for name in os.listdir(f"/proc/{process}/fd"):
        with contextlib.suppress(FileNotFoundError):
            links.add(os.readlink(f"/proc/{process}/fd/{name}"))
    return {link for link in links if link.startswith("socket:")}

own = socket.create_server(("127.0.0.1", 0))
own_ends = socket.create_connection(own.getsockname()), own.accept()
programs_own = sockets_of("self")
master = ferry.Master("127.0.0.1:0", metrics="127.0.0.1:0")
options = {"transport": sys.argv[1], "metrics": "127.0.0.1", "timeout": 60}
a, b, c = (ferry.Worker(f"w/{task}", master.address, **options).join("s") for task in range(3))
client = ferry.Client(master.address)
client.describe()

def exchange():
    for sender, receiver in (a, b), (b, a), (c, a), (b, c):
        sent = sender.isend("x", bytes(1 << 20), to=receiver.worker_name)
        receiver.recv("x", source=sender.worker_name)
        sent.wait()

exchange()
assert len(sockets_of("self") - programs_own) > 20
"""


@pytest.fixture(params=["socket", "ucx-tcp", "ucx-shm"])
def transport(request, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_BACKEND", request.param)
    return "shm" if request.param == "ucx-shm" else "tcp"


def test_a_forked_child_keeps_only_the_programs_own_sockets(programs, transport):
    programs.run(
        """
        host, port = master.metrics_address.split(":")
        scraper = socket.create_connection((host, int(port)))
        scraper.sendall(b"GET /healthz HTTP/1.1\\r\\n\\r\\n")
        scraper.recv(1)
        programs_own.add(os.readlink(f"/proc/self/fd/{scraper.fileno()}"))
        if os.fork() == 0:
            print(sockets_of("self") ^ programs_own or "", end="", file=sys.stderr, flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
        exchange()
        """,
        transport,
        preamble=CLUSTER,
    )


def test_a_spawned_child_keeps_none(programs, transport):
    listing = programs.run('os.system("ls -l /proc/self/fd/")', transport, preamble=CLUSTER)
    assert "pipe:" in listing
    assert "socket:" not in listing


def test_a_killed_parent_frees_its_port_while_its_child_lives(programs, free_port):
    parent = programs.start(
        """
        import os, sys, time, warnings
        warnings.simplefilter("ignore")
        master = ferry.Master(sys.argv[1])
        if os.fork() == 0:
            print(master.address, os.getpid())
        time.sleep(120)
        """,
        f"127.0.0.1:{free_port}",
    )
    address, child = parent.stdout.readline().split()
    try:
        parent.kill()
        parent.wait()
        ferry.Master(address).close()
    finally:
        os.kill(int(child), signal.SIGKILL)

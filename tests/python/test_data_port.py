"""Whatever comes to a worker's data port, only its links get in, and they go on working."""

import base64
import contextlib
import os
import random
import shutil
import socket
import ssl
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import eventually
from test_limits import PREAMBLE

import tensorferry as ferry

ECHO = """
import numpy as np
limit(resource.RLIMIT_NOFILE, 256)
worker = ferry.Worker("echo/0", sys.argv[1], transport="tcp", timeout=100)
session = worker.join("s")
print(worker.address)

def echo():
    message = session.recv_message("x", ferry.ANY)
    session.send("x", message.value, to=message.source)
"""
FOR_EVER = ECHO + "while True: echo()"


def data_port_of(process):
    control = int(process.stdout.readline().split(":")[1])
    own = {os.readlink(fd) for fd in Path(f"/proc/{process.pid}/fd").iterdir() if fd.exists()}
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    ports = {
        int(r[1].split(":")[1], 16) for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in own
    }
    (port,) = ports - {control}
    return port


def assert_echoes(session):
    value = np.arange(1 << 19)
    session.send("x", value, to="echo/0")
    assert (session.recv("x", "echo/0") == value).all()


@contextlib.contextmanager
def caller(master, name="caller/0"):
    with ferry.Worker(name, master.address, transport="tcp", timeout=100) as worker:
        yield worker.join("s")


def await_hang_up(connection):
    """Returns what came first."""
    answer = b""
    with contextlib.suppress(ConnectionResetError):
        while more := connection.recv(4096):
            answer += more
    return answer


def peak_mib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def test_junk_and_oversized_lengths_are_dropped_in_bounded_memory(master, programs):
    echo = programs.start(FOR_EVER, master.address, preamble=PREAMBLE)
    port = data_port_of(echo)
    noise = random.Random(1)
    record = b"\x16\x03\x01\x40\x00"
    greetings = [
        b"",
        b"\x16",
        b"GET / HTTP/1.1\r\n\r\n",
        b"\xff" * 64,
        b"\x16\x03\x01\xff\xff",  # A record longer than TLS allows.
        record + b"\x01\xff\xff\xff" + bytes(16380),  # A ClientHello of 16 MiB.
        record + b"\x01\x02\x00\x00" + bytes(16380) + (record + bytes(16384)) * 6,
        *(noise.randbytes(noise.randrange(1, 5000)) for _ in range(5)),
    ]
    with caller(master) as session:
        assert_echoes(session)
        before = peak_mib(echo)
        with contextlib.ExitStack() as held:
            connections = []
            for greeting in greetings * 25:
                connections.append(
                    held.enter_context(socket.create_connection(("127.0.0.1", port), 60))
                )
                with contextlib.suppress(ConnectionError):
                    connections[-1].sendall(greeting)
                assert len(os.listdir(f"/proc/{echo.pid}/fd")) < 100
            with caller(master, "new/0") as new:
                assert new.path_to("echo/0").transport == "tcp"
            for connection in connections:
                assert len(await_hang_up(connection)) < 16  # At most a TLS alert.
        assert peak_mib(echo) - before < 16
        assert_echoes(session)


def test_a_tls_client_without_a_links_key_is_refused(master, programs):
    port = data_port_of(programs.start(FOR_EVER, master.address, preamble=PREAMBLE))
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with (
        socket.create_connection(("127.0.0.1", port), 60) as plain,
        pytest.raises((ssl.SSLError, ConnectionError)),
    ):
        context.wrap_socket(plain).close()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_a_made_up_key_is_refused(master, programs):
    port = data_port_of(programs.start(FOR_EVER, master.address, preamble=PREAMBLE))
    identity = base64.b64encode(struct.pack("<QQBBBBI", 1, 1, 0, 0, 1, 0, 0)).decode()
    client = ["openssl", "s_client", "-connect", f"127.0.0.1:{port}", "-brief"]
    result = subprocess.run(
        [*client, "-psk_identity", identity, "-psk", "00" * 32],
        input="",
        text=True,
        capture_output=True,
        timeout=60,
    )
    assert (result.returncode, "ESTABLISHED" in result.stderr) == (1, False), result


@pytest.mark.parametrize("dialled_by", ["caller", "echo"])
def test_a_link_works_without_spare_descriptors_and_recovers(master, programs, dialled_by):
    source = """
input()
session.path_to("caller/0")
with without_descriptors():
    print("full")
    echo()
    input()  # The path recovers as soon as there is a descriptor.
print("free")
while True: echo()
"""
    echo = programs.start(ECHO + source, master.address, preamble=PREAMBLE)
    echo.stdout.readline()
    with caller(master) as session:
        if dialled_by == "caller":
            session.path_to("echo/0")
        print(file=echo.stdin, flush=True)
        assert echo.stdout.readline() == "full\n"
        assert_echoes(session)
        assert "no other could be opened" in session.path_to("echo/0").fallback_reason
        print(file=echo.stdin, flush=True)
        assert echo.stdout.readline() == "free\n"

        def has_recovered():
            assert_echoes(session)
            return "no other" not in session.path_to("echo/0").fallback_reason

        eventually(has_recovered)

"""Control connections that end before their first call leave no log line and no descriptor."""

import contextlib
import os
import socket
import struct
import time

import pytest
from conftest import eventually

import tensorferry as ferry

HTTP2_SETTINGS = bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


def test_health_checks_that_reset_their_connections_are_not_logged(programs):
    server = programs.start("master = ferry.Master('127.0.0.1:0'); print(master.address); input()")
    address = server.stdout.readline().strip()
    host, port = address.split(":")
    for check in range(3000):
        with socket.create_connection((host, int(port)), 60) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            reset_at = time.perf_counter_ns() + check % 100 * 1000  # At each point of the accept.
            while time.perf_counter_ns() < reset_at:
                pass
    with ferry.Client(address) as client:
        client.describe()
    assert server.communicate("\n", timeout=60) == ("", "")


def open_sockets():
    links = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            links.add(os.readlink(f"/proc/self/fd/{name}"))
    return {link for link in links if link.startswith("socket:")}


@pytest.mark.parametrize("answer", ["never", "before", "after"])
def test_a_caller_that_gives_up_closes_its_connection(answer):
    with socket.create_server(("127.0.0.1", 0)) as slow:
        slow.settimeout(60)
        before = open_sockets()
        with ferry.Client(f"127.0.0.1:{slow.getsockname()[1]}", timeout=0.5) as client:
            with pytest.raises(ferry.Error):
                client.describe()
            connection, _ = slow.accept()
            if answer == "before":
                connection.sendall(HTTP2_SETTINGS)
        with connection:
            if answer == "never":
                connection.getpeername()  # gRPC's server logs an error if this fails.
            elif answer == "after":
                connection.sendall(HTTP2_SETTINGS)
        eventually(lambda: open_sockets() <= before)

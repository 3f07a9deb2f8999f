"""Times round trips of 8 bytes to a child: ours, and those of blocking sockets to the same child.

Usage: round_trips_main TRANSPORT PAUSE_US, where the child sleeps that long before each answer.
"""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

import tensorferry as ferry

from ..results import LOOPBACK, Figures

SECONDS = 0.6
MORE, LAST = b"more....", b"last...."


def time_trips(name: str, trip: Callable[[bool], object]) -> Figures:
    """`trip` is told whether it is the last."""
    times, cpu = [], time.process_time()
    end = time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end:
        trip(False)
        times.append(1e6 * (time.perf_counter() - start))
    cpu = time.process_time() - cpu
    trip(True)
    return {
        f"{name}_p50_us": float(np.median(times)),
        f"{name}_mean_us": float(np.mean(times)),
        f"{name}_p99_us": float(np.quantile(times, 0.99)),
        f"{name}_cpu_us": 1e6 * cpu / len(times),
    }


def time_socket(name: str, plain: socket.socket) -> Figures:
    return time_trips(name, lambda last: (plain.send(LAST if last else MORE), plain.recv(8)))


def tcp_pair() -> tuple[socket.socket, socket.socket]:
    with socket.create_server((LOOPBACK, 0)) as listener:
        ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for end in ends:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return ends


def ping(transport: str, pause_us: str) -> None:
    (unix, far_unix), (tcp, far_tcp) = socket.socketpair(), tcp_pair()
    far = [far_unix.fileno(), far_tcp.fileno()]
    with (
        ferry.Master(listen=f"{LOOPBACK}:0") as master,
        ferry.Worker("ping/0", master.address, transport=transport, timeout=30) as worker,
    ):
        arguments = transport, pause_us, master.address, *map(str, far)
        command = [sys.executable, "-m", f"{__package__}.round_trips_main", *arguments]
        child = subprocess.Popen(command, pass_fds=far)
        far_unix.close()
        far_tcp.close()
        session = worker.join("trips", wait_for={"echo": 1})
        more, last, answer = np.zeros(1), np.ones(1), np.empty(1)

        def trip(is_last: bool) -> None:
            session.send("ping", last if is_last else more, to="echo/0")
            session.recv("pong", "echo/0", out=answer)

        trip(False)  # It opens the link.
        row = time_trips("ours", trip) | time_socket("unix", unix) | time_socket("tcp", tcp)
        assert answer == last
        child.wait(30)
    print(json.dumps({"results": [row]}))


def echo(transport: str, pause_us: str, master: str, *descriptors: str) -> None:
    pause = int(pause_us) * 1e-6
    with ferry.Worker("echo/0", master, transport=transport, timeout=30) as worker:
        session, value = worker.join("trips"), np.zeros(1)
        while not value[0]:
            session.recv("ping", "ping/0", out=value)
            if pause:
                time.sleep(pause)
            session.send("pong", value, to="ping/0")
        for descriptor in descriptors:
            plain, data = socket.socket(fileno=int(descriptor)), MORE
            while data == MORE:
                data = plain.recv(8)
                if pause:
                    time.sleep(pause)
                plain.send(data)


if __name__ == "__main__":
    ping(*sys.argv[1:]) if len(sys.argv) == 3 else echo(*sys.argv[1:])

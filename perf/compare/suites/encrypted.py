"""Encrypted TCP on loopback, beside a bare OpenSSL stream and gRPC with TLS."""

from functools import partial

from ..baseline_tools import MIB, socket_stream
from ..credentials import new_token
from ..libraries import measure
from ..results import bench_command, bench_figure, rows_of_ranks
from ..target import Baseline, Target

SIZE = 64 * MIB


def from_cpp() -> float:
    return rows_of_ranks(bench_command("tcp", "send", SIZE), new_token())[0]["gib_per_s"]


def targets() -> list[Target]:
    openssl = Baseline("OpenSSL", lambda: socket_stream("tls", SIZE)["gib_per_s"], 0.9)
    clear = Baseline("Tensorferry in the clear", bench_figure("gib_per_s", "tcp", "send", SIZE))
    from_python = partial(measure, work="stream", size=SIZE, encrypted=True)
    grpc = Baseline("gRPC with TLS, streamed in pieces", partial(from_python, "grpc"), 2)
    return [
        Target("Encrypted, 64 MiB", "GiB/s", from_cpp, [openssl, clear]),
        Target(
            "Encrypted from Python, 64 MiB", "GiB/s", partial(from_python, "tensorferry"), [grpc]
        ),
    ]

"""grpcio: one long response stream of raw bytes, without protobuf."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import Queue
from typing import Any

from ..credentials import new_certificate
from .buffers import Array
from .interfaces import TwoSided, Wait
from .rank import Rank

grpc = importlib.import_module("grpc")

OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # The environment may name one.
]
# grpcio allocates and copies each message several times, which is faster while it fits a cache.
MESSAGE_BYTES = 1 << 20


def serve(rank: Rank, methods: dict[str, Any], threads: ThreadPoolExecutor) -> Any:
    service = grpc.method_handlers_generic_handler("Compare", methods)
    server = grpc.server(threads, [service], options=OPTIONS)
    certificate = None
    if rank.plan.encrypted:
        key, certificate = new_certificate(Path(rank.plan.folder))
        credentials = grpc.ssl_server_credentials([(key, certificate)])
        port = server.add_secure_port("127.0.0.1:0", credentials)
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    rank.exchange((port, certificate))
    return server


def connect(rank: Rank) -> Any:
    port, certificate = rank.exchange()
    address = f"ipv4:127.0.0.1:{port}"
    if rank.plan.encrypted:
        return grpc.secure_channel(address, grpc.ssl_channel_credentials(certificate), OPTIONS)
    return grpc.insecure_channel(address, OPTIONS)


class Driver(TwoSided):
    def __init__(self, rank: Rank, array: Array) -> None:
        self._slots = [_split(row.data.cast("B")) for row in array]
        if rank.sends:
            self._outbox: Queue[bytes] = Queue(rank.plan.window)
            stream = grpc.unary_stream_rpc_method_handler(lambda *_: iter(self._outbox.get, None))
            self._server = serve(rank, {"Stream": stream}, ThreadPoolExecutor(1))
        else:
            self._channel = connect(rank)
            self._inbox = self._channel.unary_stream("/Compare/Stream")(b"")

    def start_send(self, slot: int) -> Wait:
        # grpcio takes only `bytes`. After that copy, the slot is free.
        for piece in self._slots[slot]:
            self._outbox.put(piece.tobytes())
        return lambda: None

    def start_receive(self, slot: int) -> Wait:
        return partial(self._receive, slot)

    def _receive(self, slot: int) -> None:
        for piece in self._slots[slot]:
            piece[:] = next(self._inbox)


def _split(slot: memoryview) -> list[memoryview]:
    return [slot[start : start + MESSAGE_BYTES] for start in range(0, len(slot), MESSAGE_BYTES)]

"""The two processes: this one reads and measures, and a child owns the tensors."""

import contextlib
import functools
import itertools
import multiprocessing
import secrets
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch
from gpu_timing import time_in_flight

import tensorferry as ferry

MESSAGE_SIZE = 256 << 20
_TRANSPORTS = "shm", "tcp"
_CALL_LIMIT = 10
_START_LIMIT = 40


def random_bytes(shape: tuple[int, ...], gpu: str) -> torch.Tensor:
    """The same in both processes. The GPU is idle again when it returns."""
    generator = torch.Generator(gpu).manual_seed(sum(shape))
    tensor = torch.randint(256, shape, generator=generator, dtype=torch.uint8, device=gpu)
    torch.cuda.synchronize(gpu)
    return tensor


@functools.cache
def message(gpu: str, on_host: bool) -> torch.Tensor:
    return message(gpu, False).cpu() if on_host else random_bytes((MESSAGE_SIZE,), gpu)


@dataclass(frozen=True)
class Send:
    """The owner sends the message once, and then `count` times with `depth` in flight."""

    transport: str
    on_host: bool
    count: int
    depth: int


@dataclass(frozen=True)
class Expose:
    """The owner exposes random layers, in place of its last pool."""

    shape: tuple[int, int, int]
    """Layers, blocks and bytes."""


class Cluster:
    def __init__(
        self, sessions: dict[str, ferry.Session], pipe: Connection, gpu: str, owners_gpu: str
    ) -> None:
        self.sessions = sessions
        self.gpu = gpu
        self.owners_gpu = owners_gpu
        self._pipe = pipe
        self._numbers = itertools.count()

    def ask_owner(self, request: Send | Expose) -> str:
        """Returns at once, with the name of the messages or the pool."""
        name = f"request{next(self._numbers)}"
        self._pipe.send((name, request))
        return name


@contextlib.contextmanager
def _join(job: str, master: str, token: str, gpu: str) -> Iterator[dict[str, ferry.Session]]:
    """A worker for each transport. The two that talk to each other have a session to themselves."""
    torch.cuda.set_device(gpu)
    with contextlib.ExitStack() as stack:
        sessions = {}
        for transport in _TRANSPORTS:
            worker = ferry.Worker(
                f"{job}_{transport}/0",
                master,
                transport=transport,
                token=token,
                timeout=_CALL_LIMIT,
                gpus=[torch.cuda.current_device()],
            )
            both = {f"owner_{transport}": 1, f"reader_{transport}": 1}
            stack.enter_context(worker)
            sessions[transport] = worker.join(transport, both, timeout=_START_LIMIT)
        yield sessions


def _send(session: ferry.Session, name: str, request: Send, gpu: str) -> None:
    tensor, reader = message(gpu, request.on_host), f"reader_{request.transport}/0"
    session.send(name, tensor, to=reader)
    time_in_flight(
        lambda _: session.isend(name, tensor, to=reader).wait, request.count, request.depth
    )


def _own(pipe: Connection, master: str, token: str, gpu: str) -> None:
    """It runs no kernel while the reader measures, since two processes' kernels take turns."""
    with _join("owner", master, token, gpu) as sessions, contextlib.ExitStack() as pools:
        while True:
            try:
                name, request = pipe.recv()
            except EOFError:
                return
            try:
                if isinstance(request, Send):
                    _send(sessions[request.transport], name, request, gpu)
                else:
                    pools.close()
                    layers = list(random_bytes(request.shape, gpu))
                    pools.enter_context(sessions["shm"].expose(name, layers))
            except ferry.Error:
                traceback.print_exc()  # The reader's call fails too, and it goes on to other work.


@contextlib.contextmanager
def start_cluster() -> Iterator[Cluster]:
    has_second = torch.cuda.device_count() > 1 and torch.cuda.can_device_access_peer(0, 1)
    gpu, owners_gpu = "cuda:0", f"cuda:{int(has_second)}"
    token = secrets.token_hex(16)
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with ferry.Master("127.0.0.1:0", token=token) as master:
        owner = context.Process(target=_own, args=(theirs, master.address, token, owners_gpu))
        owner.start()
        theirs.close()
        try:
            with _join("reader", master.address, token, gpu) as sessions:
                yield Cluster(sessions, ours, gpu, owners_gpu)
        finally:
            ours.close()
            owner.join(_CALL_LIMIT)
            owner.kill()

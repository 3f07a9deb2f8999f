"""The trainer's side of vLLM's `tensorferry` weight transfer backend. Importing it registers it."""

import contextlib
import json
import math
import secrets
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import torch
from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.base import TrainerInitInfo, TrainerWeightTransferEngine
from vllm.utils.network_utils import get_ip

from ..._cluster.worker import Worker
from ..._common.events import logger
from ..._errors import Aborted, Error, FailedPrecondition, InvalidArgument, Unavailable
from ..._sessions.session import Session
from .._membership import Membership
from .._own_master import OwnMaster, with_token
from .._settings import Settings
from . import weight_protocol as protocol
from .weight_protocol import CONNECT_TIMEOUT, Request
from .weight_servers import Server, control_of, explaining_http_errors
from .weight_shards import shards_of

__all__ = ["TensorferryTrainerEngine", "TensorferryTrainerInitInfo"]

T = TypeVar("T")


@dataclass(kw_only=True)
class TensorferryTrainerInitInfo(TrainerInitInfo):
    """For `WeightTransferTrainerFactory.trainer_init`. It needs only `rank`."""

    backend: ClassVar[str] = protocol.BACKEND

    rank: int
    """In the default process group, or 0 without one."""
    master: str | None = None
    """By default TENSORFERRY_MASTER. Without either, rank 0 runs a master."""
    hostname: str | None = None
    """Where the servers reach rank 0's master. By default VLLM_HOST_IP, or vLLM's own choice."""
    port: int = 0
    """Of that master. By default, a free one."""
    pause_mode: str = "keep"
    """What becomes of running requests, as in vLLM's `pause`: "keep", "wait" or "abort"."""
    staging_limit: int = 4 << 30
    """The most bytes that each of vLLM's ranks holds in host memory before the pause."""
    timeout: float = 600
    """Seconds for each stage of an update."""
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """For this rank's `tensorferry.Worker`."""


class TensorferryTrainerEngine(TrainerWeightTransferEngine):
    """Every rank calls each method. If a call fails, it fails on all, and can be repeated."""

    init_info_cls = TensorferryTrainerInitInfo

    bytes_received: dict[str, int]
    """What each of vLLM's ranks received for the last update, by the name of its worker."""

    @classmethod
    def trainer_init(
        cls, init_info: TensorferryTrainerInitInfo, *, client: Any, source: Any = None
    ) -> "TensorferryTrainerEngine":
        """`client` may be a list, with one for each server. No server need be running yet."""
        return cls(init_info, client, source)

    def __init__(self, info: TensorferryTrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self.bytes_received = {}
        self._info = info
        self._ranks = (
            torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        )
        self._servers = list(
            map(control_of, client if isinstance(client, list | tuple) else [client])
        )
        self._readers: list[str] = []
        self._paused: set[int] = set()  # The servers that an update has paused.
        self._is_prefetched = False
        self._is_closed = False
        with contextlib.ExitStack() as self._owned:
            self._request: Request = self._on_all_ranks(self._prepare)[0]
            self._on_all_ranks(self._join)
            self._owned = self._owned.pop_all()

    def prefetch_weights(self) -> None:
        """Has the servers receive the weights as they are now, while they go on generating.

        The next `send_weights` applies them. Call this only to pause the servers yourself.
        """
        if self._is_closed:
            raise FailedPrecondition("the weight transfer engine has been shut down")
        self._is_prefetched = False
        self._request = replace(self._request, version=self._request.version + 1)
        served, exact = self._on_first_rank(self._announce)
        self._on_all_ranks(lambda: self._publish(served, exact))
        self._on_first_rank(self._await_prefetches)
        self._is_prefetched = True

    def send_weights(self, weight_version: str | None = None) -> None:
        """Returns once every server has the weights, and has cleared its prefix cache.

        `weight_version` is what vLLM then reports. By default, it counts this engine's updates.
        """
        if not self._is_prefetched:
            self.prefetch_weights()
        self._is_prefetched = False
        label = str(self._request.version if weight_version is None else weight_version)
        self.bytes_received = self._on_first_rank(lambda: self._apply(label))

    def shutdown(self) -> None:
        """The servers go on with the weights that they have. Repeatable."""
        if self.is_sender and self._request.version and not self._is_closed:
            with contextlib.suppress(Exception):  # A server may have stopped first.
                self._on_servers(lambda server, request: server.tell(request, "leave"))
        self._is_closed, self._is_prefetched = True, False
        self._owned.close()

    def _prepare(self) -> Request:
        """Rank 0's result holds for all."""
        info = self._info
        _check(info, self.source, self._servers)
        settings = Settings.read({**info.options, "master": info.master})
        self._options = settings.options
        master, token = settings.master or "", None
        if self.is_sender and not master:
            own = OwnMaster(settings, info.hostname or get_ip(), info.port)
            self._owned.callback(own.close)
            master, token, self._options = own.address, own.token, own.options
        session = f"trainer-{secrets.token_hex(4)}"
        return Request("prefetch", master, session, 0, info.timeout, info.staging_limit, token)

    def _join(self) -> None:
        request = self._request
        options = with_token(self._options, request.token)
        options.setdefault("timeout", request.timeout)
        worker = Worker(f"{request.session}/{self.rank}", request.master, **options)
        listed = [(meta.name, str(meta.dtype), meta.shape) for meta in self.source.metadata]

        def publish_metadata(session: Session) -> None:
            if self.is_sender:
                encoded = torch.frombuffer(
                    bytearray(json.dumps(listed), "utf-8"), dtype=torch.uint8
                )
                session.publish(protocol.METADATA, {"json": encoded})

        self._membership = Membership(worker, request.session, publish_metadata)
        self._owned.callback(self._membership.close)

    def _announce(self) -> tuple[torch.dtype | None, set[int]]:
        """Gives the servers' dtype if they share one, and which tensors must keep their own."""
        session = self._session()
        session.abort_step(self._request.version - 1)  # It drops a failed update's reports.
        self._on_servers(lambda server, request: server.tell(request, "prefetch"))
        trainers = session.members(self._request.session)
        reports = {}
        for name in session.members():
            if name not in trainers:
                # A server that has been replaced is a member until the master misses it.
                with contextlib.suppress(Unavailable):
                    reports[name] = self._report(protocol.PLANNED, name, CONNECT_TIMEOUT)
        if len({server for server, *_ in reports.values()}) < len(self._servers):
            raise Unavailable("a vLLM server has taken the trainer's call, but cannot be reached")
        self._readers = list(reports)
        self._paused = {server for server, paused, *_ in reports.values() if paused}
        dtypes = {protocol.dtype_named(dtype) for _, _, dtype, _ in reports.values()}
        exact = {place for *_, places in reports.values() for place in places}
        return dtypes.pop() if len(dtypes) == 1 else None, exact

    def _publish(self, served: torch.dtype | None, exact: set[int]) -> None:
        dtypes = {
            meta.name: meta.dtype
            if served is None or place in exact
            else protocol.published_dtype(meta.dtype, served)
            for place, meta in enumerate(self.source.metadata)
        }
        shards = shards_of(self.source, self.rank, self._ranks, dtypes)
        self._session().publish(
            protocol.WEIGHTS, shards, version=self._request.version, publishers=self._ranks, keep=1
        )

    def _await_prefetches(self) -> None:
        for name in self._readers:
            if failure := self._report(protocol.PREFETCHED, name, self._request.timeout):
                raise Aborted(f"{name} could not fetch the weights: {failure}")

    def _apply(self, label: str) -> dict[str, int]:
        """All servers end each step before any begins the next."""
        self._request = replace(self._request, label=label)

        def begin(server: Server, request: Request) -> None:
            if not request.paused and not server.is_paused():
                self._paused.add(request.server)
                request.paused = True
            server.tell(request, "begin")

        def pause(server: Server, request: Request) -> None:
            if request.paused:
                server.pause(self._info.pause_mode)

        try:
            for step in begin, pause, Server.write, Server.finish:
                self._on_servers(step)
        except BaseException:
            try:
                self._on_servers(Server.recover)
            except Exception as error:
                logger.warning("a failed weight update could not be ended: %s", error)
            raise
        return {
            name: self._report(protocol.APPLIED, name, CONNECT_TIMEOUT) for name in self._readers
        }

    def _session(self) -> Session:
        return self._membership.wait(CONNECT_TIMEOUT)

    def _report(self, name: str, reader: str, timeout: float) -> Any:
        return self._session().recv(name, reader, step=self._request.version, timeout=timeout)

    def _on_servers(self, call: Callable[[Server, Request], None]) -> None:
        """Calls all of them at once, and waits for all even if one fails."""

        def on_one(place: int) -> None:
            request = replace(self._request, server=place, paused=place in self._paused)
            with explaining_http_errors():
                call(self._servers[place], request)

        with ThreadPoolExecutor(len(self._servers), "tensorferry-call") as threads:
            others = [threads.submit(on_one, place) for place in range(1, len(self._servers))]
            on_one(0)  # An `LLM` in this process needs this thread's GPU.
        for other in others:
            other.result()

    def _on_first_rank(self, call: Callable[[], T]) -> T:
        result: T = self._on_all_ranks(call if self.is_sender else lambda: None)[0]
        return result

    def _on_all_ranks(self, call: Callable[[], object]) -> list[Any]:
        """Each rank's result. If the call fails on any rank, this raises on all."""
        try:
            result = call()
        except Exception as error:
            kind = type(error) if isinstance(error, Error) else Aborted
            self._gather(kind(f"trainer rank {self.rank}: {error}"))
            raise
        results = self._gather(result)
        for each in results:
            if isinstance(each, Error):
                raise each
        return results

    def _gather(self, value: object) -> list[Any]:
        values = [value] * self._ranks
        if self._ranks > 1:
            torch.distributed.all_gather_object(values, value)
        return values


def _check(info: TensorferryTrainerInitInfo, source: Any, servers: list[Server]) -> None:
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    if info.rank != rank:
        raise InvalidArgument(
            f"rank must be {rank}, as in the default process group, not {info.rank}"
        )
    if not hasattr(source, "metadata"):
        raise InvalidArgument("source must be a vLLM WeightSource, such as ModuleSource(model)")
    if info.is_sender and not (
        servers and all(hasattr(s.client, "update_weights") for s in servers)
    ):
        raise InvalidArgument("client must be a vLLM weight sync client, or a list of them")
    if info.pause_mode not in ("keep", "wait", "abort"):
        raise InvalidArgument(f"pause_mode must be keep, wait or abort, not {info.pause_mode!r}")
    if not 0 < info.timeout < math.inf:
        raise InvalidArgument(f"timeout must be a positive, finite number, not {info.timeout}")
    if info.staging_limit < 0:
        raise InvalidArgument("staging_limit must not be negative")


WeightTransferTrainerFactory.register_engine(protocol.BACKEND, TensorferryTrainerEngine)

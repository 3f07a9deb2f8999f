"""A checkpoint engine for verl, which moves weights from the trainer to the rollout workers.

Trainer rank 0 is the source. For each bucket it sends every reader a header, each reader answers
once it is ready for the bytes, and those then go by broadcast, or with deltas as a publication. A
last header ends the update. All messages of an update have its number as their step.
"""

import asyncio
import collections
import itertools
import math
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any

import ray
import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry

from .._cluster.worker import Worker
from .._cluster.worker_options import WorkerOptions
from .._errors import Aborted, Error, FailedPrecondition, InvalidArgument, Unavailable
from .._sessions.future import Future
from .._sessions.publication import Publication
from .._sessions.session import Session
from ._buckets import Buffers, pack, unpack
from ._membership import Membership, has_stopped
from ._own_master import OwnMaster, with_token
from ._settings import Settings
from ._verl_readers import Readers

__all__ = ["TensorferryCheckpointEngine"]

_REJOIN = 30.0  # Seconds for which an update waits for a worker to be in its session again.
_POLL = 0.05
_FLOATS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

Weights = Iterable[tuple[str, torch.Tensor]]


class TensorferryCheckpointEngine(CheckpointEngine):
    """The backend "tensorferry". verl makes one in each trainer and rollout worker.

    Args:
        bucket_size: In bytes.
        is_master: Whether this is trainer rank 0.
        delta: Keeps the last update in host memory at both ends, and sends only what has changed.
        dtype: What float32 weights are cast to before they travel.
        device: Where the buckets and the received weights are. By default, the current GPU if any.
        hostname, port: Where rollout workers reach the master that trainer rank 0 runs.
        settings: `master`, to use that one instead, and the options of `tensorferry.Worker`.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        *,
        delta: bool = False,
        dtype: str = "float32",
        device: str | None = None,
        hostname: str | None = None,
        port: int = 0,
        **settings: Any,
    ) -> None:
        self._settings = Settings.read(settings, ("delta", "dtype", "device", "hostname", "port"))
        if dtype not in _FLOATS:
            raise InvalidArgument(f"dtype must be one of {', '.join(_FLOATS)}, not {dtype!r}")
        if not isinstance(delta, bool):
            raise InvalidArgument(f"delta must be true or false, not {delta!r}")
        self._bucket_size, self._is_source, self._delta = bucket_size, is_master, delta
        self._dtype = _FLOATS[dtype]
        self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._hostname, self._port = hostname, port
        job = "trainer" if is_master else "rollout"
        self._name = f"/job:{job}/replica:0/task:{secrets.randbits(31)}"
        self._master: OwnMaster | None = None
        self._membership: Membership | None = None
        self._source = ""
        self._readers: list[str] = []
        self._update = 0
        self._transfer: Future[Any] | None = None  # The bucket that a reader is receiving.
        self._kept: dict[int, Publication] = {}  # A reader's buckets, for the next deltas.

    def prepare(self) -> dict[str, Any]:
        if not self._is_source:
            return {"name": self._name}
        if not self._settings.master and not self._master:
            hostname = self._hostname or ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
            self._master = OwnMaster(self._settings, hostname, self._port)
        own = self._master
        address = own.address if own else self._settings.master
        self._connect(self._name, address, own.options if own else self._settings.options)
        self._update += 1
        return {
            "name": self._name,
            "master": address,
            "token": own.token if own else None,
            "update": self._update,
        }

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        sources = [each for each in metadata[:actor_wg_world_size] if "master" in each]
        if len(sources) != 1:
            raise InvalidArgument(f"one trainer rank must have is_master, but {len(sources)} do")
        readers = [each["name"] for each in metadata[actor_wg_world_size:]]
        return (
            {"readers": [readers] * actor_wg_world_size},
            {"source": sources * rollout_world_size},
        )

    def init_process_group(
        self, readers: Iterable[str] = (), source: dict[str, Any] | None = None
    ) -> None:
        self._readers = list(readers)
        if source is None:
            return
        # After a failure, verl starts the next update without waiting for the end of the last.
        if self._membership and (session := self._membership.current):
            session.abort_step(self._update, "a later update has begun")
        if transfer := self._transfer:
            transfer.cancel()
            transfer.exception()
        options = with_token(self._settings.options, source["token"])
        self._connect(source["name"], source["master"], options)
        self._update = source["update"]

    def finalize(self) -> None:
        """Gives back the buckets' memory, since verl now restores the KV cache on the same GPU."""
        torch.cuda.empty_cache()

    async def send_weights(
        self, weights: Weights, global_steps: int | None = None
    ) -> dict[str, float]:
        """It never awaits, so that a retry cannot mix its collectives with this update's."""
        weights = iter(weights)
        try:
            return self._send(weights) if self._is_source else {}
        finally:
            collections.deque(weights, maxlen=0)  # Making a weight needs every trainer rank.

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, torch.Tensor]]:
        """Each tensor is valid until the next is asked for, as with verl's own engines."""
        session, source, update = self._session(), self._source, self._update
        patience = 2 * session._worker._timeout  # The source may first wait out another reader.
        buffers = Buffers(self._device, self._bucket_size)
        arrived: Iterable[tuple[str, torch.Tensor]] = ()
        transfer, received = None, 0
        # Nothing is sent to this. It fails with the source, whose master a fetch would wait for.
        lost = session.irecv("nothing", source, step=update, timeout=math.inf)

        def check_current() -> None:
            if (source, update) != (self._source, self._update):
                raise Aborted("a later update of the weights has begun")

        try:
            for number in itertools.count():
                header = await session.irecv("header", source, step=update, timeout=patience)
                check_current()
                if "error" in header:
                    raise Aborted(f"the trainer has failed: {header['error']}")
                if "index" in header:
                    bucket, transfer = self._start_receiving(
                        session, number, header, buffers, patience
                    )
                    self._transfer = transfer
                await session.isend("ready", received, source, step=update)
                for name, weight in arrived:  # Meanwhile the next bucket comes.
                    check_current()
                    yield name, weight.to(self._device)
                if transfer is None:
                    return
                await asyncio.wait({transfer, lost}, return_when=asyncio.FIRST_COMPLETED)
                result = (transfer if transfer.done() else lost).wait()
                check_current()
                if header["delta"]:
                    self._kept[number] = result
                received += result.bytes_received if header["delta"] else len(bucket)
                arrived = unpack(header["index"], bucket)
                transfer = self._transfer = None
        finally:
            lost.cancel()
            if transfer:
                transfer.cancel()
            session.abort_step(update, "the rollout worker has ended this update")

    def _connect(self, source: str, master: str | None, options: WorkerOptions) -> None:
        """Joins the source's session, unless it is there already."""
        if self._membership and source == self._source and not has_stopped(self._membership.worker):
            return self._confirm_membership()
        if self._membership:
            self._membership.close()
        self._membership, self._kept = None, {}
        worker = Worker(self._name, master, **options)
        self._membership = Membership(worker, f"verl-{source.rpartition(':')[2]}")
        self._source = source

    def _confirm_membership(self) -> None:
        """A worker that was frozen may not know yet that the master has removed it."""
        deadline = time.monotonic() + _REJOIN
        while True:
            try:
                return self._session().barrier(self._name, count=1, timeout=_REJOIN)
            except Error:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_POLL)

    def _session(self) -> Session:
        if self._membership is None:
            raise FailedPrecondition("an update needs `prepare` and `init_process_group` first")
        return self._membership.wait(_REJOIN)

    def _send(self, weights: Weights) -> dict[str, float]:
        began, size = time.monotonic(), 0
        readers = Readers(self._session(), self._readers, self._update)
        buckets = pack(weights, Buffers(self._device, self._bucket_size), self._dtype)
        try:
            for number, (index, bucket) in enumerate(buckets):
                size += len(bucket)
                if self._delta:
                    readers.publish(number, index, bucket)
                else:
                    readers.broadcast(index, bucket)
            received = readers.finish()
        except Exception as error:
            readers.fail(error)
            raise
        finally:
            readers.session.abort_step(self._update)
        if readers.errors:
            raise Unavailable(
                f"not every rollout worker has the new weights: {readers.errors[0]}"
            ) from readers.errors[0]
        return {
            "tensorferry/seconds": time.monotonic() - began,
            "tensorferry/weight_bytes": size,
            "tensorferry/received_bytes": sum(received) / max(len(received), 1),
        }

    def _start_receiving(
        self,
        session: Session,
        number: int,
        header: dict[str, Any],
        buffers: Buffers,
        timeout: float,
    ) -> tuple[torch.Tensor, Future[Any]]:
        size, update = header["size"], self._update
        if not header["delta"]:
            bucket = buffers.take(size)
            return bucket, session.irecv(
                "bucket", self._source, step=update, out=bucket, timeout=timeout
            )
        kept = self._kept.get(number)
        if kept and len(kept.tensors["bytes"]) == size:
            bucket = kept.tensors["bytes"]
        else:
            if kept:
                self._kept.pop(number).retire(0)
            bucket = torch.empty(size, dtype=torch.uint8, device="cpu")
        out = {"bytes": bucket}
        return bucket, session.ifetch(f"bucket-{number}", version=update, out=out, serve=True)


CheckpointEngineRegistry.register("tensorferry")(TensorferryCheckpointEngine)

"""The connector's half in each of vLLM's workers. It carries out the scheduler's orders."""

import contextlib
import secrets
import time
from collections.abc import Mapping
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger

from ..._cluster.worker import Worker
from .._membership import Membership
from .._settings import Settings
from .kv_layout import split_cache
from .kv_lender import Lender
from .kv_messages import Orders, Read
from .kv_metrics import TransferStats
from .kv_reader import Reader
from .kv_tasks import Task, Tasks

logger = init_logger("vllm.tensorferry")

SESSION = "vllm-kv"


class KvWorker:
    def __init__(
        self,
        settings: Settings,
        caches: Mapping[str, torch.Tensor],
        cache_config: Any,
        *,
        role: str,
        stage: int,
        rank: int,
        size: int,
        lease_ttl: float,
    ) -> None:
        parts = split_cache(caches, cache_config)
        device = next(iter(caches.values())).device
        on_gpu = device.type == "cuda"
        # vLLM hands over blocks only once its kernels are done with them. On the model's stream,
        # transfers would also wait for the next step.
        stream = torch.cuda.Stream(device) if on_gpu else None  # type: ignore[no-untyped-call]
        options = settings.options.copy()
        options.setdefault("gpus", [device.index] if on_gpu else [])
        # A restarted server gets new names, so tickets of the old one fail at once.
        name = f"{role}/{secrets.randbits(31)}/{stage * size + rank}"
        logger.info("Tensorferry joins the master at %s as %s", settings.master, name)
        worker = Worker(name, settings.master, **options)
        self.name = worker.name
        # Decode exposes its cache too, since that registers it for RDMA.
        self._lender = Lender(parts, lease_ttl, stream)
        self._membership = Membership(worker, SESSION, self._lender.expose)
        self._reader = Reader(self._membership, parts, stage, rank, size, stream)
        self._tasks = Tasks()
        self._results = KVConnectorTransferResults()
        self.stats = TransferStats()

    def close(self) -> None:
        self._membership.close()

    def update_leases(self, orders: Orders) -> None:
        for request_id, (ticket, blocks) in orders.lend.items():
            self._tasks.start(self._lend(request_id, ticket, blocks))
        for loan in orders.claim:
            self._tasks.start(_ignoring_failure(self._reader.claim(loan)))
        for loan in orders.release:
            self._tasks.start(_ignoring_failure(self._reader.release(loan)))

    def load(self, orders: Orders) -> None:
        for request_id, read in orders.read.items():
            self._tasks.start(self._read(request_id, read))
        for request_id in orders.fail:
            self._fail(request_id)

    def take_results(self) -> KVConnectorTransferResults:
        self._tasks.poll()
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def _lend(self, request_id: str, ticket: str, blocks: list[int]) -> Task[None]:
        if not (yield from self._lender.lend(ticket, blocks)):
            logger.warning("No decode server took the cache of request %s", request_id)
            self.stats.record("abandoned_leases", 1)
        self._results.finished_sending.add(request_id)

    def _read(self, request_id: str, read: Read) -> Task[None]:
        start = time.monotonic()
        try:
            size = yield from self._reader.read(read)
        except Exception as error:  # A client's parameters must not stop the engine.
            logger.error("Cannot load the cache of request %s: %s", request_id, error)
            return self._fail(request_id)
        self.stats.record("read_seconds", time.monotonic() - start)
        self.stats.record("read_bytes", size)
        self._results.finished_recving.add(request_id)

    def _fail(self, request_id: str) -> None:
        self.stats.record("failed_reads", 1)
        self._results.failed_recving.add(request_id)
        self._results.finished_recving.add(request_id)


def _ignoring_failure(task: Task[None]) -> Task[None]:
    """After a failed claim the read says why, and after a failed release the lease expires."""
    with contextlib.suppress(Exception):
        yield from task

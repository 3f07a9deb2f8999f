"""The `tensorferry` weight transfer backend, in each of a vLLM server's ranks."""

import contextlib
import json
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.base import ParamMeta, WeightTransferEngine
from vllm.logger import init_logger
from vllm.model_executor.layers.logits_processor import LogitsProcessor

from ..._cluster.worker import Worker
from ..._errors import Aborted, FailedPrecondition, InvalidArgument, StillPending
from .._membership import Membership
from .weight_plan import make_plan
from .weight_protocol import (
    APPLIED,
    CONNECT_TIMEOUT,
    METADATA,
    PLANNED,
    Request,
    UpdateInfo,
    dtype_named,
)
from .weight_servers import control_of
from .weight_update import IncomingVersion

_logger = init_logger("vllm.tensorferry")
_INCOMPLETE = "a weight update failed part-way, so the model must not run until another succeeds"


class _Connection:
    """What a rank keeps for one start of a trainer."""

    def __init__(self, request: Request, engine: "TensorferryWeightEngine") -> None:
        self.name = request.session
        device = engine.device
        worker = Worker(
            f"vllm{request.server}-{secrets.token_hex(4)}/{engine.parallel_config.rank}",
            request.master,
            token=request.token,
            timeout=CONNECT_TIMEOUT,
            gpus=[device.index] if device.type == "cuda" else [],
        )
        self.membership = Membership(worker, request.session)
        try:
            listed = self.membership.wait(CONNECT_TIMEOUT).fetch(METADATA)["json"]
            metadata = [
                ParamMeta(name, dtype_named(dtype), shape)
                for name, dtype, shape in json.loads(bytes(listed.numpy()))
            ]
            with set_current_vllm_config(engine.vllm_config):
                self.plan = plan = make_plan(engine.model, engine.model_config, metadata)
            self.exact = [place for place, meta in enumerate(metadata) if meta.name in plan.exact]
            # They stay from one update to the next, and so get deltas.
            copied = plan.unplanned if plan.unplanned_bytes <= request.staging_limit else {}
            self.copies = {
                name: torch.empty(meta.shape, dtype=meta.dtype, device="cpu")
                for name, meta in copied.items()
            }
        except BaseException:
            self.membership.close()
            raise


class TensorferryWeightEngine(WeightTransferEngine):
    """It changes the model only within `update_weights`, during which vLLM runs no step.

    So a trainer that is lost between two calls never leaves a part of a version.
    """

    init_info_cls = Request
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._connection: _Connection | None = None
        self._incoming: IncomingVersion | None = None
        self._paused = False  # By an update, perhaps an earlier trainer's.
        self._is_incomplete = False
        self._guards: list[Any] = []

    def init_transfer_engine(self, request: Request) -> None:
        match request.action:
            case "prefetch":
                self._prefetch(request)
            case "begin":
                self._begin(request)
            case "abandon":
                self._incoming_of(request).discard()
            case "check_old" | "check_new":
                self._check_complete()
                if self._incoming_of(request).applied != (request.action == "check_new"):
                    raise FailedPrecondition(f"{request.action}: this rank has the other version")
            case "invalidate":
                self._incoming_of(request)
                self._set_incomplete(True)
            case "end":
                # It stays known: a trainer that was only frozen may yet pause, and must undo that.
                self._incoming_of(request).end()
                self._paused = request.paused
            case "leave":
                if self._connection and self._connection.name == request.session:
                    self.shutdown()
            case _:
                raise InvalidArgument(f"there is no action {request.action!r}")

    def start_weight_update(self) -> None:
        pass

    def receive_weights(self, info: UpdateInfo) -> None:
        start = time.monotonic()
        self._on_all_ranks(lambda: self._incoming_of(info).check_available())
        incoming = self._incoming_of(info)
        torch.accelerator.synchronize()  # The last step may still be reading the weights.
        self._set_incomplete(True)
        try:
            self._on_all_ranks(lambda: incoming.write(self.model, self.model_config, self.device))
        finally:
            incoming.discard()
        self._set_incomplete(False)
        incoming.applied = True
        incoming.report(APPLIED, incoming.bytes_received)
        _logger.info(
            "Received %d bytes of new weights, and applied them in %.3f s",
            incoming.bytes_received,
            time.monotonic() - start,
        )

    def finish_weight_update(self) -> None:
        self._check_complete()

    def shutdown(self) -> None:
        self._drop_incoming()
        connection, self._connection = self._connection, None
        if connection:
            connection.membership.close()

    def _prefetch(self, request: Request) -> None:
        self._drop_incoming()
        if not self._connection or self._connection.name != request.session:
            self.shutdown()
            self._connection = _Connection(request, self)
        connection = self._connection
        session = connection.membership.wait(CONNECT_TIMEOUT)
        self._incoming = IncomingVersion(session, request, connection.plan, connection.copies)
        dtype = str(self.model_config.dtype)
        self._incoming.report(PLANNED, (request.server, self._paused, dtype, connection.exact))

    def _begin(self, request: Request) -> None:
        incoming = self._incoming_of(request)
        incoming.check_ready()
        self._paused = request.paused
        if request.url and self.parallel_config.rank == 0:
            threading.Thread(
                target=self._end_if_trainer_is_lost,
                args=(incoming, request),
                name="tensorferry-update",
                daemon=True,
            ).start()

    def _end_if_trainer_is_lost(self, incoming: IncomingVersion, request: Request) -> None:
        """Only the HTTP server can end a pause, so this rank calls it as the trainer would."""
        with contextlib.suppress(StillPending):
            incoming.trainer_lost.exception(request.timeout)
        if incoming.has_ended:
            return
        _logger.warning("The trainer was lost during a weight update, which this server now ends")
        try:
            control_of(HTTPVLLMWeightSyncClient(request.url, request.timeout)).recover(request)
        except Exception as error:
            _logger.error("The weight update could not be ended at %s: %s", request.url, error)

    def _incoming_of(self, wanted: Request | UpdateInfo) -> IncomingVersion:
        known = self._incoming
        if known and (known.request.session, known.request.version) == (
            wanted.session,
            wanted.version,
        ):
            return known
        raise FailedPrecondition(
            "this rank is not receiving that update: it was given up, another trainer has begun "
            "one, or the server has restarted"
        )

    def _drop_incoming(self) -> None:
        incoming, self._incoming = self._incoming, None
        if incoming:
            incoming.end()

    def _on_all_ranks(self, call: Callable[[], None]) -> None:
        """Fails on every rank of this engine if it fails on any, with that rank's reason."""
        try:
            call()
        except Exception as error:
            self._gather([f"rank {self.parallel_config.rank}: {error!r}"])
            raise
        if failures := self._gather([]):
            raise Aborted(f"the weight update failed on {failures[0]}")

    def _gather(self, items: list[str]) -> list[str]:
        for group in get_tp_group(), get_pp_group():
            if group.world_size > 1:
                lists: list[list[str]] = [[]] * group.world_size
                torch.distributed.all_gather_object(lists, items, group=group.cpu_group)
                items = [item for each in lists for item in each]
        return items

    def _check_complete(self) -> None:
        if self._is_incomplete:
            _refuse()

    def _set_incomplete(self, is_incomplete: bool) -> None:
        """vLLM would run an incomplete model if it were resumed. Logits are in no CUDA graph."""
        self._is_incomplete = is_incomplete
        while self._guards:
            self._guards.pop().remove()
        if is_incomplete:
            self._guards = [
                module.register_forward_pre_hook(_refuse)
                for module in self.model.modules()
                if isinstance(module, LogitsProcessor)
            ]


def _refuse(*_: object) -> NoReturn:
    raise FailedPrecondition(_INCOMPLETE)

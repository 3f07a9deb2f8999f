"""One version on its way into one rank's model."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded, reloads_directly
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from ..._errors import Error, FailedPrecondition, ResourceExhausted
from ..._sessions.session import Session
from ..._sessions.update import Update
from .weight_checks import check_layers_loaded, weight_names
from .weight_plan import Plan
from .weight_protocol import CONNECT_TIMEOUT, PREFETCHED, WEIGHTS, Request


class IncomingVersion:
    """It prefetches from the start, and tells the trainer when that has ended.

    `copies` are host tensors for all of the plan's unplanned names, or empty if those are streamed.
    """

    def __init__(
        self, session: Session, request: Request, plan: Plan, copies: dict[str, torch.Tensor]
    ) -> None:
        self.request = request
        self.applied = False
        self.has_ended = False
        self.bytes_received = 0
        self._session, self._plan, self._copies = session, plan, copies
        self._trainer = f"{request.session}/0"
        self._out: dict[str, Any] = plan.live | copies
        self._discarded = False
        # Nobody sends this. A waiting receive fails once its source has died or frozen.
        self.trainer_lost = session.irecv("lost", self._trainer, timeout=math.inf)
        self._prefetch: Update | None = None
        if self._out:
            self._prefetch = session.prefetch(
                WEIGHTS,
                out=self._out,
                version=request.version,
                cast=True,
                staging_limit=request.staging_limit,
                timeout=request.timeout,
            )
        threading.Thread(
            target=self._report_prefetch, name="tensorferry-prefetch", daemon=True
        ).start()

    def report(self, name: str, value: object) -> None:
        self._session.isend(
            name, value, self._trainer, step=self.request.version, timeout=self.request.timeout
        )

    def check_ready(self) -> None:
        """Raises why it cannot be applied, as far as that can be known without the trainer."""
        if self._discarded:
            raise FailedPrecondition("the trainer was taken for lost, and its update given up")
        self._prefetched()

    def check_available(self) -> None:
        """The last check before anything is written."""
        self.check_ready()
        plan = self._plan
        if plan.cleared or self._is_streamed() or (self._out and not self._prefetched()):
            with self._while_trainer_lives():
                self._session.inspect(WEIGHTS, self.request.version, timeout=CONNECT_TIMEOUT)

    @torch.no_grad()
    def write(self, model: Any, model_config: Any, device: torch.device) -> None:
        """A whole reload. After a failure the weights are undefined."""
        names = [] if reloads_directly(model) else weight_names(model)
        start_reload(model)
        try:
            self._fetch(self._plan.cleared | ({} if self._apply_prefetch() else self._out))
            for name in self._plan.targets:
                mark_loaded(model, name)
            if self._is_streamed():
                self._stream_into(model, device)
            elif self._copies:  # A loader may change or keep what it is given.
                model.load_weights(
                    (name, tensor.to(device, copy=True)) for name, tensor in self._copies.items()
                )
            check_layers_loaded(model, names)
        except BaseException:
            if not reloads_directly(model):
                _drop_partial_layers(model, model_config, device)
            raise
        finish_reload(model, model_config, device)

    def discard(self) -> None:
        """Frees what it has staged. The wait for the trainer's loss goes on."""
        self._discarded = True
        if self._prefetch is not None:
            self._prefetch.discard()

    def end(self) -> None:
        self.has_ended = True
        self.discard()
        self.trainer_lost.cancel()

    def _is_streamed(self) -> bool:
        return bool(self._plan.unplanned) and not self._copies

    def _prefetched(self) -> Update | None:
        """None if there is nothing to prefetch, or too much to stage."""
        with contextlib.suppress(ResourceExhausted):
            return None if self._prefetch is None else self._prefetch.wait(0)
        return None

    def _report_prefetch(self) -> None:
        error = None if self._prefetch is None else self._prefetch.exception()
        if not self._discarded:
            failed = error is not None and not isinstance(error, ResourceExhausted)
            with contextlib.suppress(Error):  # The trainer sees that the session has ended.
                self.report(PREFETCHED, str(error) if failed else "")

    def _apply_prefetch(self) -> bool:
        if (update := self._prefetched()) is None:
            return False
        try:
            self.bytes_received += update.apply().bytes_received
        except FailedPrecondition:  # The weights have changed since, as they do in vLLM's sleep.
            return False
        return True

    def _fetch(self, out: dict[str, Any]) -> None:
        if out:
            version, timeout = self.request.version, self.request.timeout
            with self._while_trainer_lives():
                got = self._session.fetch(
                    WEIGHTS, version=version, out=out, cast=True, timeout=timeout
                )
            self.bytes_received += got.bytes_received

    def _stream_into(self, model: Any, device: torch.device) -> None:
        def wanted(tensors: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, torch.Tensor]]:
            for name, tensor in tensors:
                self.bytes_received += tensor.nbytes
                if name in self._plan.unplanned:
                    yield name, tensor

        version, timeout = self.request.version, self.request.timeout
        with (
            self._while_trainer_lives(),
            self._session.stream(WEIGHTS, version, device=device, timeout=timeout) as tensors,
        ):
            model.load_weights(wanted(tensors))

    @contextlib.contextmanager
    def _while_trainer_lives(self) -> Iterator[None]:
        """A fetch would wait for a master that has gone with the trainer."""

        def abort(lost: Any) -> None:
            self._session.abort(f"the trainer is lost: {lost.exception()}")

        self.trainer_lost.add_done_callback(abort)
        try:
            yield
        finally:
            self.trainer_lost.remove_done_callback(abort)


def _drop_partial_layers(model: Any, model_config: Any, device: torch.device) -> None:
    """The next reload would otherwise complete them with tensors of another version."""
    for layer in model.modules():
        info = get_layerwise_info(layer)
        info.loaded_weights.clear()
        info.load_numel = 0
    finish_reload(model, model_config, device)

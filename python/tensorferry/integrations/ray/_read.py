"""One reader's transfer of one Ray object."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from ray._private.ray_constants import RDT_FETCH_FAIL_TIMEOUT_SECONDS

from ..._errors import (
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    NotFound,
    StillPending,
    Unavailable,
)
from ..._sessions.future import Future, wait
from ._endpoint import READY, Endpoint, as_layers

# Seconds. A source that answers this soon is read while `ray.get` turns to its next object.
_PROMPT_ANSWER = 0.01
_LATE_ANSWER = 1  # Seconds by which the answer about an object may trail that about READY.
_ABORTED = "Ray aborted the transfer, as it does after RAY_rdt_fetch_fail_timeout_milliseconds"


@dataclass(frozen=True)
class Source:
    worker: str
    master: str | None
    process: str
    """For errors, in Ray's terms."""


class Read:
    """Opens the object's pool, and then reads it into `tensors`."""

    def __init__(
        self, endpoint: Endpoint, object_id: str, source: Source, tensors: list[torch.Tensor]
    ) -> None:
        self._what = f"the Ray object {object_id} from {source.process}"
        self._layers = as_layers(tensors)
        self._source = source.worker
        self._cancelled = False
        with self._naming_the_object():
            _check_masters(source.master, endpoint.master)
            self._session = endpoint.session()
            self._opening = self._session.iopen(object_id, source.worker)
            self._step: Future[Any] = self._opening
            with contextlib.suppress(StillPending):
                self._begin_reading(_PROMPT_ANSWER)

    def finish(self, timeout: float | None) -> None:
        """Returns once the tensors are filled. Whatever it raises, nothing writes them later."""
        began = time.monotonic()

        def left() -> float | None:
            return timeout and max(0, began + timeout - time.monotonic())

        try:
            with self._naming_the_object():
                if self._step is self._opening:
                    self._check_still_offered(left())
                    self._begin_reading(left())
                self._step.wait(left())
        finally:
            self.stop()

    def cancel(self) -> None:
        """Makes `finish` fail. Any thread may call it."""
        self._cancelled = True
        self._step.cancel()

    def stop(self) -> None:
        if not self._step.done():
            self.cancel()
            self._step.exception()

    def _check_still_offered(self, timeout: float | None) -> None:
        """Opening waits for a missing pool, which would hold up the actor's other arguments."""
        ready = self._session.iopen(READY, self._source)
        try:
            wait([self._opening, ready], timeout, first=True)
        finally:
            ready.cancel()
        if ready.done() and not ready.exception():
            try:
                self._opening.wait(_LATE_ANSWER)
            except StillPending:
                raise NotFound("Ray has freed it") from None

    def _begin_reading(self, timeout: float | None) -> None:
        pool = self._opening.wait(timeout)
        self._step = pool.iread(self._layers, index=[0], timeout=RDT_FETCH_FAIL_TIMEOUT_SECONDS)
        if self._cancelled:
            self._step.cancel()

    @contextlib.contextmanager
    def _naming_the_object(self) -> Iterator[None]:
        try:
            yield
        except StillPending:
            raise  # The caller's own timeout, which Ray reports.
        except Error as error:
            # Ray would replace any TimeoutError with one of its own, which lacks the cause.
            kind = Unavailable if isinstance(error, DeadlineExceeded) else type(error)
            why = _ABORTED if self._cancelled else error
            raise kind(f"cannot read {self._what}: {why}") from None


def _check_masters(theirs: str | None, ours: str | None) -> None:
    # Two addresses may be one master's, so only having one or not can be compared.
    if (theirs is None) != (ours is None):
        raise FailedPrecondition(
            f"TENSORFERRY_MASTER is {theirs or 'unset'} there, but {ours or 'unset'} here; "
            "give every process the same, as with the env_vars of Ray's runtime_env"
        )

"""How verl's trainer leads the rollout workers through one update: see verl.py."""

import contextlib
import time
from typing import Any

import torch

from .._common.arguments import Timeout
from .._errors import Error, StillPending
from .._sessions.future import Future
from .._sessions.session import Session
from ._buckets import Index

_NEWS = 5.0  # Seconds for which the source waits to hear that a reader is back.
_PROBE = 1.0  # Seconds between checks of whether a silent reader has given up.
_POLL = 0.05


class Readers:
    """A reader that fails is left out, and the others go on."""

    def __init__(self, session: Session, names: list[str], update: int) -> None:
        self.session = session
        self.errors: list[Exception] = []
        self._names, self._update = names, update
        self._broadcast: Future[None] | None = None
        deadline = time.monotonic() + _NEWS  # Until then, transfers with it would fail at once.
        while not set(names) <= set(session.members()) and time.monotonic() < deadline:
            time.sleep(_POLL)

    def broadcast(self, index: Index, bucket: torch.Tensor) -> None:
        """The bucket is in use until the next call returns."""
        self._announce({"index": index, "size": len(bucket), "delta": False})
        if self._names:
            self._broadcast = self.session.ibroadcast(
                "bucket", bucket, self._names, step=self._update
            )

    def publish(self, number: int, index: Index, bucket: torch.Tensor) -> None:
        self.session.publish(f"bucket-{number}", {"bytes": bucket}, version=self._update, keep=1)
        self._announce({"index": index, "size": len(bucket), "delta": True})

    def finish(self) -> list[int]:
        """How many bytes each reader has received."""
        return self._announce({"end": True})

    def fail(self, error: Exception) -> None:
        if self._broadcast:  # Aborting it would hide the cause from the readers.
            self._broadcast.exception()
        for sent in self._send({"error": f"{type(error).__name__}: {error}"}, timeout=5):
            sent.exception()

    def _send(self, header: dict[str, Any], timeout: Timeout = None) -> list[Future[None]]:
        return [
            self.session.isend("header", header, name, step=self._update, timeout=timeout)
            for name in self._names
        ]

    def _announce(self, header: dict[str, Any]) -> list[int]:
        """Waits until every reader is ready, since only those with a receive posted relay."""
        sends = self._send(header)
        answers = [self.session.irecv("ready", name, step=self._update) for name in self._names]
        if self._broadcast and (error := self._broadcast.exception()):
            self.errors.append(error)
        self._broadcast = None
        ready = {}
        for name, sent, answer in zip(self._names, sends, answers, strict=True):
            try:
                ready[name] = self._answer(name, sent, answer)
            except Error as error:
                self.errors.append(error)
        self._names = list(ready)
        return list(ready.values())

    def _answer(self, name: str, sent: Future[None], answer: Future[int]) -> int:
        """A reader that gives up may be unable to say so, but it refuses further messages."""
        while True:
            if (refusal := sent.exception()) and not answer.done():
                answer.cancel()
                answer.exception()
                raise refusal
            with contextlib.suppress(StillPending):
                return answer.wait(_PROBE)
            sent = self.session.isend("probe", None, name, step=self._update)

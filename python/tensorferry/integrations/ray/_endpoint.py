"""A Ray process's worker, and the objects that it offers to readers."""

import contextlib
import os
import secrets
import threading
import time
from dataclasses import dataclass

import ray
import torch

from ..._cluster.worker import Worker
from ..._common.events import logger
from ..._errors import DeadlineExceeded, Error, Unavailable
from ..._sessions.pool import Pool
from ..._sessions.session import Session
from .._membership import Membership, has_stopped
from .._settings import Settings
from ._master import find_master

READY = "ready"
"""A pool that is exposed after a worker's offers, so an object that is missing then is gone."""

_SESSION = "ray"
_TIMEOUT = 20  # Seconds to wait for a master, or for a source that is not in the session.
_MASTER_SILENCE = 10  # Seconds after which a worker asks Ray where its master is now.
_POLL = 0.25  # Seconds. Ray has no call-back for its shutdown.


def as_layers(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Views that make a pool of one block, whatever the tensors' shapes."""
    return [tensor.detach().unsqueeze(0) for tensor in tensors]


@dataclass
class _Offer:
    layers: list[torch.Tensor]
    pool: Pool


class Endpoint:
    """Connects at its first use. Its name and its offers outlast any one master or session."""

    def __init__(self) -> None:
        self._settings = Settings.read({})
        self.master = self._settings.master
        """None if the master is the one in a Ray actor."""
        self.name = f"ray/{secrets.randbits(31)}/{os.getpid()}"
        self._offers: dict[str, _Offer] = {}
        self._membership: Membership | None = None
        self._connecting = threading.Lock()
        self._offering = threading.Lock()
        self._joined: Session | None = None  # The session in which the offers are exposed.

    def session(self) -> Session:
        with self._connecting:
            if self._membership is None:
                self._membership = self._connect()
                threading.Thread(target=self._watch, name="tensorferry-ray", daemon=True).start()
            elif has_stopped(self._membership.worker):
                self._membership.close()
                self._membership = self._connect()
            membership = self._membership
        return membership.wait(_TIMEOUT)

    def offer(self, object_id: str, tensors: list[torch.Tensor]) -> None:
        """Lets readers open the pool `object_id` until `withdraw`."""
        if object_id in self._offers:  # Ray has run the task again, and kept its first result.
            return
        layers = as_layers([tensor.resolve_conj().resolve_neg() for tensor in tensors])
        self.session()
        with self._offering:
            assert self._joined is not None
            self._offers[object_id] = _Offer(layers, self._joined.expose(object_id, layers))

    def withdraw(self, object_id: str) -> None:
        """Returns once no reader uses the tensors.

        It takes no lock, since Ray calls it wherever the driver drops its last reference.
        """
        if offer := self._offers.pop(object_id, None):
            offer.pool.close()

    def _offer_again(self, session: Session) -> None:
        with self._offering:
            for object_id, offer in self._offers.copy().items():
                offer.pool = session.expose(object_id, offer.layers)
                if object_id not in self._offers:
                    offer.pool.close()
            session.expose(READY, torch.zeros(1, dtype=torch.uint8, device="cpu"))
            self._joined = session

    def _connect(self) -> Membership:
        if self.master:
            return self._join(self.master)
        # The master that Ray names may be just about to end, and then Ray starts another.
        with contextlib.suppress(Unavailable, DeadlineExceeded):
            return self._join_master_in_ray()
        return self._join_master_in_ray()

    def _join_master_in_ray(self) -> Membership:
        address, token = find_master(needs_token=not self._settings.has_credentials())
        return self._join(address, token, _unless_set("TENSORFERRY_WATCHDOG", _MASTER_SILENCE))

    def _join(
        self, master: str, token: str | None = None, watchdog: float | None = None
    ) -> Membership:
        timeout = _unless_set("TENSORFERRY_TIMEOUT", _TIMEOUT)
        worker = Worker(self.name, master, token=token, timeout=timeout, watchdog=watchdog)
        return Membership(worker, _SESSION, self._offer_again)

    def _watch(self) -> None:
        """Moves the offers to a new master, even in an idle actor, and stops when Ray does."""
        while ray.is_initialized():
            if self._offers and self._membership and has_stopped(self._membership.worker):
                try:
                    self.session()
                except Error as error:
                    logger.warning("%s cannot offer its Ray objects yet: %s", self.name, error)
            time.sleep(_POLL)
        with self._connecting:
            membership, self._membership = self._membership, None
            self._offers.clear()
            if membership:
                membership.close()


def _unless_set(variable: str, value: float) -> float | None:
    return None if os.environ.get(variable) else value

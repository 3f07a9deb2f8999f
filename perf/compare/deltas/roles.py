"""What a trainer and a reader do when asked. Times are on the clock that all processes share."""

import re
import statistics
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch

import tensorferry as ferry

from ..errors import WrongBytes
from ..results import Figures
from .gloo import READERS, TRAINERS, Gloo
from .weights import COLUMNS, ROWS, Part, stored

CHECKS = 3  # The writes are a difference of two times, so the check's must be steady.


class Role:
    def __init__(self, session: ferry.Session) -> None:
        self.session = session

    def reset_peak(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")

    def peak(self) -> Figures:
        (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return {"bytes": 1024 * int(kib)}


class Trainer(Role):
    def __init__(self, session: ferry.Session, number: int, count: int) -> None:
        super().__init__(session)
        self._number, self._count = number, count
        self._rows = Part(ROWS, number, count, torch.float32)

    def load(self, change: str, version: int) -> None:
        self._rows.fill(stored(change, version))

    def publish(self, name: str, version: int, delta: bool) -> Figures:
        start = time.monotonic()
        self._publication = self.session.publish(
            name,
            self._rows.shards,
            version=version,
            publishers=self._count,
            dtype=torch.bfloat16,
            delta=delta,
        )
        return {"start": start, "end": time.monotonic()}

    def sent(self) -> Figures:
        return {"bytes": self._publication.bytes_sent}

    def join_gloo(self, store: str, interface: str) -> None:
        self._gloo = Gloo(store, interface, TRAINERS[self._number])

    def broadcast(self, relayed: bool) -> Figures:
        start = time.monotonic()
        self._gloo.send(self._rows, relayed)
        return {"start": start, "end": time.monotonic()}


class Reader(Role):
    def __init__(self, session: ferry.Session, number: int, count: int) -> None:
        super().__init__(session)
        self._number = number
        # Each name has memory of its own, since a reader remembers what it put there.
        self._outs: dict[str, Part] = defaultdict(
            partial(Part, COLUMNS, number % count, count, torch.bfloat16)
        )
        # Allocated once, lest the library reuse freed memory and its own peak go unseen.
        self._expected = Part(COLUMNS, number % count, count, torch.bfloat16)

    def fetch(self, name: str, version: int, delta: bool, serve: bool) -> Figures:
        fetch = partial(self.session.fetch, name, version=version, out=self._outs[name].shards)
        start = time.monotonic()
        got = fetch(delta=delta, serve=True) if serve else fetch(delta=delta)
        return {"start": start, "end": time.monotonic(), "bytes": got.bytes_received}

    def check(self, name: str, change: str, version: int) -> None:
        self._expected.fill(stored(change, version))
        for key, tensor in self._outs[name].tensors.items():
            expected = self._expected.tensors[key]
            if not torch.equal(tensor.view(torch.int16), expected.view(torch.int16)):
                raise WrongBytes(f"{key} in version {version} of {name}")

    def prefetch(self, name: str, version: int) -> None:
        self._update = self.session.prefetch(name, version=version, out=self._outs[name].shards)
        self._update.wait()

    def apply(self, name: str) -> Figures:
        """An `apply` that finds `out` changed has checked all of it, and written nothing."""
        *_, last = self._outs[name].tensors.values()
        element = last.view(torch.int16).view(-1)[-1:]
        element ^= 1
        check = statistics.median(self._time_refusal() for _ in range(CHECKS))
        element ^= 1
        start = time.monotonic()
        self._update.apply()
        return {"check": check, "writes": time.monotonic() - start - check}

    def _time_refusal(self) -> float:
        start = time.monotonic()
        try:
            self._update.apply()
        except ferry.Error as error:
            if error.code != "FAILED_PRECONDITION":
                raise
            return time.monotonic() - start
        raise WrongBytes("apply did not notice that `out` had changed")

    def memcpy(self) -> Figures:
        size = sum(tensor.nbytes for tensor in self._expected.tensors.values())
        source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
        start = time.monotonic()
        np.copyto(target, source)
        return {"seconds": time.monotonic() - start}

    def join_gloo(self, store: str, interface: str) -> None:
        self._gloo = Gloo(store, interface, READERS[self._number])

    def broadcast(self, relayed: bool) -> Figures:
        self._gloo.receive(self._outs["gloo"], relayed)
        return {"end": time.monotonic()}

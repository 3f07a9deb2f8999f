"""One of a measurement's two processes, which both run the same code."""

from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ..libraries.buffers import Array

Index = NDArray[np.int32]


@dataclass
class End:
    owns: bool
    line: Connection

    def exchange(self, value: object = None) -> Any:
        """Waits for the other end to call it too, and returns that end's small value."""
        self.line.send(value)
        return self.line.recv()


class Driver(Protocol):
    def share(self, blocks: Array) -> None:
        """Both ends call it, with the rows that the reads from now on move between."""

    def offer(self, sources: Index, leased: bool) -> tuple[str | None, Callable[[], object]]:
        """The owner's part: any ticket, and a call that waits to hear that the read is over."""

    def read(self, ticket: str | None, sources: Index, targets: Index) -> None: ...

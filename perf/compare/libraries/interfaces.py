"""What a library's `Driver(rank, array)` offers. A slot or a block is a row of that array."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from .buffers import Array

Wait = Callable[[], object]
"""Returns once its transfer is complete."""


class TwoSided(ABC):
    """Sends match receives in their order."""

    @abstractmethod
    def start_send(self, slot: int) -> Wait: ...

    @abstractmethod
    def start_receive(self, slot: int) -> Wait: ...


class OneSided(ABC):
    """One rank moves a slot to the same slot of the receiver, while the other's program idles."""

    writes: bool
    """Whether the sender starts the transfers. If not, the receiver reads."""

    @abstractmethod
    def start_transfer(self, slot: int) -> Wait: ...


class Blocking(ABC):
    """Moves the first slot, in either direction."""

    @abstractmethod
    def send(self) -> None: ...

    @abstractmethod
    def receive(self) -> None: ...


class Paged(ABC):
    """One rank moves lists of blocks, while the other's program idles."""

    writes_blocks: bool
    """Whether the sender moves them. If not, the receiver reads."""

    @abstractmethod
    def move_blocks(self, sources: Array, targets: Array) -> None:
        """Copies those blocks of the sender's into these of the receiver's, in one batch."""

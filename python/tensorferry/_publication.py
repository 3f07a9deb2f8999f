"""What publishing and fetching return."""

from typing import Any

from . import _core
from ._arguments import Timeout, seconds, whole


class Fetched(dict[str, Any]):
    """The tensors of one version: those that were allocated, or the values of `out`."""

    version: int
    meta: Any


class Publication:
    """A worker's offer of one version, whose tensors must stay unchanged until it is retired.

    It lasts until `retire`, the end of a `with`, or until its session is left, even if this object
    is dropped.
    """

    name: str
    version: int
    tensors: dict[str, Any]
    meta: Any

    def __init__(
        self, native: _core.Publication, session: object, name: str, tensors: Any, meta: Any
    ) -> None:
        self._native = native
        self._session = session  # Dropping that would retire it.
        self.name = name
        self.version = native.version
        self.tensors = tensors
        self.meta = meta

    def __enter__(self) -> "Publication":
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self.retire(timeout=0 if kind else None)

    def __repr__(self) -> str:
        return f"<tensorferry.Publication {self.name!r} version {self.version}>"

    @property
    def bytes_sent(self) -> int:
        """What this worker has delivered of it so far."""
        return self._native.bytes_sent

    @property
    def retired(self) -> bool:
        """Whether it refuses new fetches."""
        return self._native.retired

    def wait_fetched(self, readers: int = 1, *, timeout: Timeout = None) -> None:
        """Returns once that many workers have fetched the version, from whichever sources."""
        self._native.wait_fetched(whole(readers, "readers"), seconds(timeout))

    def retire(self, timeout: Timeout = None) -> int:
        """Refuses new fetches, lets those under way go on until `timeout`, and fails the rest.

        Returns their number, once the tensors may change. Repeatable.
        """
        return self._native.retire(seconds(timeout))

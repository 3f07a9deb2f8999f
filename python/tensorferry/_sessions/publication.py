"""What publishing and fetching return."""

from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from .. import _core
from .._common.arguments import Timeout, seconds, whole

if TYPE_CHECKING:
    from .weights import Weights


class Fetched(dict[str, Any]):
    """The tensors of one version: those that were allocated, or the values of `out`."""

    version: int
    run: int
    """Names its publishers' run. It is higher after they have restarted from an earlier version."""
    meta: Any
    bytes_received: int
    """Of tensors, deltas and their checksums."""

    def __reduce__(self) -> tuple[Any, ...]:
        """It is saved as a state dict is, so that `torch.load` needs no class of ours."""
        return OrderedDict, (), vars(self), None, iter(self.items())


class Publication:
    """A worker's offer of one version. Unless it is a snapshot, its tensors must not change.

    It lasts until `retire`, the end of a `with`, until newer versions displace it, or until its
    session is left, even if this object is dropped.
    """

    name: str
    version: int
    run: int
    tensors: dict[str, Any]
    """Those that were given or fetched, and not a snapshot's copies of them."""
    meta: Any

    def __init__(
        self, native: _core.Publication, session: "Weights", name: str, tensors: Any, meta: Any
    ) -> None:
        self._native = native
        self._session = session  # Dropping that would retire it.
        self.name = name
        self.version = native.version
        self.run = native.run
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
    def bytes_received(self) -> int:
        """What the fetch that made it received, if one did."""
        return self.tensors.bytes_received if isinstance(self.tensors, Fetched) else 0

    @property
    def retired(self) -> bool:
        """Whether it refuses new fetches."""
        return self._native.retired

    def wait_fetched(self, readers: int = 1, *, timeout: Timeout = None) -> None:
        """Returns once that many workers have fetched the version, from whichever sources."""
        self._native.wait_fetched(whole(readers, "readers"), seconds(timeout))

    def retire(self, timeout: Timeout = None) -> int:
        """Refuses new fetches, lets those under way go on until `timeout`, and fails the rest.

        Returns their number, once no peer uses the tensors. Repeatable.
        """
        limit = seconds(timeout)
        self._session._publications.pop(self._native, None)
        return self._native.retire(limit)

"""What publishing and fetching return."""

from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from .. import _core
from .._common.arguments import Timeout, seconds, whole
from .background import AsyncExit, nonblocking

if TYPE_CHECKING:
    from .publishing import Publishing


class _OfVersion:
    version: int
    run: int
    """Names its publishers' run. It is higher after they have restarted from an earlier version."""
    meta: Any
    bytes_received: int
    """Of tensors, deltas and their checksums."""
    _out: Any = None

    @property
    def value(self) -> Any:
        """`out`, or its filled copy if it cannot change. Without `out`, a plain container."""
        return self._plain() if self._out is None else self._out

    def _plain(self) -> Any:
        raise NotImplementedError


class Fetched(dict[Any, Any], _OfVersion):
    """One version: what was allocated, or the values of `out`.

    For a list or tuple, `fetch` returns a list or tuple with the same attributes.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        """It is saved as a state dict is, so that `torch.load` needs no class of ours."""
        attributes = {name: each for name, each in vars(self).items() if name != "_out"}
        return OrderedDict, (), attributes, None, iter(self.items())

    def _plain(self) -> Any:
        return dict(self)


class _FetchedList(list[Any], _OfVersion):
    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._plain(),)

    def _plain(self) -> Any:
        return list(self)


class _FetchedTuple(tuple[Any, ...], _OfVersion):
    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self._plain(),)

    def _plain(self) -> Any:
        return tuple(self)


def fetched_like(contents: Any, out: Any = None) -> Fetched:
    """It lacks the version's attributes so far."""
    kind: Any = Fetched
    if isinstance(contents, list | tuple):
        kind = _FetchedList if isinstance(contents, list) else _FetchedTuple
    fetched: Fetched = kind(contents)
    fetched._out = out
    return fetched


class Publication(AsyncExit):
    """A worker's offer of one version. Unless it is a snapshot, its tensors must not change.

    It lasts until `retire`, the end of a `with`, until newer versions displace it, or until its
    session is left, even if this object is dropped.
    """

    name: str
    version: int
    run: int
    tensors: dict[Any, Any]
    """What was fetched, or the given tensors by name, and not a snapshot's copies of them."""
    meta: Any

    def __init__(
        self, native: _core.Publication, session: "Publishing", name: str, tensors: Any, meta: Any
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
        """What this worker has sent of it so far, or is sending. A failed read does not count."""
        return self._native.bytes_sent

    @property
    def bytes_received(self) -> int:
        """What the fetch that made it received, if one did."""
        return self.tensors.bytes_received if isinstance(self.tensors, _OfVersion) else 0

    @property
    def retired(self) -> bool:
        """Whether it refuses new fetches."""
        return self._native.retired

    def wait_fetched(self, readers: int = 1, *, timeout: Timeout = None) -> None:
        """Returns once that many workers have fetched the version, from whichever sources."""
        self._native.wait_fetched(whole(readers, "readers"), seconds(timeout))

    iwait_fetched = nonblocking(wait_fetched)

    def retire(self, timeout: Timeout = None) -> int:
        """Refuses new fetches, lets those under way go on until `timeout`, and fails the rest.

        Returns their number, once no peer uses the tensors. Repeatable.
        """
        limit = seconds(timeout)
        self._session._publications.discard(self._native)
        return self._native.retire(limit)

    iretire = nonblocking(retire)

"""Changes of membership."""

from dataclasses import dataclass

from .. import _core
from .._errors import Cancelled
from .background import BlockingIterator


@dataclass(frozen=True)
class MemberChange:
    kind: str
    """One of joined, left and died."""
    name: str
    reason: str
    """Why it left or is taken for dead."""


class MemberWatch(BlockingIterator[MemberChange]):
    """Yields a session's changes of membership since `Session.watch`, in order.

    It ends when this worker leaves or stops, and raises `Aborted` if the session ends. After
    `DeadlineExceeded` it can go on. It works with `for` and `async for`.
    """

    def __init__(self, native: _core.MemberWatch, session: object, timeout: float | None) -> None:
        super().__init__()
        self._native = native
        self._session = session  # Dropping that would leave it.
        self._timeout = timeout

    def _next(self) -> MemberChange:
        try:
            kind, name, reason = self._native.next(self._timeout)
        except Cancelled:
            raise StopIteration from None
        return MemberChange(("joined", "left", "died")[kind], name, reason)

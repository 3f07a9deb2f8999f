"""Transfers that are under way."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar

from . import _core, _events
from ._arguments import Timeout, seconds_or
from ._errors import Cancelled, DeadlineExceeded, EndOfStream, Error

T = TypeVar("T")
_UNSET: Any = object()
_GIVEN_BACK: Any = object()


def finish(transfer: _core.Transfer) -> Any:
    """Waits for a blocking call's transfer, and leaves its buffers free however the wait ends."""
    try:
        transfer.wait(math.inf)
    except BaseException:
        transfer.cancel()
        transfer.wait(math.inf)
        raise
    return transfer.result()


def _report(transfer: _core.Transfer) -> None:
    try:
        transfer.result()
    except (Cancelled, EndOfStream):
        pass
    except Error as error:
        _events.logger.warning("a transfer whose future was dropped failed: %s", error)


class Future(Generic[T]):
    """The outcome of `isend`, `irecv`, `ifetch` and the like. It can be awaited.

    Its tensors are in use until it is done. If it is dropped before, the transfer goes on and keeps
    them alive, unless it is a receive without `out`, whose message is left for the next one.
    """

    __slots__ = "_convert", "_give_back", "_is_wanted", "_lock", "_seen", "_transfer", "_value"

    def __init__(
        self,
        transfer: _core.Transfer,
        session: object,
        convert: Callable[[Any], T],
        give_back: Callable[[_core.Transfer], None] | None = None,
        is_wanted: bool = True,
    ) -> None:
        transfer.hold(session)  # Dropping that would cancel the transfer.
        self._transfer = transfer
        self._convert = convert
        self._give_back = give_back
        self._is_wanted = is_wanted  # Even if nobody looks at the result.
        self._seen = False
        self._value: T = _UNSET
        self._lock = threading.Lock()

    def done(self) -> bool:
        """Whether it has ended, well or not. Its tensors are then free."""
        return self._transfer.done()

    def cancel(self) -> None:
        """Asks it to end with `Cancelled`, without waiting. A finished one keeps its outcome."""
        self._transfer.cancel()

    def wait(self, timeout: Timeout = None) -> T:
        """Returns the result or raises the transfer's error, as often as asked.

        `timeout` and Ctrl-C end only this wait: the transfer goes on under its own timeout.
        """
        if not self._transfer.wait(seconds_or(timeout, math.inf)):
            raise DeadlineExceeded(f"not done after a wait of {timeout} s; the transfer goes on")
        with self._lock:
            self._seen = True
            if self._value is _GIVEN_BACK:
                raise Cancelled("the task that awaited this receive was cancelled")
            if self._value is _UNSET:
                self._value = self._convert(self._transfer.result())
        return self._value

    def __await__(self) -> Generator[Any, None, T]:
        """Cancelling the task that awaits cancels the transfer."""
        import asyncio

        if not self.done():
            loop = asyncio.get_running_loop()
            ended = asyncio.Event()

            def wake() -> None:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(ended.set)

            _events.when_done(self._transfer, wake)
            try:
                yield from ended.wait().__await__()
            except asyncio.CancelledError:
                self.cancel()
                if not self.done():
                    yield from ended.wait().__await__()
                with self._lock:
                    self._seen = True
                    if self._give_back and self._value is _UNSET:
                        self._value = _GIVEN_BACK
                        self._give_back(self._transfer)
                raise
        return self.wait()

    def __del__(self) -> None:
        if self._seen:
            return
        settle = self._give_back
        if self._is_wanted or settle is None:
            settle = _report
        else:
            self.cancel()
        if self.done():
            settle(self._transfer)
        else:
            _events.when_done(self._transfer, functools.partial(settle, self._transfer))


def wait(futures: Iterable[Future[T]], timeout: Timeout = None) -> list[T]:
    """Waits until all are done. Returns their results, or raises the first one's error.

    `timeout` ends only this wait.
    """
    pending = list(futures)
    if strangers := [each for each in pending if not isinstance(each, Future)]:
        raise TypeError(f"{strangers[0]!r} is not a tensorferry.Future")
    deadline = time.monotonic() + seconds_or(timeout, math.inf)
    for future in pending:
        if not future._transfer.wait(max(0.0, deadline - time.monotonic())):
            count = sum(not each.done() for each in pending)
            raise DeadlineExceeded(
                f"{count} of {len(pending)} transfers are not done after {timeout} s; they go on"
            )
    return [future.wait() for future in pending]

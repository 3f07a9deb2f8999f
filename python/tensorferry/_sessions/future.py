"""`Future`: waits for a transfer, from a thread or from asyncio."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any, Literal, Protocol, TypeVar, overload

from .. import _core
from .._common import events
from .._common.arguments import Timeout, seconds_or
from .._errors import Cancelled, EndOfStream, Error, StillPending
from .completion import Completion, call_on_loop
from .coroutine import CoroutineUntilHashed

T = TypeVar("T")
Done = TypeVar("Done", bound=Completion[Any])


class Work(events.Posting, Protocol):
    """A `_core.Transfer`, or a call on a thread of background.py."""

    def done(self) -> bool: ...
    def cancel(self) -> None: ...
    def wait(self, seconds: float, /) -> bool: ...
    def value(self) -> Any: ...
    def take_back(self) -> None: ...


def _finish_dropped(transfer: _core.Transfer) -> None:
    try:
        transfer.conclude()
    except (Cancelled, EndOfStream):
        pass
    except Error as error:
        events.logger.warning("a transfer whose future was dropped failed: %s", error)


def _finish_unwanted(transfer: _core.Transfer) -> None:
    with contextlib.suppress(Error):
        transfer.conclude()


@functools.cache
def _waiter_type() -> Any:
    import asyncio

    class Waiter(asyncio.Future[None]):
        """Acts within `task.cancel()`. By the task's next turn, `out` may have been used again."""

        def __init__(self, on_cancel: Callable[[], None]) -> None:
            super().__init__()
            self._on_cancel = on_cancel

        def cancel(self, msg: Any = None) -> bool:
            self._on_cancel()
            return super().cancel(msg)

    return Waiter


class Future(CoroutineUntilHashed[T]):
    """The outcome of `isend`, `irecv`, `ifetch` and the like. It can be awaited.

    Its tensors are in use until it is done. If it is dropped before, the transfer goes on and keeps
    them alive, unless it is a receive without `out`, whose message is left for the next one.
    """

    __slots__ = ("_transfer",)

    def __init__(self, transfer: Work) -> None:
        self._transfer = transfer  # Which has been detached from its call.
        self._awaits = {}

    def done(self) -> bool:
        """Whether it has ended, well or not. Its tensors are then free."""
        return self._transfer.done()

    def cancel(self) -> None:  # type: ignore[override]
        """Asks it to end with `Cancelled`, without waiting. A finished one keeps its outcome."""
        self._transfer.cancel()

    def wait(self, timeout: Timeout = None) -> T:
        """Returns the result or raises the transfer's error, as often as asked.

        `timeout` and Ctrl-C end only this wait: the transfer goes on under its own timeout, and
        its tensors stay in use. `timeout` raises `StillPending`.
        """
        if timeout is not None and not self._transfer.wait(seconds_or(timeout, math.inf)):
            raise StillPending(f"not done after a wait of {timeout} s; the transfer goes on")
        value: T = self._transfer.value()
        return value

    def exception(self, timeout: Timeout = None) -> Exception | None:
        """Waits as `wait` does, and returns the error that it would raise, or None."""
        transfer = self._transfer
        # `asyncio.wait` asks, and that must not count as taking a receive's message.
        if isinstance(transfer, _core.Transfer) and not transfer.is_wanted() and transfer.ok():
            return None
        return super().exception(timeout)

    def __await__(self) -> Generator[Any, None, T]:
        """Cancelling the task that awaits cancels the transfer. A receive leaves its message."""
        import asyncio

        try:
            yield from self._until_done()
        except asyncio.CancelledError:
            yield from self._give_up()
            raise
        return self.wait()

    def _when_done(self, notify: Callable[[], None]) -> None:
        events.when_done(self._transfer, notify)

    def _until_done(self) -> Generator[Any, None, None]:
        import asyncio

        if self.done():
            return
        loop = asyncio.get_running_loop()
        waiter = _waiter_type()(self._transfer.take_back)
        self._when_done(
            functools.partial(call_on_loop, loop, lambda: waiter.done() or waiter.set_result(None))
        )
        yield from waiter

    def _give_up(self) -> Generator[Any, None, None]:
        self._transfer.take_back()
        yield from self._until_done_regardless()  # The task must not go on with tensors in use.

    def _until_done_regardless(self) -> Generator[Any, None, None]:
        import asyncio

        while not self.done():
            with contextlib.suppress(asyncio.CancelledError):
                yield from self._until_done()

    def _may_finish_here(self) -> bool:
        """Whether the thread that drops it may let go of its result."""
        return True

    def __del__(self) -> None:
        transfer = self._transfer
        if not isinstance(transfer, _core.Transfer) or transfer.seen():
            return
        if not transfer.is_wanted():
            transfer.take_back()
            if not transfer.done():
                events.clean_up_when_done(transfer, functools.partial(_finish_unwanted, transfer))
        elif transfer.done() and self._may_finish_here():
            _finish_dropped(transfer)
        else:
            events.clean_up_when_done(transfer, functools.partial(_finish_dropped, transfer))


def future_of(
    transfer: _core.Transfer,
    session: object,
    convert: Callable[[Any], T] | None = None,
    viewer: _core.Viewer | None = None,
    then: Callable[[], None] | None = None,
) -> Future[T]:
    """It keeps `session` alive, and releases `viewer`'s tensors once it is done.

    `then` completes a transfer that is OK, and `convert` makes the value from its result.
    """
    transfer.detach(session, viewer, convert, then)
    return Future(transfer)


@overload
def wait(
    futures: Iterable[Future[T]], timeout: Timeout = None, *, first: Literal[False] = False
) -> list[T]: ...


@overload
def wait(
    futures: Iterable[Done], timeout: Timeout = None, *, first: Literal[True]
) -> tuple[list[Done], list[Done]]: ...


def wait(futures: Iterable[Any], timeout: Timeout = None, *, first: bool = False) -> Any:
    """Waits until all are done. Returns their results, or raises the first one's error.

    With `first` it waits until any is done, well or not, and returns two lists in the given order:
    the futures that are done, and the others. `timeout` ends only this wait, with `StillPending`.
    """
    given = list(futures)
    if others := [each for each in given if not isinstance(each, Completion if first else Future)]:
        raise TypeError(f"{others[0]!r} is not a tensorferry.Future")
    limit = seconds_or(timeout, math.inf)
    if first:
        done, pending = _wait_for_any(given, limit)
        if done or not pending:
            return done, pending
    else:
        deadline = time.monotonic() + limit
        if all(each._transfer.wait(max(0.0, deadline - time.monotonic())) for each in given):
            return [future.wait() for future in given]
        pending = [each for each in given if not each.done()]
    raise StillPending(
        f"{len(pending)} of {len(given)} transfers are not done after {timeout} s; they go on"
    )


def _wait_for_any(futures: list[Done], seconds: float) -> tuple[list[Done], list[Done]]:
    if futures and not any(future.done() for future in futures):
        ended = threading.Event()
        try:
            for future in futures:
                future._listen(ended, ended.set)
            ended.wait(min(seconds, threading.TIMEOUT_MAX))
        finally:
            for future in futures:
                future._stop_listening(ended)
    done: list[Done] = []
    pending: list[Done] = []
    for future in futures:
        (done if future.done() else pending).append(future)
    return done, pending

"""`Future`: waits for a transfer, from a thread or from asyncio."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar

from .. import _core
from .._common import events
from .._common.arguments import Timeout, seconds_or
from .._errors import Cancelled, EndOfStream, Error, StillPending

T = TypeVar("T")


def _finish_dropped(transfer: _core.Transfer) -> None:
    try:
        transfer.conclude()
    except (Cancelled, EndOfStream):
        pass
    except Error as error:
        events.logger.warning("a transfer whose future was dropped failed: %s", error)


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


class Future(Generic[T]):
    """The outcome of `isend`, `irecv`, `ifetch` and the like. It can be awaited.

    Its tensors are in use until it is done. If it is dropped before, the transfer goes on and keeps
    them alive, unless it is a receive without `out`, whose message is left for the next one.
    """

    __slots__ = "_awaits", "_transfer"

    def __init__(self, transfer: _core.Transfer) -> None:
        self._transfer = transfer  # Which has been detached from its call.
        self._awaits: dict[object, Generator[Any, None, T]] = {}  # By task.

    def done(self) -> bool:
        """Whether it has ended, well or not. Its tensors are then free."""
        return self._transfer.done()

    def cancel(self) -> None:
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

    def __await__(self) -> Generator[Any, None, T]:
        """Cancelling the task that awaits cancels the transfer. A receive leaves its message."""
        import asyncio

        try:
            yield from self._until_done()
        except asyncio.CancelledError:
            yield from self._give_up()
            raise
        return self.wait()

    # These three make it a coroutine. Otherwise asyncio would wrap it in one, and a task that is
    # cancelled before its first step, as by `wait_for(future, 0)`, would never tell it.

    def send(self, _value: None) -> Any:
        return self._resume(self.__await__, next)

    def throw(self, error: Any, *_details: Any) -> Any:
        def unstarted() -> Generator[Any, None, T]:
            yield from self._give_up()
            raise error

        return self._resume(unstarted, lambda steps: steps.throw(error))

    def close(self) -> None:
        self._awaits.clear()

    def _resume(
        self,
        start: Callable[[], Generator[Any, None, T]],
        go_on: Callable[[Generator[Any, None, T]], Any],
    ) -> Any:
        import asyncio

        task = asyncio.current_task()
        if steps := self._awaits.pop(task, None):
            awaited = go_on(steps)
        else:
            awaited = next(steps := start())
        self._awaits[task] = steps
        return awaited

    def _until_done(self) -> Generator[Any, None, None]:
        import asyncio

        if self.done():
            return
        loop = asyncio.get_running_loop()
        waiter = _waiter_type()(self._transfer.take_back)

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(lambda: waiter.done() or waiter.set_result(None))

        events.when_done(self._transfer, wake)
        yield from waiter

    def _give_up(self) -> Generator[Any, None, None]:
        import asyncio

        self._transfer.take_back()
        while not self.done():  # The task must not go on while its tensors are in use.
            with contextlib.suppress(asyncio.CancelledError):
                yield from self._until_done()

    def __del__(self) -> None:
        transfer = self._transfer
        if transfer.seen():
            return
        if not transfer.is_wanted():
            transfer.take_back()
            if not transfer.done():
                events.when_done(transfer, lambda: None)
        elif transfer.done():
            _finish_dropped(transfer)
        else:
            events.when_done(transfer, functools.partial(_finish_dropped, transfer))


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


def wait(futures: Iterable[Future[T]], timeout: Timeout = None) -> list[T]:
    """Waits until all are done. Returns their results, or raises the first one's error.

    `timeout` ends only this wait, with `StillPending`.
    """
    pending = list(futures)
    if others := [each for each in pending if not isinstance(each, Future)]:
        raise TypeError(f"{others[0]!r} is not a tensorferry.Future")
    deadline = time.monotonic() + seconds_or(timeout, math.inf)
    for future in pending:
        if not future._transfer.wait(max(0.0, deadline - time.monotonic())):
            count = sum(not each.done() for each in pending)
            raise StillPending(
                f"{count} of {len(pending)} transfers are not done after {timeout} s; they go on"
            )
    return [future.wait() for future in pending]

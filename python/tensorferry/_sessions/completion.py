"""What `Future` and `Update` have in common with the standard library's futures."""

import contextlib
import contextvars
import functools
import itertools
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .._common import events
from .._common.arguments import Timeout
from .._errors import Cancelled, StillPending

T = TypeVar("T")
Own = TypeVar("Own", bound="Completion[Any]")

if TYPE_CHECKING:  # The stubs of `asyncio.wait` take only its own class, though the code does not.
    from asyncio import Future as _Base
else:
    _Base = Generic

_lock = threading.RLock()  # For all listeners. A signal handler may add one while it is held.


def running_loop() -> Any:
    """This thread's event loop, or None. Only programs that use asyncio pay for importing it."""
    with contextlib.suppress(KeyError, AttributeError, RuntimeError):
        return sys.modules["asyncio"].get_running_loop()
    return None


def call_on_loop(loop: Any, function: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(function)


def is_asked_by_old_wait() -> bool:
    """Python 3.10's `asyncio.wait` returns tasks in place of what `isfuture` does not know."""
    if sys.version_info >= (3, 11) or "asyncio" not in sys.modules:
        return False
    wait = sys.modules["asyncio"].wait.__code__
    callers = itertools.islice(traceback.walk_stack(sys._getframe()), 7)
    return any(frame.f_code is wait for frame, _ in callers)


class _Listeners:
    """Who waits to hear of one end. The library is asked once, however often they come and go."""

    def __init__(self) -> None:
        self.entries: list[tuple[object, Callable[[], None]]] = []
        self.asked = False

    def tell(self) -> None:
        with _lock:
            entries, self.entries, self.asked = self.entries, [], False
        for _, notify in entries:
            notify()


class Completion(_Base[T]):
    """A subclass has `done`, `wait` and `_when_done`."""

    __slots__ = ("_listeners",)
    _listeners: _Listeners  # Unset until needed, since most futures never have any.

    def done(self) -> bool:
        raise NotImplementedError

    def wait(self, timeout: Timeout = None) -> T:
        raise NotImplementedError

    def _when_done(self, notify: Callable[[], None]) -> None:
        """Has `events.when_done` call `notify`, without keeping this object alive."""
        raise NotImplementedError

    def result(self, timeout: Timeout = None) -> T:
        """The same as `wait`."""
        return self.wait(timeout)

    def exception(self, timeout: Timeout = None) -> Exception | None:
        """Waits as `wait` does, and returns the error that it would raise, or None."""
        try:
            self.wait(timeout)
        except StillPending:
            raise
        except Exception as error:
            return error
        return None

    def cancelled(self) -> bool:
        """Whether it has ended with `Cancelled`."""
        return self.done() and isinstance(self.exception(), Cancelled)

    def add_done_callback(self: Own, callback: Callable[[Own], object]) -> None:  # type: ignore[override]
        """Calls `callback(self)` once it is done, and keeps it alive until then.

        A callback that is added in an event loop runs in that loop, unless the loop has closed.
        Any other runs at once if this is done, and else on one thread that all such share. An
        exception from it is logged.
        """
        if not callable(callback):
            raise TypeError(f"the callback must be a function, not {callback!r}")
        call = functools.partial(contextvars.copy_context().run, callback, self)
        if loop := running_loop():
            self._listen(callback, functools.partial(call_on_loop, loop, call))
        elif self.done():
            events.run_callback(call)
        else:
            self._listen(callback, functools.partial(events.callback_queue().put, call))

    def remove_done_callback(self: Own, callback: Callable[[Own], object]) -> int:
        """Returns how often it was still to be called."""
        return self._stop_listening(callback)

    if sys.version_info < (3, 11):

        @property
        def _asyncio_future_blocking(self) -> bool | None:
            return False if is_asked_by_old_wait() else None

        @property
        def _loop(self) -> Any:
            return running_loop()

    def _listen(self, key: object, notify: Callable[[], None]) -> None:
        """`notify` may run on the event thread, so it must be quick."""
        if self.done():
            notify()
            return
        with _lock:
            if not hasattr(self, "_listeners"):
                self._listeners = _Listeners()
            listeners = self._listeners
            listeners.entries.append((key, notify))
            asked, listeners.asked = listeners.asked, True
        if not asked:
            self._when_done(listeners.tell)

    def _stop_listening(self, key: object) -> int:
        if not hasattr(self, "_listeners"):
            return 0
        with _lock:
            entries = self._listeners.entries
            self._listeners.entries = [entry for entry in entries if entry[0] != key]
            return len(entries) - len(self._listeners.entries)

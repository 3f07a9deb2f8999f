"""Gives blocking methods their `i` forms, and blocking iterators `async for`.

Each call has a thread of its own, so calls that wait for a frozen peer hold up no others.
"""

import atexit
import collections
import contextlib
import contextvars
import copy
import functools
import math
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

from .. import _core
from .._common import events
from .._errors import Cancelled, Error, ResourceExhausted
from .._tensors.thread_state import callers_gpu_state
from .future import Future

P = ParamSpec("P")
T = TypeVar("T")
Entered = TypeVar("Entered", bound="AsyncExit")

_EXIT_WAIT = 2  # Seconds that cancelled calls get to end, when the interpreter exits.
_running: set["_Call[Any]"] = set()


class _Call(Generic[T]):
    """To a `Future`, it is what a `_core.Transfer` is."""

    def __init__(self, name: str, undo: Callable[[T], object] | None) -> None:
        self._name = name
        self._undo = undo
        self._native = _core.BackgroundCall()
        self._lock = threading.RLock()  # The garbage collector may run anything under it.
        self._ended = threading.Event()
        self._tokens: list[int] = []
        self._results: list[T] = []  # One, or none.
        self._error: BaseException | None = None
        self._refused = False
        self._seen = False
        self._taken_back = False

    def start(self, function: Callable[[], T]) -> None:
        self._spawn(self._run, [function])
        try:
            self._native.await_under_way()
        except BaseException:  # Ctrl-C
            self.take_back()
            raise
        if isinstance(self._error, TypeError | ValueError) and self._refused:
            self.value()

    def done(self) -> bool:
        return self._ended.is_set()

    def cancel(self) -> None:
        self._native.cancel()

    def wait(self, seconds: float) -> bool:
        return self._ended.wait(min(seconds, threading.TIMEOUT_MAX))

    def value(self) -> T:
        while True:
            self.wait(math.inf)
            with self._lock:
                if not self.done():
                    continue
                self._seen = True
                if self._error is None:
                    return self._results[0]
                # A copy, or its traceback would keep the caller's frames in a cycle with this.
                raise copy.copy(self._error) if isinstance(self._error, Error) else self._error

    def take_back(self) -> None:
        """Cancels it. A result that nobody has seen is undone."""
        with self._lock:
            if not self._seen:
                self._seen = self._taken_back = True
                if self.done() and self._results and self._undo:
                    with contextlib.suppress(ResourceExhausted):  # The result then stays.
                        self._spawn(self._end)
                        self._ended.clear()
        self.cancel()

    def post_when_done(self, token: int) -> None:
        with self._lock:
            if self.done():
                _core.post_done(token)
            else:
                self._tokens.append(token)

    def __del__(self) -> None:
        if not self._seen and not isinstance(self._error, Cancelled | None):
            events.logger.warning(
                "%s failed, and its future was dropped: %s", self._name, self._error
            )

    def _spawn(self, target: Callable[..., None], *arguments: object) -> None:
        name = f"tensorferry-{self._name}"
        with events.starting_threads():
            threading.Thread(target=target, args=arguments, name=name, daemon=True).start()

    def _run(self, function: list[Callable[[], T]]) -> None:
        """It takes the function out of its list, to let go of the arguments before it is done."""
        _running.add(self)
        self._native.enter()
        try:
            self._results.append(function.pop()())
        except BaseException as error:
            self._refused = not self._native.is_under_way()
            self._error = error.with_traceback(None) if isinstance(error, Error) else error
        self._native.exit()
        self._end()

    def _end(self) -> None:
        while True:
            with self._lock:
                undo = self._undo if self._taken_back and self._results else None
                if undo is None:
                    self._ended.set()
                    while self._tokens:
                        _core.post_done(self._tokens.pop())
                    break
                self._error = Cancelled(f"the task that awaited {self._name} was cancelled")
            try:
                undo(self._results.pop())
            except Exception as error:
                events.logger.warning("cannot undo a cancelled %s: %s", self._name, error)
        _running.discard(self)


def in_background(
    name: str, function: Callable[[], T], undo: Callable[[T], object] | None = None
) -> Future[T]:
    """Runs `function` on a new thread. Cancelling the future cancels its native calls.

    It returns once `function` first gives up the GIL in a native call, so `function` must not wait
    in Python before that. A TypeError or ValueError until then is raised here.

    If a task that awaits the future is cancelled and the call succeeds all the same, `undo` gets
    the result, off the caller's thread and before the task goes on.
    """
    events.start()
    call = _Call(name, undo)
    call.start(functools.partial(contextvars.copy_context().run, function))
    return Future(call)


def nonblocking(
    method: Callable[P, T], undo: Callable[[T], object] | None = None
) -> Callable[P, Future[T]]:
    """The `i` form of a method, as in `ibarrier = nonblocking(barrier)`. See `in_background`.

    The method sees its caller's current GPU and CUDA streams.
    """
    name = f"i{method.__name__}"

    def start(*args: P.args, **kwargs: P.kwargs) -> Future[T]:
        gpu_state = callers_gpu_state(kwargs.get("stream"))

        def call() -> T:
            with gpu_state:
                return method(*args, **kwargs)

        return in_background(name, call, undo)

    functools.update_wrapper(start, method, assigned=["__module__"])
    start.__name__ = name
    start.__qualname__ = method.__qualname__.removesuffix(method.__name__) + name
    start.__doc__ = f"As `{method.__name__}`, without waiting: it returns a `Future`."
    return start


class AsyncExit:
    """For a context manager whose `__exit__` can wait: `async with` runs that off the loop."""

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None:
        raise NotImplementedError

    async def __aenter__(self: Entered) -> Entered:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await in_background("__aexit__", functools.partial(self.__exit__, *exception))


class BlockingIterator(Iterator[T], AsyncIterator[T]):
    """Works with `for` and `async for`. An item that comes as its task is cancelled is the next."""

    def __init__(self) -> None:
        self._taken: collections.deque[T] = collections.deque()

    def _next(self) -> T:
        """Waits for an item, or raises StopIteration."""
        raise NotImplementedError

    def __next__(self) -> T:
        return self._taken.popleft() if self._taken else self._next()

    async def __anext__(self) -> T:
        while not self._taken:
            if not await in_background("__anext__", self._take):
                raise StopAsyncIteration
        return self._taken.popleft()

    def _take(self) -> bool:
        try:
            self._taken.append(self._next())
        except StopIteration:
            return False
        return True


@atexit.register
def _cancel_at_exit() -> None:
    """A call that went on could be inside a library while that is torn down."""
    calls = list(_running)
    for call in calls:
        call.cancel()
    deadline = time.monotonic() + _EXIT_WAIT
    for call in calls:
        call.wait(max(0.0, deadline - time.monotonic()))


os.register_at_fork(after_in_child=_running.clear)

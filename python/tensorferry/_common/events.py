"""The event thread, which passes the library's logs and finished transfers on to Python."""

import atexit
import contextlib
import itertools
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Protocol

from .. import _core
from .._errors import FailedPrecondition, ResourceExhausted

logger = logging.getLogger("tensorferry")

_LEVELS = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR
_LEVELS_BY_NAME = {logging.getLevelName(level).lower(): level for level in _LEVELS}
_tokens = itertools.count()
_waiting: dict[int, tuple["Posting", Callable[[], None]]] = {}
_starting = threading.Lock()
_started_in: int | None = None
_level_from_variable = False
_queues: dict[str, queue.SimpleQueue[Callable[[], object]]] = {}  # By their threads' names.
_CLEANUP = "tensorferry-cleanup"
_exiting = False


class Posting(Protocol):
    def post_when_done(self, token: int, /) -> None: ...


def start() -> None:
    """Starts the event thread, once. Call it before making a master, worker or client."""
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise FailedPrecondition(
            "this process was forked after its parent had used Tensorferry, and gRPC does not "
            'survive that; start it with multiprocessing\'s "spawn" or "forkserver" method'
        )
    with _starting:
        if _started_in is None:
            wake_fd = _core.open_events()
            _apply_log_level()
            thread = threading.Thread(target=_run, args=[wake_fd], name="tensorferry", daemon=True)
            with starting_threads():
                thread.start()
            atexit.register(_deliver_at_exit)
            _started_in = os.getpid()


@contextlib.contextmanager
def starting_threads() -> Iterator[None]:
    """Turns Python's error for a thread that cannot start into ours."""
    try:
        yield
    except RuntimeError as error:
        raise ResourceExhausted(
            "cannot start a thread; raise `ulimit -u`, the container's pids.max or `ulimit -v`"
        ) from error


def _apply_log_level() -> None:
    """A level that the program has given the logger beats the variable."""
    global _level_from_variable
    level = _LEVELS_BY_NAME.get(os.environ.get("TENSORFERRY_LOG_LEVEL", "").lower())
    if level is not None and logger.level == logging.NOTSET:
        logger.setLevel(level)
        _level_from_variable = True


def _log(level: int, line: str) -> None:
    # Without handlers, logging would print only warnings and errors.
    if _level_from_variable and not logger.hasHandlers():
        if logger.isEnabledFor(level):
            with contextlib.suppress(OSError, ValueError, AttributeError):  # No standard error.
                sys.stderr.write(f"tensorferry: {logging.getLevelName(level).lower()}: {line}\n")
    else:
        logger.log(level, "%s", line)


def when_done(transfer: Posting, callback: Callable[[], None]) -> None:
    """Keeps both until the transfer is done, and then calls back from the events thread."""
    token = next(_tokens)
    _waiting[token] = transfer, callback
    transfer.post_when_done(token)


def clean_up_when_done(transfer: Posting, cleanup: Callable[[], None]) -> None:
    """For what lets go of a session or a publication, which can wait for the master."""

    def hand_over() -> None:
        try:
            if not _exiting:
                return _queue_of(_CLEANUP).put(cleanup)
        except ResourceExhausted:
            pass
        return cleanup()

    when_done(transfer, hand_over)


def callback_queue() -> queue.SimpleQueue[Callable[[], object]]:
    """For users' callbacks. They have a thread of their own, so a slow one delays no `await`."""
    return _queue_of("tensorferry-callbacks")


def _queue_of(thread: str) -> queue.SimpleQueue[Callable[[], object]]:
    with _starting:
        if thread not in _queues:
            calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
            with starting_threads():
                threading.Thread(
                    target=_run_callbacks, args=[calls], name=thread, daemon=True
                ).start()
            _queues[thread] = calls
        return _queues[thread]


def run_callback(callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception:
        logger.exception("a future's callback failed")


def _run_callbacks(callbacks: queue.SimpleQueue[Callable[[], object]]) -> None:
    while True:
        with contextlib.suppress(BaseException):  # Such as SystemExit: others' must still run.
            run_callback(callbacks.get())


def _run(wake_fd: int) -> None:
    while os.read(wake_fd, 8):  # Unlike eventfd_read, it goes on after a signal.
        _deliver()


def _deliver() -> None:
    tokens, lines = _core.take_events()
    for level, line in lines:
        _log(_LEVELS[level], line)
    for token in tokens:
        try:
            _waiting.pop(token)[1]()
        except Exception:
            logger.exception("a transfer's callback failed")


def _deliver_at_exit() -> None:
    global _exiting
    if _started_in != os.getpid():
        return
    _exiting = True
    with contextlib.suppress(KeyError, queue.Empty):
        while True:
            run_callback(_queues[_CLEANUP].get_nowait())
    _deliver()

"""Keeps a long-lived server in its session, whatever happens to the master."""

import atexit
import contextlib
import math
import threading
from collections.abc import Callable

from .._cluster.worker import Worker
from .._common.events import logger
from .._errors import Cancelled, DeadlineExceeded, Error
from .._sessions.session import Session

_RETRY = 0.5  # Seconds between attempts to join.


def has_stopped(worker: Worker) -> bool:
    try:
        return worker.wait(0)
    except Error:  # Its watchdog has stopped it.
        return True


class Membership:
    """Joins a session, and joins it again each time that it ends for this worker.

    A session ends when its master restarts without a state folder, or removes a worker that was
    only frozen. `on_join` gets each new session before `current` shows it, on another thread from
    the second time on. It owns the worker.
    """

    current: Session | None
    """None while it is between sessions."""

    def __init__(
        self, worker: Worker, name: str, on_join: Callable[[Session], None] = lambda _: None
    ) -> None:
        self.worker = worker
        self.current = None
        self._name = name
        self._on_join = on_join
        self._changed = threading.Condition()
        self._closed = threading.Event()
        try:
            self._join()
        except BaseException:
            worker.close()
            raise
        self._thread = threading.Thread(target=self._stay, name="tensorferry-rejoin", daemon=True)
        self._thread.start()
        atexit.register(self._closed.set)  # The exit stops the worker, which is no cause to rejoin.

    def wait(self, timeout: float) -> Session:
        """The current session, once there is one."""
        with self._changed:
            self._changed.wait_for(
                lambda: self.current or self._closed.is_set(), min(timeout, threading.TIMEOUT_MAX)
            )
            session = self.current
        if self._closed.is_set():
            raise Cancelled(f"{self.worker.name} has been closed")
        if session is None:
            raise DeadlineExceeded(
                f"{self.worker.name} has not joined the session {self._name!r} again within "
                f"{timeout} s; is its master running?"
            )
        return session

    def close(self) -> None:
        atexit.unregister(self._closed.set)
        self._closed.set()
        self.worker.close()
        self._thread.join()

    def _join(self) -> None:
        with contextlib.ExitStack() as on_failure:
            session = on_failure.enter_context(self.worker.join(self._name))
            self._changes = session.watch(timeout=math.inf)
            self._on_join(session)
            on_failure.pop_all()
        self._show(session)

    def _show(self, session: Session | None) -> None:
        with self._changed:
            self.current = session
            self._changed.notify_all()

    def _stay(self) -> None:
        while session := self.current:
            try:
                for _ in self._changes:
                    pass
            except Error as error:
                if not self._closed.is_set():
                    logger.warning("%s; %s joins it again", error, self.worker.name)
            self._show(None)
            session.leave()
            self._join_again()

    def _join_again(self) -> None:
        while not self._closed.is_set() and not has_stopped(self.worker):
            try:
                return self._join()
            except Error as error:
                if not self._closed.wait(_RETRY):
                    logger.warning("%s cannot join its session yet: %s", self.worker.name, error)

"""The one Python thread that the package runs. It passes on logs and finished transfers."""

import atexit
import itertools
import logging
import os
import threading
from collections.abc import Callable

from . import _core
from ._errors import Error

logger = logging.getLogger("tensorferry")

_LEVELS = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR
_tokens = itertools.count()
_waiting: dict[int, tuple[_core.Transfer, Callable[[], None]]] = {}
_starting = threading.Lock()
_started_in: int | None = None


def start() -> None:
    """Comes before any master, worker or client."""
    global _started_in
    if _started_in not in (None, os.getpid()):
        error = Error(
            "this process was forked after its parent had used Tensorferry, and gRPC does not "
            'survive that; start it with multiprocessing\'s "spawn" or "forkserver" method'
        )
        error.code = "FAILED_PRECONDITION"
        raise error
    with _starting:
        if _started_in is None:
            bell = _core.open_events()
            threading.Thread(target=_run, args=[bell], name="tensorferry", daemon=True).start()
            atexit.register(_deliver_at_exit)
            _started_in = os.getpid()


def when_done(transfer: _core.Transfer, callback: Callable[[], None]) -> None:
    """Keeps both until the transfer is done, and then calls back from the events thread."""
    token = next(_tokens)
    _waiting[token] = transfer, callback
    transfer.announce(token)


def _run(bell: int) -> None:
    while os.read(bell, 8):  # Unlike eventfd_read, it goes on after a signal.
        _deliver()


def _deliver() -> None:
    tokens, lines = _core.take_events()
    for level, line in lines:
        logger.log(_LEVELS[level], "%s", line)
    for token in tokens:
        try:
            _waiting.pop(token)[1]()
        except Exception:
            logger.exception("a transfer's callback failed")


def _deliver_at_exit() -> None:
    if _started_in == os.getpid():
        _deliver()

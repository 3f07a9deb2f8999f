"""A master inside a Python program."""

import weakref

from . import _core, _events
from ._arguments import Timeout, seconds_or, text


class Master:
    """Keeps track of workers and sessions, and never sees a tensor. It serves once it is made.

    Args:
        listen: Where to listen. Port 0 takes a free one.
        insecure: Allows listening beyond loopback, where anyone who can connect is trusted.
        heartbeat_interval: Seconds between a worker's heartbeats.
        heartbeat_misses: How many in a row a worker may miss before it is removed.
        session_lease: Seconds for which a session that nobody holds is kept.
    """

    address: str
    """With the bound port."""

    def __init__(
        self,
        listen: str = f"127.0.0.1:{_core.DEFAULT_PORT}",
        *,
        insecure: bool = False,
        heartbeat_interval: Timeout = 1,
        heartbeat_misses: int = 5,
        session_lease: Timeout = 60,
    ) -> None:
        _events.start()
        native = _core.start_master(
            text(listen, "listen"),
            insecure,
            seconds_or(heartbeat_interval, 1),
            heartbeat_misses,
            seconds_or(session_lease, 60),
        )
        self.address = native.address
        self._stop = weakref.finalize(self, native.stop)

    def __enter__(self) -> "Master":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorferry.Master at {self.address}>"

    def close(self) -> None:
        """Stops it. Transfers between connected workers go on. Repeatable."""
        self._stop()

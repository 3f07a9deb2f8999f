"""A master inside a Python program."""

import math
import os
import weakref

from .. import _core
from .._common import events
from .._common.arguments import Timeout, seconds, seconds_or
from .._common.credentials import FilePath, Tls, credentials
from .._sessions.background import nonblocking


class Master:
    """Keeps track of workers and sessions, and never sees a tensor. It serves once it is made.

    An argument that is left as None takes the TENSORFERRY_* variable of the `master` command's
    flag, if that is set.

    Args:
        listen: Where to listen; by default, 127.0.0.1:7420. Port 0 takes a free one.
        token: A secret that every caller must have. By default, from TENSORFERRY_TOKEN or the file
            that TENSORFERRY_TOKEN_FILE names.
        tls: Encrypts the control plane. By default, from TENSORFERRY_TLS_CA and the like.
        insecure: With neither a token nor mutual TLS, trusts the host's other users, and allows
            listening beyond loopback.
        heartbeat_interval: Seconds between a worker's heartbeats. By default, 1.
        heartbeat_misses: How many in a row a worker may miss before it is removed. By default, 5.
        session_lease: Seconds for which a session that nobody holds is kept. By default, 60.
        max_sessions: The most sessions at once. By default, 10,000.
        state_dir: A folder in which sessions, datasets and jobs outlive the master.
        watchdog: It stops once nobody has called it for this many seconds.
        metrics: Where to serve Prometheus's metrics: "HOST:PORT", or "HOST" for port 7421.
    """

    address: str
    """With the bound port."""
    metrics_address: str | None

    def __init__(
        self,
        listen: str | None = None,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        insecure: bool | None = None,
        heartbeat_interval: Timeout = None,
        heartbeat_misses: int | None = None,
        session_lease: Timeout = None,
        max_sessions: int | None = None,
        state_dir: FilePath | None = None,
        watchdog: Timeout = None,
        metrics: str | None = None,
    ) -> None:
        events.start()
        self._native = native = _core.start_master(
            {
                "listen": listen,
                "insecure": insecure,
                "heartbeat_interval": seconds(heartbeat_interval),
                "heartbeat_misses": heartbeat_misses,
                "session_lease": seconds(session_lease),
                "max_sessions": max_sessions,
                "state_dir": None if state_dir is None else os.fspath(state_dir),
                "watchdog": seconds(watchdog),
                "metrics": metrics,
            }
            | credentials(token, tls)
        )
        self.address = native.address
        self.metrics_address = native.metrics_address or None
        self._stop = weakref.finalize(self, native.stop)

    def __enter__(self) -> "Master":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorferry.Master at {self.address}>"

    def wait(self, timeout: Timeout = None) -> bool:
        """Whether it stopped within `timeout` (no limit by default). Its watchdog is an error."""
        return self._native.wait(seconds_or(timeout, math.inf))

    iwait = nonblocking(wait)

    def close(self) -> None:
        """Stops it. Transfers between connected workers go on. Repeatable."""
        self._stop()

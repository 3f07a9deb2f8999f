"""The master that rank 0 of a launch runs for the others."""

import contextlib
import os
import re
import time
from typing import Any

from .._errors import Error
from .client import Client
from .master import Master

_LINGER = 10  # Seconds for which the master waits for the other ranks to finish.


class EmbeddedMaster:
    def __init__(self, address: str, listen: str, metrics: str, security: dict[str, Any]) -> None:
        try:
            self._master = Master(listen, metrics=_host_of(metrics), **security)
        except Error as error:
            error.args = (f"{error}; if another launch has that port, set TENSORFERRY_LAUNCH_PORT",)
            raise
        self._address = address
        self._security = security
        self._process = os.getpid()

    def stop(self) -> None:
        self._master.close()

    def stop_after_workers(self) -> None:
        if os.getpid() != self._process:
            return
        with self._master, contextlib.suppress(Error):
            deadline = time.monotonic() + _LINGER
            with Client(self._address, timeout=1, **self._security) as client:
                while client.list_devices() and time.monotonic() < deadline:
                    time.sleep(0.02)


def _host_of(address: str) -> str:
    """Strips the port from a metrics address, since rank 0's worker takes that port."""
    if not address or (address.count(":") > 1 and "]:" not in address):
        return address
    host = re.sub(r"(^|:)\d+/?$", "", address.strip())
    return host or "127.0.0.1"

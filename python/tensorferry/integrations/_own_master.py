"""A master that an adapter runs for peers on any host, who learn of it through the framework."""

import ipaddress
import os
import secrets
import socket
from dataclasses import replace

from .._cluster.worker_options import WorkerOptions
from .._errors import InvalidArgument
from ._settings import Settings


class OwnMaster:
    """Listens for those who know this host as `hostname`, behind the user's or a random token."""

    address: str
    token: str | None
    """The random one, which peers must be told. None if the user has chosen credentials."""
    options: WorkerOptions
    """For a worker in this process."""

    def __init__(self, settings: Settings, hostname: str, port: int = 0) -> None:
        hostname = hostname.strip("[]")
        host = f"[{hostname}]" if ":" in hostname else hostname
        addresses = _resolve(hostname)
        loopback = any(each.is_loopback for each in addresses)
        private = loopback and hostname in ("localhost", *map(str, addresses))
        everywhere = "[::]" if any(each.version == 6 for each in addresses) else "0.0.0.0"

        self.token = None if settings.has_credentials() else secrets.token_hex(32)
        self.options = with_token(settings.options, self.token)
        listen = f"{host if private else everywhere}:{port}"
        self._master = replace(settings, options=self.options).start_master(listen)
        self.address = f"{host}:{self._master.address.rpartition(':')[2]}"

        # A host often knows its own name as 127.0.1.1, which a worker would then advertise.
        if loopback and not private:
            if not (self.options.get("listen") or os.environ.get("TENSORFERRY_BIND")):
                self.options["listen"] = f"{everywhere}:0"
            if not (self.options.get("advertise") or os.environ.get("TENSORFERRY_ADVERTISE")):
                self.options["advertise"] = f"{host}:%port%"

    def close(self) -> None:
        self._master.close()


def with_token(options: WorkerOptions, token: str | None) -> WorkerOptions:
    """A copy of the options, for a worker of a master that may have made a token."""
    options = options.copy()
    if token:
        options["token"] = token
    return options


def _resolve(hostname: str) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    try:
        found = socket.getaddrinfo(hostname, None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise InvalidArgument(
            f"cannot resolve {hostname!r} ({error}); set `hostname` to the name or address at "
            "which other hosts reach this one"
        ) from None
    return [ipaddress.ip_address(each[4][0]) for each in found]

"""Reads the settings that a framework passes on from its own configuration."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, cast

from .. import _core
from .._cluster.master import Master
from .._cluster.worker_options import WorkerOptions
from .._common.credentials import Tls
from .._errors import InvalidArgument

# `ops` takes functions, which a configuration cannot hold.
_WORKER_OPTIONS = frozenset(WorkerOptions.__annotations__) - {"ops"}


@dataclass(frozen=True)
class Settings:
    """Where the master is, and the options of the adapter's worker."""

    master: str | None
    """From the settings, or else TENSORFERRY_MASTER."""
    options: WorkerOptions

    @classmethod
    def read(cls, given: Mapping[str, Any], own: Collection[str] = ()) -> "Settings":
        """`own` names the settings that the adapter reads itself. Any others are refused."""
        known = {"master", *own, *_WORKER_OPTIONS}
        if unknown := sorted(set(given) - known):
            raise InvalidArgument(
                f"Tensorferry has no setting {unknown[0]!r}; it has "
                f"{', '.join(['master', *own])} and the options of tensorferry.Worker"
            )
        options = {name: value for name, value in given.items() if name in _WORKER_OPTIONS}
        if isinstance(options.get("tls"), Mapping):
            options["tls"] = Tls(**options["tls"])
        master = given.get("master") or _core.worker_defaults()["master"]
        return cls(master or None, cast(WorkerOptions, options))

    def has_credentials(self) -> bool:
        """Whether the user has said who may call: by a token, mutual TLS or `insecure`."""
        tls, insecure = self.options.get("tls"), self.options.get("insecure")
        mutual = os.environ.get("TENSORFERRY_TLS_MUTUAL", "").strip().lower()
        return bool(
            self.options.get("token")
            or os.environ.get("TENSORFERRY_TOKEN", "").strip()
            or os.environ.get("TENSORFERRY_TOKEN_FILE", "").strip()
            or (tls.mutual if tls else mutual not in ("", "0", "f", "false", "n", "no", "off"))
            or (_core.worker_defaults()["insecure"] if insecure is None else insecure)
        )

    def start_master(self, listen: str) -> Master:
        """A master that admits workers with these settings."""
        given = self.options
        return Master(
            listen, token=given.get("token"), tls=given.get("tls"), insecure=given.get("insecure")
        )

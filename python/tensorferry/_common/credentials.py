"""The token and TLS files that protect the control plane."""

import os
from dataclasses import KW_ONLY, astuple, dataclass

from .._errors import InvalidArgument

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. Give the master, its workers and its clients the same."""

    ca: FilePath = ""
    """Who signs the other ends' certificates. By default, the system's authorities."""
    cert: FilePath = ""
    """With its `key`. Masters and workers need one; a client only if `mutual`."""
    key: FilePath = ""
    _: KW_ONLY
    server_name: str = ""
    """The name that every server's certificate must have. By default, the host that is dialled."""
    mutual: bool = False
    """Whether callers must show a certificate from `ca`."""


def credentials(token: str | bytes | None, tls: Tls | None) -> dict[str, object]:
    """As the native calls take them. What is None comes from the environment."""
    options: dict[str, object] = {}
    if token is not None:
        try:
            options["token"] = (token.encode() if isinstance(token, str) else token).decode()
        except (AttributeError, UnicodeError):  # Their messages would show it.
            raise InvalidArgument("the token must be text") from None
        if not token:
            raise InvalidArgument("the token is empty; None takes it from the environment")
    if tls is not None:
        if not isinstance(tls, Tls):
            raise TypeError(f"tls must be a tensorferry.Tls, not a {type(tls).__name__}")
        if not any(astuple(tls)):
            raise InvalidArgument("an empty Tls would not turn TLS on: give `ca` or `server_name`")
        options |= {
            "tls_ca": os.fspath(tls.ca or ""),
            "tls_cert": os.fspath(tls.cert or ""),
            "tls_key": os.fspath(tls.key or ""),
            "tls_server_name": tls.server_name or "",
            "tls_mutual": bool(tls.mutual),
        }
    return options

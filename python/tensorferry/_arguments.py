"""Checks and converts the arguments that many calls share."""

import json
import operator
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from ._errors import InvalidArgument

Timeout = float | timedelta | None
DEFAULT_TIMEOUT = 600.0

# Bytes travel as they are, which is what C++ sends and expects. Anything else is marked.
_MARK = b"\0ferry:"
_JSON = _MARK + b"json:"
_BYTES = _MARK + b"bytes:"


def seconds(timeout: Timeout) -> float | None:
    if timeout is None:
        return None
    number = timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout)
    if not number >= 0:
        raise InvalidArgument(f"a time must be 0 or more seconds, or math.inf, not {timeout!r}")
    return number


def seconds_or(timeout: Timeout, default: float) -> float:
    number = seconds(timeout)
    return default if number is None else number


def strings(one_or_more: str | Iterable[str]) -> list[str]:
    return [one_or_more] if isinstance(one_or_more, str) else list(one_or_more)


def text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, not {value!r}")
    return value


def whole(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be a whole number, not {value!r}") from None


def encode_meta(meta: object) -> bytes:
    if isinstance(meta, bytes | bytearray | memoryview):
        raw = bytes(meta)
        return raw if raw and not raw.startswith(_MARK) else _BYTES + raw
    try:
        return _JSON + json.dumps(meta, separators=(",", ":")).encode()
    except TypeError as error:
        raise TypeError(f"meta must be bytes, or what JSON can hold: {error}") from None


def decode_meta(raw: bytes) -> Any:
    if raw.startswith(_JSON):
        return json.loads(raw[len(_JSON) :])
    return raw.removeprefix(_BYTES) if raw else None

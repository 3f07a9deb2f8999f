"""Checks and converts the arguments that many calls share."""

import array
import contextlib
import json
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from .. import _core
from .._errors import InvalidArgument

Timeout = float | timedelta | None
Cluster = Mapping[str, str | Sequence[str]]
Function = Callable[..., Any]
Attr = bool | int | float | str | list[int]

# The extension checks these for its own calls too.
seconds, text, whole, int64 = _core.seconds, _core.text, _core.whole, _core.int64

# A `meta` of bytes travels as it is, which is what C++ sends and expects. Any other gets a prefix.
_MARK = b"\0ferry:"
_JSON = _MARK + b"json:"
_BYTES = _MARK + b"bytes:"


def seconds_or(timeout: Timeout, default: float) -> float:
    number = seconds(timeout)
    return default if number is None else number


def clamped(value: Any, what: str) -> int:
    """A count that fits the extension's `int`. The library refuses one that is out of its range."""
    return max(0, min(whole(value, what), 1 << 30))


def strings(one_or_more: str | Iterable[str]) -> list[str]:
    return [one_or_more] if isinstance(one_or_more, str) else list(one_or_more)


def shape_of(shape: Any) -> tuple[int, ...]:
    try:
        extents = [shape] if isinstance(shape, str | bytes) else list(shape)
    except TypeError:
        extents = [shape]
    dims = tuple(int64(extent, "each of shape") for extent in extents)
    if any(extent < 0 for extent in dims):
        raise InvalidArgument(f"a shape cannot have a negative extent, as {dims} has")
    return dims


def argument(value: Any, what: str) -> Attr:
    """A node's attr, or an argument of a source or sink."""
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if type(value).__name__.startswith("bool"):
        return bool(value)
    if isinstance(value, numbers.Real):
        return int64(value, what) if isinstance(value, numbers.Integral) else float(value)
    with contextlib.suppress(TypeError):
        if not isinstance(value, bytes | Mapping):
            return [int64(each, what) for each in value]
    raise TypeError(f"{what} must be a bool, number, str or list of whole numbers, not {value!r}")


def device_name(device: object, workers_own: str) -> str:
    if isinstance(device, int):
        return f"cuda:{device}"
    if str(device) != "cuda":
        return str(device)
    torch = sys.modules.get("torch")
    if workers_own == "cpu" and torch and torch.cuda.is_initialized():
        return f"cuda:{torch.cuda.current_device()}"
    return "cuda" if workers_own == "cpu" else workers_own


def block_index(blocks: Any, what: str) -> bytes:
    """From any sequence of whole numbers, such as an array or a tensor, to their int64s."""
    # A long list takes more time to build than a GPU needs for its blocks.
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if numpy and torch and type(blocks) is torch.Tensor and blocks.dtype in (torch.int, torch.long):
        blocks = blocks.numpy(force=True)
    if numpy and type(blocks) is numpy.ndarray and blocks.ndim == 1 and blocks.dtype.kind == "i":
        return bytes(blocks.astype("=i8", copy=False).tobytes())
    try:
        listed = blocks.tolist() if hasattr(blocks, "tolist") else list(blocks)
        if listed and type(listed[0]).__name__.startswith("bool"):
            raise TypeError("it is a mask")
        return array.array("q", listed).tobytes()
    except (TypeError, OverflowError) as error:
        raise TypeError(f"{what} must be a sequence of block numbers: {error}") from None


def session_options(
    filters: str | Iterable[str],
    cluster: Cluster | None,
    isolated: bool,
    fail_fast: bool,
    lease: Timeout,
) -> dict[str, object]:
    if not isinstance(cluster, Mapping | None):
        raise TypeError(f"cluster must be like {{'ps/0': '10.0.0.5:7001'}}, not {cluster!r}")
    tasks: dict[str, str] = {}
    for name, holders in (cluster or {}).items():
        if not isinstance(holders, Iterable):
            raise TypeError(f"the cluster must give {name} addresses or names, not {holders!r}")
        each = (
            {name: holders}
            if isinstance(holders, str)
            else {f"{name}/{task}": holder for task, holder in enumerate(holders)}
        )
        if twice := each.keys() & tasks.keys():
            raise InvalidArgument(f"the cluster names {min(twice)} twice")
        tasks |= each
    if cluster is not None and not tasks:
        raise InvalidArgument("the cluster has no workers")
    return {
        "filters": strings(filters),
        "cluster": tasks,
        "isolated": isolated,
        "fail_fast": fail_fast,
        "lease": seconds(lease),
    }


def encode_meta(meta: object) -> bytes:
    if isinstance(meta, bytes | bytearray | memoryview):
        raw = bytes(meta)
        return raw if raw and not raw.startswith(_MARK) else _BYTES + raw
    try:
        return _JSON + json.dumps(meta, separators=(",", ":"), ensure_ascii=False).encode(
            errors="backslashreplace"  # Which gives a lone surrogate JSON's own escape.
        )
    except TypeError as error:
        raise TypeError(f"meta must be bytes, or what JSON can hold: {error}") from None


def decode_meta(raw: bytes) -> Any:
    if raw.startswith(_JSON):
        return json.loads(raw[len(_JSON) :])
    return raw.removeprefix(_BYTES) if raw else None

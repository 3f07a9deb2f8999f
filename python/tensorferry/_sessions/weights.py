"""The part of a session that publishes and fetches versions."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload
from weakref import WeakKeyDictionary

from .. import _core
from .._common.arguments import (
    Timeout,
    decode_meta,
    device_name,
    encode_meta,
    int64,
    seconds,
    text,
    whole,
)
from .._errors import InvalidArgument
from .._tensors.modules import destination_of, tensors_of
from .._tensors.results import to_python
from .._tensors.shards import ShardView, local_tensors, view_shards
from .._tensors.views import Viewer, dtype_code, one_for_each_stream
from .future import Future, future_of
from .publication import Fetched, Publication
from .tensor_stream import TensorStream, VersionInfo, version_info
from .update import Update

if TYPE_CHECKING:
    import torch

Tensors: TypeAlias = "Mapping[str, Any] | torch.nn.Module"


_DRAIN = 5.0  # Seconds that readers get, as the library gives them when a fetch overwrites.


def _count(value: Any, what: str) -> int:
    return max(0, min(whole(value, what), 1 << 30))


def _version(value: int | None) -> int | None:
    return None if value is None else int64(value, "version")


def _size(value: Any, what: str) -> int:
    size = int64(value, what)
    if size < 0:
        raise InvalidArgument(f"{what} must not be negative")
    return size


def _fetched_of(out: Any, outcome: Any) -> Fetched:
    version, run, meta, received, allocated, _ = outcome
    fetched = Fetched(out or {key: to_python(tensor) for key, tensor in allocated.items()})
    fetched.version, fetched.run, fetched.meta = version, run, decode_meta(meta)
    fetched.bytes_received = received
    return fetched


class Weights:
    """`Session`'s methods for publications."""

    def __init__(self, native: _core.Session, device: str) -> None:
        self._native = native
        self._device = device
        # They last even if their callers drop them.
        self._publications: dict[_core.Publication, str | None] = {}  # Named if published here.
        # What each module serves. If its state dict holds copies, no later fetch overwrites those.
        self._served_by_module: WeakKeyDictionary[Any, dict[str, _core.Publication]] = (
            WeakKeyDictionary()
        )

    def publish(
        self,
        name: str,
        tensors: Tensors,
        *,
        version: int = 0,
        publishers: int = 1,
        meta: Any = None,
        copy: bool = True,
        dtype: Any = None,
        device: Any = None,
        keep: int | None = 2,
        delta: bool = True,
        skip_non_tensors: bool = False,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Publication:
        """Offers this worker's part of a version. The tensors may change as soon as it returns.

        tensors: A `torch.nn.Module`, or a dict whose values are whole tensors, DTensors, `Shard`s
            or lists of them. Those that are None are left out.
        publishers: The version is visible once that many workers have published it.
        meta: As for `send`, up to 4 KiB.
        copy: With False there is no snapshot: readers read the tensors where they lie, which must
            stay unchanged until the publication is retired.
        dtype: What the snapshot casts float16, bfloat16, float32 and float64 tensors to:
            one of those, or a signed float8 dtype. No scale is applied.
        device: Where the snapshot is. By default in host memory, or with `allow_staging=False` on
            each tensor's GPU.
        keep: How many versions of `name` this worker holds, or None for all. It retires earlier
            ones, whose fetches under way get at least 10 s.
        delta: With False it keeps no history of changes, so readers get whole bytes.
        skip_non_tensors: Leaves out values that are no tensors, rather than refusing them.
        """
        named = tensors_of(tensors)
        # Publishing waits until nobody reads these retired ones, so they can then be forgotten.
        drained = [
            each for each, of in list(self._publications.items()) if of == name and each.retired
        ]
        with Viewer(stream, writes=False, lasts=not copy) as viewer:
            native = _core.publish(
                self._native,
                text(name, "name"),
                view_shards(named, viewer, skip_non_tensors),
                int64(version, "version"),
                _count(publishers, "publishers"),
                b"" if meta is None else encode_meta(meta),
                seconds(timeout),
                viewer.stream,
                bool(copy),
                None if dtype is None else dtype_code(dtype),
                "" if device is None else self._name_of(device),
                None if keep is None else _count(keep, "keep"),
                bool(delta),
            )
            self._publications[native] = name
            if copy:
                viewer.release()
                viewer.await_copies()
        self._forget(drained)
        return Publication(native, self, name, dict(named), meta)

    def wait_version(self, name: str, *, after: int | None = None, timeout: Timeout = None) -> int:
        """Waits until a version above `after` is visible, and returns the highest.

        Once after the publishers have restarted, it returns their new run's whatever `after` is.
        """
        after = None if after is None else int64(after, "after")
        return _core.wait_version(self._native, text(name, "name"), after, seconds(timeout))

    @overload
    def fetch(
        self,
        name: str,
        *,
        version: int | None = None,
        out: "Tensors | None" = None,
        cast: bool = False,
        serve: Literal[False] = False,
        delta: bool = True,
        device: Any = None,
        skip_non_tensors: bool = False,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Fetched: ...

    @overload
    def fetch(
        self,
        name: str,
        *,
        version: int | None = None,
        out: "Tensors | None" = None,
        cast: bool = False,
        serve: Literal[True],
        delta: bool = True,
        device: Any = None,
        skip_non_tensors: bool = False,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Publication: ...

    def fetch(
        self,
        name: str,
        *,
        version: int | None = None,
        out: "Tensors | None" = None,
        cast: bool = False,
        serve: bool = False,
        delta: bool = True,
        device: Any = None,
        skip_non_tensors: bool = False,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Fetched | Publication:
        """Gets exactly one version: that one, or the latest. It waits for one still to come.

        out: A module or a dict to fill, by published name, as for `publish`. Without it every
            tensor is allocated whole, on `device` or in host memory.
        cast: Lets float16, bfloat16, float32, float64 and the float8 dtypes be fetched as one
            another. No scale is applied.
        serve: Lets others fetch from this worker, and returns that publication. A later fetch into
            the same memory retires it.
        delta: If an earlier fetch filled `out`, only the changes move where that is quicker.
        """
        tensors, then = destination_of(out)
        with Viewer(stream, writes=True, blocks=not serve) as viewer:
            shards = None if out is None else view_shards(tensors, viewer, skip_non_tensors)
            transfer = self._fetch(
                name, version, shards, cast, serve, delta, device, timeout, viewer
            )
            outcome = transfer.finish()
        if then:
            then()
        return self._fetched(name, tensors, out if then else None, outcome)

    def ifetch(
        self,
        name: str,
        *,
        version: int | None = None,
        out: "Tensors | None" = None,
        cast: bool = False,
        serve: bool = False,
        delta: bool = True,
        device: Any = None,
        skip_non_tensors: bool = False,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Future[Any]:
        """As `fetch`, without waiting."""
        tensors, then = destination_of(out)
        with Viewer(stream, writes=True) as viewer:
            shards = None if out is None else view_shards(tensors, viewer, skip_non_tensors)
            transfer = self._fetch(
                name, version, shards, cast, serve, delta, device, timeout, viewer
            )
            convert = functools.partial(self._fetched, name, tensors, out if then else None)
            return future_of(transfer, self, convert, None if serve else viewer, then=then)

    def prefetch(
        self,
        name: str,
        *,
        out: Tensors,
        version: int | None = None,
        cast: bool = False,
        staging_limit: int = 4 << 30,
        skip_non_tensors: bool = False,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Update:
        """Receives and checks a version in the background. `out` changes only in `apply`.

        It takes a delta wherever there is one, and retires what `out` serves.

        staging_limit: The most bytes of host memory for parts that have no delta.
        """
        if out is None:
            raise TypeError("prefetch needs `out`")
        tensors, then = destination_of(out)
        served = self._served_by_module.get(out, {}).get(name) if then else None

        def finish() -> None:
            if then:
                then()
            if served and not served.retired:  # It serves copies, which the prefetch did not see.
                self._forget([served])

        with Viewer(stream, writes=True) as viewer:
            transfer = _core.prefetch(
                self._native,
                text(name, "name"),
                view_shards(tensors, viewer, skip_non_tensors),
                _version(version),
                bool(cast),
                _size(staging_limit, "staging_limit"),
                seconds(timeout),
                viewer.stream,
            )
            on_streams = one_for_each_stream(local_tensors(tensors))
            result = functools.partial(_fetched_of, tensors)
            return Update(future_of(transfer, self), viewer, on_streams, finish, result)

    def inspect(
        self, name: str, version: int | None = None, *, timeout: Timeout = None
    ) -> VersionInfo:
        """The names, shapes and dtypes of the version that `fetch` would get."""
        return version_info(
            _core.inspect(self._native, text(name, "name"), _version(version), seconds(timeout))
        )

    def stream(
        self,
        name: str,
        version: int | None = None,
        *,
        device: Any = None,
        buffer_size: int = 256 << 20,
        timeout: Timeout = None,
    ) -> TensorStream:
        """Waits for a version as `fetch` does, and returns an iterator of its named tensors.

        buffer_size: How many bytes it reads ahead. A larger tensor comes alone.
        timeout: For the version, and then for each part.
        """
        native = _core.stream(
            self._native,
            text(name, "name"),
            _version(version),
            "" if device is None else self._name_of(device),
            _size(buffer_size, "buffer_size"),
            seconds(timeout),
        )
        return TensorStream(native, self)

    def _fetch(
        self,
        name: str,
        version: int | None,
        shards: list[ShardView] | None,
        cast: bool,
        serve: bool,
        delta: bool,
        device: Any,
        timeout: Timeout,
        viewer: Viewer,
    ) -> _core.Transfer:
        return _core.fetch(
            self._native,
            text(name, "name"),
            shards,
            _version(version),
            bool(cast),
            bool(serve),
            bool(delta),
            "" if device is None else self._name_of(device),
            seconds(timeout),
            viewer.stream,
        )

    def _fetched(self, name: str, out: Any, module: Any, outcome: Any) -> Fetched | Publication:
        """`module` is the one whose state dict `out` is, if any."""
        fetched, native = _fetched_of(out, outcome), outcome[-1]
        # Forgets what this worker served from memory that a fetch has since overwritten.
        self._forget(
            [each for each, of in list(self._publications.items()) if of is None and each.retired]
        )
        if module is not None:
            served = self._served_by_module.setdefault(module, {})
            earlier = served.get(name)
            held = fetched.run, fetched.version
            if earlier and (native or (earlier.run, earlier.version) != held):
                earlier.retire(_DRAIN)
                self._forget([earlier])
            if native is not None:
                served[name] = native
        if native is None:
            return fetched
        self._publications[native] = None
        return Publication(native, self, name, fetched, fetched.meta)

    def _forget(self, publications: list[_core.Publication]) -> None:
        for publication in publications:
            publication.retire(0)
            self._publications.pop(publication, None)

    def _name_of(self, device: object) -> str:
        return device_name(device, self._device)

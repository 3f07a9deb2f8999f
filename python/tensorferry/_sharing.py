"""The part of a session that lets peers read tensors where they lie."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, overload

from . import _core
from ._arguments import Timeout, decode_meta, device_name, encode_meta, seconds, text, whole
from ._future import Future, finish
from ._pool import Pool, name_layers
from ._publication import Fetched, Publication
from ._remote_pool import RemotePool
from ._results import to_python
from ._shards import view_shards
from ._views import Viewer, one_for_each_stream

Tensors = Mapping[str, Any]


class Sharing:
    """`Session`'s methods for publications and pools."""

    def __init__(self, native: _core.Session, device: str) -> None:
        self._native = native
        self._device = device
        # They last even if their callers drop them.
        self._publications: set[_core.Publication] = set()
        self._pools: set[_core.Pool] = set()

    def publish(
        self,
        name: str,
        tensors: Tensors,
        *,
        version: int = 0,
        publishers: int = 1,
        meta: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Publication:
        """Offers this worker's part of a version, without copying it.

        Each value of `tensors` is a whole tensor, a DTensor, a `Shard` or a list of them. The
        version is visible once `publishers` workers have published it. `meta` is as for `send`, up
        to 4 KiB.
        """
        viewer = Viewer(stream, writes=False, lasts=True)
        shards = view_shards(tensors, viewer)
        native = _core.publish(
            self._native,
            text(name, "name"),
            shards,
            whole(version, "version"),
            whole(publishers, "publishers"),
            b"" if meta is None else encode_meta(meta),
            seconds(timeout),
            viewer.stream,
        )
        return self._keep(native, name, dict(tensors), meta)

    def wait_version(self, name: str, *, after: int | None = None, timeout: Timeout = None) -> int:
        """Waits until a version above `after` is visible, and returns the highest."""
        after = None if after is None else whole(after, "after")
        return _core.wait_version(self._native, text(name, "name"), after, seconds(timeout))

    @overload
    def fetch(
        self,
        name: str,
        *,
        version: int | None = None,
        out: Tensors | None = None,
        cast: bool = False,
        serve: Literal[False] = False,
        device: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Fetched: ...

    @overload
    def fetch(
        self,
        name: str,
        *,
        version: int | None = None,
        out: Tensors | None = None,
        cast: bool = False,
        serve: Literal[True],
        device: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Publication: ...

    def fetch(
        self,
        name: str,
        *,
        version: int | None = None,
        out: Tensors | None = None,
        cast: bool = False,
        serve: bool = False,
        device: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Fetched | Publication:
        """Gets exactly one version: that one, or the highest. It waits for one still to come.

        out: What to fill, by published name, with values as for `publish`. Without it every tensor
            is allocated whole, on `device` or in host memory.
        cast: Lets float16, bfloat16, float32 and float64 be fetched as one another.
        serve: Lets others fetch from this worker, and returns that publication. A later fetch into
            the same memory retires it.
        """
        outcome = finish(self._fetch(name, version, out, cast, serve, device, timeout, stream))
        return self._fetched(name, out, outcome)

    def ifetch(
        self,
        name: str,
        *,
        version: int | None = None,
        out: Tensors | None = None,
        cast: bool = False,
        serve: bool = False,
        device: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Future[Any]:
        """As `fetch`, without waiting."""
        transfer = self._fetch(name, version, out, cast, serve, device, timeout, stream)
        return Future(transfer, self, functools.partial(self._fetched, name, out))

    def expose(
        self,
        name: str,
        layers: Any,
        *,
        block_dim: int = 0,
        writable: bool = False,
        require_lease: bool = False,
        stream: Any = None,
    ) -> Pool:
        """Lets members read blocks of a tensor, or of a list or dict of them, without copying it.

        `block_dim` is the dimension that counts blocks. With `require_lease`, peers reach blocks
        only with a ticket.
        """
        viewer = Viewer(stream, writes=writable, lasts=True)
        named = name_layers(layers)
        views = viewer.view_dict(named)
        native = _core.expose(
            self._native,
            text(name, "name"),
            views,
            whole(block_dim, "block_dim"),
            bool(writable),
            bool(require_lease),
            viewer.stream,
        )
        self._pools.add(native)
        return Pool(native, name, one_for_each_stream(named.values()), self._close_pool)

    def open(self, name: str, owner: str, *, timeout: Timeout = None) -> RemotePool:
        """Waits until the worker `owner` has exposed that pool."""
        native = _core.open(
            self._native, text(name, "name"), text(owner, "owner"), seconds(timeout)
        )
        return RemotePool(native, self, name)

    def _fetch(
        self,
        name: str,
        version: int | None,
        out: Tensors | None,
        cast: bool,
        serve: bool,
        device: Any,
        timeout: Timeout,
        stream: Any,
    ) -> _core.Transfer:
        viewer = Viewer(stream, writes=True)
        shards = None if out is None else view_shards(out, viewer)
        return _core.fetch(
            self._native,
            text(name, "name"),
            shards,
            None if version is None else whole(version, "version"),
            bool(cast),
            bool(serve),
            "" if device is None else self._name_of(device),
            seconds(timeout),
            viewer.stream,
        )

    def _fetched(self, name: str, out: Tensors | None, outcome: Any) -> Fetched | Publication:
        version, meta, allocated, publication = outcome
        fetched = Fetched(out or {key: to_python(tensor) for key, tensor in allocated.items()})
        fetched.version, fetched.meta = version, decode_meta(meta)
        if publication is None:
            return fetched
        return self._keep(publication, name, fetched, fetched.meta)

    def _keep(self, native: _core.Publication, name: str, tensors: Any, meta: Any) -> Publication:
        self._publications -= {each for each in list(self._publications) if each.retired}
        self._publications.add(native)
        return Publication(native, self, name, tensors, meta)

    def _close_pool(self, pool: _core.Pool) -> None:
        pool.close()
        self._pools.discard(pool)

    def _stop_sharing(self) -> None:
        for pool in list(self._pools):
            self._close_pool(pool)
        for publication in list(self._publications):
            publication.retire(0)
            self._publications.discard(publication)

    def _name_of(self, device: object) -> str:
        return device_name(device, self._device)

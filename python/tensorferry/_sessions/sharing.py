"""The part of a session that lets peers read tensors where they lie."""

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
from .._tensors.modules import destination_of, tensors_of
from .._tensors.results import to_python
from .._tensors.shards import ShardView, view_shards
from .._tensors.views import Viewer, dtype_code, one_for_each_stream
from .future import Future, future_of
from .pool import Pool, name_layers
from .publication import Fetched, Publication
from .remote_pool import RemotePool

if TYPE_CHECKING:
    import torch

Tensors: TypeAlias = "Mapping[str, Any] | torch.nn.Module"


_DRAIN = 5.0  # Seconds that readers get, as the library gives them when a fetch overwrites.


def _count(value: Any, what: str) -> int:
    return max(0, min(whole(value, what), 1 << 30))


class Sharing:
    """`Session`'s methods for publications and pools."""

    def __init__(self, native: _core.Session, device: str) -> None:
        self._native = native
        self._device = device
        # They last even if their callers drop them.
        self._publications: dict[_core.Publication, str | None] = {}  # Named if published here.
        self._pools: set[_core.Pool] = set()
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
        """
        tensors, then = destination_of(out)
        with Viewer(stream, writes=True, blocks=not serve) as viewer:
            shards = None if out is None else view_shards(tensors, viewer, skip_non_tensors)
            transfer = self._fetch(name, version, shards, cast, serve, device, timeout, viewer)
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
        device: Any = None,
        skip_non_tensors: bool = False,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Future[Any]:
        """As `fetch`, without waiting."""
        tensors, then = destination_of(out)
        with Viewer(stream, writes=True) as viewer:
            shards = None if out is None else view_shards(tensors, viewer, skip_non_tensors)
            transfer = self._fetch(name, version, shards, cast, serve, device, timeout, viewer)
            convert = functools.partial(self._fetched, name, tensors, out if then else None)
            return future_of(transfer, self, convert, None if serve else viewer, then=then)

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
        named = name_layers(layers)
        with Viewer(stream, writes=writable, follows=True) as viewer:
            native = _core.expose(
                self._native,
                text(name, "name"),
                viewer.view_dict(named),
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
        shards: list[ShardView] | None,
        cast: bool,
        serve: bool,
        device: Any,
        timeout: Timeout,
        viewer: Viewer,
    ) -> _core.Transfer:
        return _core.fetch(
            self._native,
            text(name, "name"),
            shards,
            None if version is None else int64(version, "version"),
            bool(cast),
            bool(serve),
            "" if device is None else self._name_of(device),
            seconds(timeout),
            viewer.stream,
        )

    def _fetched(self, name: str, out: Any, module: Any, outcome: Any) -> Fetched | Publication:
        """`module` is the one whose state dict `out` is, if any."""
        version, run, meta, allocated, native = outcome
        fetched = Fetched(out or {key: to_python(tensor) for key, tensor in allocated.items()})
        fetched.version, fetched.run, fetched.meta = version, run, decode_meta(meta)
        # Forgets what this worker served from memory that a fetch has since overwritten.
        self._forget(
            [each for each, of in list(self._publications.items()) if of is None and each.retired]
        )
        if module is not None:
            served = self._served_by_module.setdefault(module, {})
            earlier = served.get(name)
            if earlier and (native or (earlier.run, earlier.version) != (run, version)):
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

    def _close_pool(self, pool: _core.Pool) -> None:
        pool.close()
        self._pools.discard(pool)

    def _stop_sharing(self) -> None:
        for pool in list(self._pools):
            self._close_pool(pool)
        self._forget(list(self._publications))

    def _name_of(self, device: object) -> str:
        return device_name(device, self._device)

"""The side of paged memory that reads and writes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .. import _core
from .._common.arguments import Timeout, block_index, encode_meta, seconds, text, whole
from .._errors import InvalidArgument
from .._tensors.views import Viewer, one_for_each_stream, stream_of
from .future import Future, future_of

Index = Iterable[int] | None
Slices = Mapping[int, slice | range | tuple[int, int]] | None


@dataclass(frozen=True)
class Layer:
    """One of a pool's tensors."""

    dtype: str
    shape: tuple[int, ...]


def _options(
    release: bool, notice: str | None, meta: Any, timeout: Timeout, stream: int
) -> _core.BlockOptions:
    raw = b"" if meta is None else encode_meta(meta)
    name = "" if notice is None else text(notice, "notice")
    return _core.BlockOptions(bool(release), name, raw, seconds(timeout), stream)


class PreparedTransfer:
    """A read or write that is checked and laid out once. It keeps its tensors alive."""

    def __init__(self, native: _core.PreparedTransfer, session: object, sample: list[Any]) -> None:
        self._native = native
        self._session = session
        self._sample = sample

    def run(
        self,
        *,
        release: bool = True,
        notice: str | None = None,
        meta: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> None:
        """As `RemotePool.read` or `write`. To run again on one ticket, pass `release=False`."""
        self._start(release, notice, meta, timeout, stream).finish()

    def irun(
        self,
        *,
        release: bool = True,
        notice: str | None = None,
        meta: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Future[None]:
        """As `run`, without waiting."""
        transfer = self._start(release, notice, meta, timeout, stream)
        return future_of(transfer, self._session)

    def _start(
        self, release: bool, notice: str | None, meta: Any, timeout: Timeout, stream: Any
    ) -> _core.Transfer:
        handle = stream_of(self._sample, stream)
        return self._native.run(_options(release, notice, meta, timeout, handle))


class RemotePool:
    """Another worker's pool, from `Session.open`. Any thread may use it.

    Once the pool is closed or its owner replaced, every use raises `Aborted`.
    """

    name: str
    layers: dict[str, Layer]
    """A list's are named "0", "1" and so on, and a lone tensor's is ""."""
    block_dim: int

    def __init__(self, native: _core.RemotePool, session: object, name: str) -> None:
        self._native = native
        self._session = session
        self.name = name
        self.layers = {layer: Layer(dtype, shape) for layer, dtype, shape in native.layers()}
        self.block_dim = native.block_dim

    def __repr__(self) -> str:
        return f"<tensorferry.RemotePool {self.name!r}>"

    def read(
        self,
        out: Any,
        *,
        ticket: str | None = None,
        index: Index = None,
        out_index: Index = None,
        slices: Slices = None,
        release: bool = True,
        notice: str | None = None,
        meta: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Any:
        """Copies the owner's blocks into those of `out`, across its layers, and returns `out`.

        out: A tensor, a list of one for each layer, or a dict of any of the layers.
        ticket: A lease's, whose blocks are read unless `index` picks some of them.
        index: The owner's blocks.
        out_index: Where each goes. By default the first blocks of `out`; for a whole lease, all.
        slices: Narrows the owner's blocks, as in `{2: slice(4, 8)}` for heads 4 to 7.
        release: Whether success releases the ticket.
        notice: Success sends the owner a message of this name, with `meta`.
        """
        with Viewer(stream, writes=True, blocks=True) as viewer:
            blocks, views = self._lay_out(out, ticket, index, out_index, slices, viewer)
            options = _options(release, notice, meta, timeout, viewer.stream)
            self._native.move(False, blocks, views, options).finish()
            return out

    def iread(
        self,
        out: Any,
        *,
        ticket: str | None = None,
        index: Index = None,
        out_index: Index = None,
        slices: Slices = None,
        release: bool = True,
        notice: str | None = None,
        meta: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Future[Any]:
        """As `read`, without waiting."""
        with Viewer(stream, writes=True) as viewer:
            blocks, views = self._lay_out(out, ticket, index, out_index, slices, viewer)
            options = _options(release, notice, meta, timeout, viewer.stream)
            return future_of(
                self._native.move(False, blocks, views, options),
                self._session,
                lambda _: out,
                viewer,
            )

    def write(
        self,
        value: Any,
        *,
        ticket: str | None = None,
        index: Index = None,
        value_index: Index = None,
        slices: Slices = None,
        release: bool = True,
        notice: str | None = None,
        meta: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> None:
        """The mirror of `read`. It returns once the bytes are in the owner's memory."""
        with Viewer(stream, writes=False, blocks=True) as viewer:
            blocks, views = self._lay_out(value, ticket, index, value_index, slices, viewer)
            options = _options(release, notice, meta, timeout, viewer.stream)
            self._native.move(True, blocks, views, options).finish()

    def iwrite(
        self,
        value: Any,
        *,
        ticket: str | None = None,
        index: Index = None,
        value_index: Index = None,
        slices: Slices = None,
        release: bool = True,
        notice: str | None = None,
        meta: Any = None,
        timeout: Timeout = None,
        stream: Any = None,
    ) -> Future[None]:
        """As `write`, without waiting."""
        with Viewer(stream, writes=False) as viewer:
            blocks, views = self._lay_out(value, ticket, index, value_index, slices, viewer)
            options = _options(release, notice, meta, timeout, viewer.stream)
            return future_of(
                self._native.move(True, blocks, views, options), self._session, None, viewer
            )

    def prepare_read(
        self,
        out: Any,
        *,
        ticket: str | None = None,
        index: Index = None,
        out_index: Index = None,
        slices: Slices = None,
    ) -> PreparedTransfer:
        """Checks and lays out a `read`, to be run any number of times."""
        return self._prepare(False, out, ticket, index, out_index, slices)

    def prepare_write(
        self,
        value: Any,
        *,
        ticket: str | None = None,
        index: Index = None,
        value_index: Index = None,
        slices: Slices = None,
    ) -> PreparedTransfer:
        """Checks and lays out a `write`, to be run any number of times."""
        return self._prepare(True, value, ticket, index, value_index, slices)

    def claim(self, ticket: str, *, timeout: Timeout = None) -> None:
        """Keeps the lease renewed until this worker releases it or leaves the session."""
        self._native.claim(text(ticket, "ticket"), seconds(timeout)).finish()

    def iclaim(self, ticket: str, *, timeout: Timeout = None) -> Future[None]:
        """As `claim`, without waiting. The lease is renewed even if the future is dropped."""
        transfer = self._native.claim(text(ticket, "ticket"), seconds(timeout))
        return future_of(transfer, self._session)

    def release(self, ticket: str, *, timeout: Timeout = None) -> None:
        """Gives back a lease that will not be read. It may have ended, or be yet to be made."""
        self._native.release(text(ticket, "ticket"), seconds(timeout)).finish()

    def irelease(self, ticket: str, *, timeout: Timeout = None) -> Future[None]:
        """As `release`, without waiting. It also undoes an `iclaim` that is not done yet."""
        transfer = self._native.release(text(ticket, "ticket"), seconds(timeout))
        return future_of(transfer, self._session)

    def _prepare(
        self,
        writes: bool,
        local: Any,
        ticket: str | None,
        index: Index,
        local_index: Index,
        slices: Slices,
    ) -> PreparedTransfer:
        with Viewer(None, writes=not writes, follows=True) as viewer:
            blocks, views = self._lay_out(local, ticket, index, local_index, slices, viewer)
            sample = one_for_each_stream(self._name_layers(local).values())
            return PreparedTransfer(
                self._native.prepare(writes, blocks, views), self._session, sample
            )

    def _name_layers(self, local: Any) -> Mapping[str, Any]:
        if isinstance(local, Mapping):
            return local
        tensors = local if isinstance(local, list | tuple) else [local]
        if len(tensors) != len(self.layers):
            raise InvalidArgument(
                f"the pool {self.name!r} has {len(self.layers)} layers, not {len(tensors)}; "
                "a dict can name some of them"
            )
        return dict(zip(self.layers, tensors, strict=True))

    def _lay_out(
        self,
        local: Any,
        ticket: str | None,
        index: Index,
        local_index: Index,
        slices: Slices,
        viewer: Viewer,
    ) -> tuple[_core.Blocks, dict[str, _core.View]]:
        if ticket == "":
            raise InvalidArgument("the ticket is empty")
        if not isinstance(slices, Mapping | None):
            raise TypeError(f"slices must be like {{2: slice(4, 8)}}, not {slices!r}")
        views = viewer.view_dict(self._name_layers(local))
        shapes = [self.layers[name].shape for name in views if name in self.layers]
        blocks = _core.Blocks(
            "" if ticket is None else text(ticket, "ticket"),
            None if index is None else block_index(index, "index"),
            None if local_index is None else block_index(local_index, "the caller's index"),
            [_bounds(dim, span, shapes) for dim, span in (slices or {}).items()],
        )
        return blocks, views


def _bounds(dim: int, span: Any, shapes: list[tuple[int, ...]]) -> tuple[int, int, int]:
    dim = whole(dim, "a slice's dimension")
    if isinstance(span, tuple | list) and len(span) == 2:
        span = slice(*span)
    if not isinstance(span, slice | range) or span.step not in (None, 1):
        raise TypeError(f"a slice must be like slice(4, 8), without a step, not {span!r}")
    extents = {shape[dim] for shape in shapes if -len(shape) <= dim < len(shape)}

    def place(bound: int | None) -> int:
        if bound is not None and whole(bound, "a slice's bound") >= 0:
            return bound
        if len(extents) > 1:
            raise InvalidArgument(f"the layers differ in dimension {dim}, so {span} is ambiguous")
        return max(extents, default=0) + (bound or 0)

    return dim, place(span.start or 0), place(span.stop)

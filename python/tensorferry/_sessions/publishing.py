"""The part of a session that publishes versions, and holds its publications."""

from typing import Any, NamedTuple

from .. import _core
from .._common.arguments import (
    Timeout,
    clamped,
    device_name,
    encode_meta,
    int64,
    seconds_or,
    text,
)
from .._errors import ResourceExhausted
from .._tensors.published import take_apart
from .._tensors.shards import view_shards
from .._tensors.streams import LEGACY_STREAM, PER_THREAD_STREAM
from .._tensors.views import Viewer, dtype_code
from .background import in_background
from .completion import running_loop
from .future import Future
from .publication import Publication


class _Options(NamedTuple):
    version: int
    publishers: int
    dtype: int | None
    device: str
    keep: int | None
    delta: bool
    timeout: float


class _Publish:
    """One call. Its caller's thread makes it, which views the tensors and fixes its order."""

    def __init__(
        self,
        session: "Publishing",
        name: str,
        value: Any,
        meta: Any,
        copy: bool,
        skip_non_tensors: bool,
        stream: Any,
        options: _Options,
    ) -> None:
        self._session, self._name, self._copy, self._options = (
            session,
            text(name, "name"),
            bool(copy),
            options,
        )
        self._meta = meta
        self._encoded_meta = b"" if meta is None else encode_meta(meta)
        self._tensors, self._structure = take_apart(value, skip_non_tensors)
        with Viewer(stream, writes=False, lasts=not copy) as self._viewer:
            self._shards = view_shards(self._tensors, self._viewer, skip_non_tensors)
            self.stream = self._viewer.stream
            self._place = session._publish_queue.join(self._name)

    def run(self) -> Publication:
        """Any thread may call it."""
        session, options = self._session, self._options
        try:
            native = _core.publish(
                session._native,
                self._place,
                self._shards,
                options.version,
                options.publishers,
                self._encoded_meta,
                options.timeout,
                self.stream,
                self._copy,
                options.dtype,
                options.device,
                options.keep,
                options.delta,
                self._structure,
            )
        except BaseException:
            self.abandon()
            raise
        session._publications.add(native)
        if self._copy:
            self._viewer.release()
            self._viewer.await_copies()
        session._forget_drained()
        return Publication(native, session, self._name, dict(self._tensors), self._meta)

    def abandon(self) -> None:
        self._place.leave()
        self._viewer.release()


class Publishing:
    """`Session`'s methods for publishers."""

    _worker: Any

    def __init__(self, native: _core.Session, device: str) -> None:
        self._native = native
        self._device = device
        self._publications: set[_core.Publication] = set()  # Even if their callers drop them.
        self._publish_queue = _core.PublishQueue()

    def publish(
        self,
        name: str,
        tensors: Any,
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
            or lists of them. Those that are None are left out. Or any nested value, as for `send`,
            with such leaves.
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
        skip_non_tensors: Leaves out values that are no tensors, so that readers get a flat dict.
        """
        options = self._options(version, publishers, dtype, device, keep, delta, timeout)
        return _Publish(self, name, tensors, meta, copy, skip_non_tensors, stream, options).run()

    def ipublish(
        self,
        name: str,
        tensors: Any,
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
    ) -> Future[Publication]:
        """As `publish`, without waiting. The tensors must not change until the future is done.

        Plain values are taken at once. The publishes of a name take effect in the order of their
        calls. Cancelling the task that awaits it leaves the version unpublished or retired.
        """
        options = self._options(version, publishers, dtype, device, keep, delta, timeout)
        call = _Publish(self, name, tensors, meta, copy, skip_non_tensors, stream, options)
        if call.stream == PER_THREAD_STREAM:  # Another thread's differs, but this waits for all.
            call.stream = LEGACY_STREAM
        try:
            return in_background(
                "ipublish", call.run, undo=lambda publication: publication.retire(0)
            )
        except ResourceExhausted:
            call.abandon()
            raise

    def _options(
        self,
        version: int,
        publishers: int,
        dtype: Any,
        device: Any,
        keep: int | None,
        delta: bool,
        timeout: Timeout,
    ) -> _Options:
        return _Options(
            int64(version, "version"),
            clamped(publishers, "publishers"),
            None if dtype is None else dtype_code(dtype),
            self._name_of(device),
            None if keep is None else clamped(keep, "keep"),
            bool(delta),
            seconds_or(timeout, self._worker._timeout),
        )

    def _forget(self, publications: list[_core.Publication], drain: float = 0) -> None:
        for publication in publications:
            publication.retire(drain)
            self._publications.discard(publication)

    def _forget_off_loop(self, publications: list[_core.Publication], drain: float = 0) -> None:
        """Retiring waits for readers and the master, which an event loop's thread must not."""
        if publications and running_loop():
            in_background("retire", lambda: self._forget(publications, drain))
        else:
            self._forget(publications, drain)

    def _forget_drained(self) -> None:
        """Lets go of what newer versions have displaced, or later fetches have overwritten."""
        self._forget_off_loop([each for each in list(self._publications) if each.drained])

    def _name_of(self, device: object) -> str:
        return "" if device is None else device_name(device, self._device)

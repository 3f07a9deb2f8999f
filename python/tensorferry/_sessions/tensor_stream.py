"""What `inspect` and `stream` return."""

from typing import Any, NamedTuple

from .. import _core
from .._common.arguments import decode_meta
from .._tensors.published import assemble
from .._tensors.results import to_python
from .._tensors.views import DTYPES
from .background import AsyncExit, BlockingIterator


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    """Of the whole tensor."""
    dtype: str
    """Such as "bfloat16"."""


class VersionInfo(dict[str, TensorInfo]):
    """What one version has, by name. The tensors of a nested value are named by their paths."""

    version: int
    run: int
    meta: Any
    _structures: list[bytes]

    @property
    def value(self) -> Any:
        """What `fetch` would return, plain values included, with a `TensorInfo` for each tensor."""
        return assemble(self, self._structures)


def version_info(native: _core.VersionInfo) -> VersionInfo:
    info = VersionInfo(
        (name, TensorInfo(shape, DTYPES[code])) for name, shape, code in native.tensors
    )
    info.version, info.run, info.meta = native.version, native.run, decode_meta(native.meta)
    info._structures = native.structures
    return info


class TensorStream(BlockingIterator[tuple[str, Any]], AsyncExit):
    """Yields each name of one version with its whole tensor, in the order of publishing.

    It holds the version until its last tensor is taken, or until it is closed or dropped.
    """

    version: int
    run: int
    meta: Any

    def __init__(self, native: _core.TensorStream, session: object) -> None:
        super().__init__()
        self._native = native
        self._session = session  # Dropping that would end it.
        self._closed = False
        info = native.info
        self.version, self.run, self.meta = info.version, info.run, decode_meta(info.meta)

    def __enter__(self) -> "TensorStream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def value(self) -> Any:
        """As `VersionInfo.value`: the plain values of a nested version are here."""
        return version_info(self._native.info).value

    def _next(self) -> tuple[str, Any]:
        item = None if self._closed else self._native.next()
        if item is None:
            raise StopIteration
        return item[0], to_python(item[1])

    def close(self) -> None:
        """Unless every tensor has been taken, this worker does not count in `wait_fetched`."""
        self._closed = True
        self._taken.clear()
        self._native.close()

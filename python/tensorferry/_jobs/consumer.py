"""A job's elements as an iterator."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from .. import _core
from .elements import Element, element_value


class Consumer:
    """Yields its share of a job's elements, from `Worker.consume`. Dropping it closes it.

    It ends once no task is left for it, and raises `Aborted` if the job ends without success. After
    `DeadlineExceeded` it can go on.
    """

    epochs: int
    """The job's."""

    def __init__(
        self,
        native: _core.Consumer,
        worker: object,
        convert: Callable[[_core.Tensor], Any],
        timeout: float,
    ) -> None:
        self._native = native
        self._worker = worker  # Dropping that would stop it.
        self._convert = convert
        self._timeout = timeout
        self._close = weakref.finalize(self, native.close)
        self.epochs = native.epochs

    def __enter__(self) -> "Consumer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> "Consumer":
        return self

    def __next__(self) -> Any:
        row = self._native.next(self._timeout)
        if row is None:
            raise StopIteration
        return element_value(row[0], self._convert)

    def elements(self) -> Iterator[Element]:
        """The same values, each with its epoch, task and index."""
        return iter(self._next_element, None)  # Unlike a generator, it can go on after a timeout.

    def _next_element(self) -> Element | None:
        row = self._native.next(self._timeout)
        return row and Element(element_value(row[0], self._convert), *row[1:])

    def close(self) -> None:
        """Gives what it has not yielded to the other consumers. Repeatable."""
        self._close()

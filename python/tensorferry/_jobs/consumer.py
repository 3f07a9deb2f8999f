"""A job's elements as an iterator."""

import contextlib
import functools
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from .. import _core
from .._errors import DeadlineExceeded
from .._sessions.background import AsyncExit, in_background, nonblocking
from .elements import Element, element_value


class Consumer(AsyncExit):
    """Yields its share of a job's elements, from `Worker.consume`. Dropping it closes it.

    It ends once no task is left for it, and raises `Aborted` if the job ends without success. After
    `DeadlineExceeded` it can go on. It works with `for` and `async for`.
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

    def __aiter__(self) -> "Consumer":
        return self

    async def __anext__(self) -> Any:
        return (await anext(self.elements())).value

    def elements(self) -> "_Elements":
        """The same values, each with its epoch, task and index."""
        return _Elements(self)

    def close(self) -> None:
        """Gives what it has not yielded to the other consumers. Repeatable."""
        self._close()

    iclose = nonblocking(close)

    def _next_element(self, timeout: float) -> Element | None:
        row = self._native.next(timeout)
        return row and Element(element_value(row[0], self._convert), *row[1:])

    async def _await_element(self) -> Element | None:
        """Only the loop's thread takes one, so a cancelled task leaves none in between."""
        import asyncio

        await asyncio.sleep(0)  # Other tasks get a turn even if elements are always ready.
        while True:
            with contextlib.suppress(DeadlineExceeded):
                return self._next_element(0)
            await in_background("__anext__", functools.partial(self._native.wait, self._timeout))


class _Elements(Iterator[Element], AsyncIterator[Element]):
    """Unlike a generator, it can go on after a timeout."""

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer

    def __next__(self) -> Element:
        if (element := self._consumer._next_element(self._consumer._timeout)) is None:
            raise StopIteration
        return element

    async def __anext__(self) -> Element:
        if (element := await self._consumer._await_element()) is None:
            raise StopAsyncIteration
        return element

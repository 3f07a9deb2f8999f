"""Lets one object be a coroutine to `asyncio.create_task`, and a future to `asyncio.wait`.

A `Future` has to be a coroutine. Otherwise asyncio would wrap it in one, and a task that is
cancelled before its first step, as by `wait_for(future, 0)`, would never tell it.

But `asyncio.wait` refuses coroutines, and remembers the answer for each class. It puts its
arguments in a set first, so hashing moves the object to a twin class that is no coroutine.
`gather` and `as_completed` hash too. They then call `ensure_future`, whose first question moves it
back until its task has begun.
"""

import functools
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from .completion import Completion, is_asked_by_old_wait

T = TypeVar("T")


class CoroutineUntilHashed(Completion[T]):
    """A subclass has `__await__` and `_give_up`, and sets `_awaits` to a dict."""

    __slots__ = "_awaits", "_hashed"
    _awaits: dict[object, Generator[Any, None, T]]  # By task.

    def __await__(self) -> Generator[Any, None, T]:
        raise NotImplementedError

    def _give_up(self) -> Generator[Any, None, None]:
        raise NotImplementedError

    def __hash__(self) -> int:
        self._hashed = True
        original: Any = type(self)
        self.__class__ = _twin_of(original)
        return object.__hash__(self)

    def send(self, _value: None) -> Any:
        return self._resume(self.__await__, next)

    def throw(self, error: Any, *_details: Any) -> Any:
        def unstarted() -> Generator[Any, None, T]:
            yield from self._give_up()
            raise error

        return self._resume(unstarted, lambda steps: steps.throw(error))

    def close(self) -> None:
        self._awaits.clear()

    def _resume(
        self,
        start: Callable[[], Generator[Any, None, T]],
        go_on: Callable[[Generator[Any, None, T]], Any],
    ) -> Any:
        import asyncio

        task = asyncio.current_task()
        if steps := self._awaits.pop(task, None):
            awaited = go_on(steps)
        else:
            if hasattr(self, "_hashed"):
                hash(self)  # It may still be in a set, which would not hash it again.
            awaited = next(steps := start())
        self._awaits[task] = steps
        return awaited


@functools.cache
def _twin_of(original: Any) -> Any:
    def is_asyncio_future(self: Any) -> bool | None:
        if is_asked_by_old_wait():
            return False
        self.__class__ = original
        return None

    members = {
        "__slots__": (),
        "__hash__": object.__hash__,
        "__module__": original.__module__,
        "close": None,  # Which `collections.abc.Coroutine` takes for absent.
        "_asyncio_future_blocking": property(is_asyncio_future),
    }
    return type(original.__name__, (original,), members)

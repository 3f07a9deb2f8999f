"""Runs transfers of several stages on the engine's own thread, without ever waiting."""

from collections.abc import Generator, Sequence
from typing import Any, TypeVar

from ..._sessions.future import Future

T = TypeVar("T")
Task = Generator[Sequence[Future[Any]], None, T]
"""It yields the futures that must be done before it goes on; none means the next poll."""


class Tasks:
    def __init__(self) -> None:
        self._waiting: list[tuple[Task[None], list[Future[Any]]]] = []

    def start(self, task: Task[None]) -> None:
        if (futures := next(task, None)) is not None:
            self._waiting.append((task, list(futures)))

    def poll(self) -> None:
        waiting, self._waiting = self._waiting, []
        for task, futures in waiting:
            while futures and futures[-1].done():
                futures.pop()
            if futures:
                self._waiting.append((task, futures))
            else:
                self.start(task)

"""Datasets and their tasks."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._common.arguments import argument, int64, text, whole
from .._errors import InvalidArgument


@dataclass(frozen=True)
class Task:
    """A piece of a dataset: a file, a range of indices, or a range within a file."""

    name: str = ""
    start: int = 0
    stop: int | None = None
    index: int = field(default=0, compare=False)
    """This and `epoch` are set when a source gets it. It is its place in the dataset."""
    epoch: int = field(default=0, compare=False)


TaskLike = Task | str | os.PathLike[str] | range
TaskRow = tuple[bytes, int, int | None]  # Name, start and stop, as `_core` takes a task.


@dataclass(frozen=True)
class Dataset:
    tasks: list[Task]
    source: str
    args: dict[str, Any]


@dataclass(frozen=True)
class DatasetInfo:
    name: str
    tasks: int
    source: str
    args: dict[str, Any]


def ranges(count: int, size: int) -> list[range]:
    """Cuts the indices below `count` into tasks of `size`. The last may be shorter."""
    if whole(count, "count") < 0 or whole(size, "size") < 1:
        raise InvalidArgument("count must be 0 or more, and size 1 or more")
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def _row(task: TaskLike) -> TaskRow:
    if isinstance(task, str | os.PathLike):
        return os.fsencode(task), 0, None
    if isinstance(task, range) and task.step != 1:
        raise InvalidArgument(f"a task's range must have a step of 1, unlike {task!r}")
    if not isinstance(task, Task | range):
        raise TypeError(f"a task must be a path, a range or a Task, not {task!r}")
    name = b"" if isinstance(task, range) else os.fsencode(task.name)
    return name, int64(task.start, "start"), None if task.stop is None else int64(task.stop, "stop")


def task_rows(tasks: TaskLike | Iterable[TaskLike]) -> list[TaskRow]:
    if isinstance(tasks, range):
        raise TypeError("tasks must be a list; use tensorferry.ranges(count, size) to make one")
    if isinstance(tasks, Task | str | os.PathLike):
        return [_row(tasks)]
    return [_row(task) for task in tasks]


def task_of(row: TaskRow, index: int, epoch: int = 0) -> Task:
    return Task(os.fsdecode(row[0]), row[1], row[2], index, epoch)


def op_name(op: object, what: str) -> str:
    """Of a name, an `Op` or a function."""
    return text(getattr(op, "name", getattr(op, "__name__", op)), what)


def op_arguments(args: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(args, Mapping | None):
        raise TypeError(f"args must be like {{'batch': 32}}, not {args!r}")
    return {
        text(name, "an argument's name"): argument(value, f"the argument {name!r}")
        for name, value in (args or {}).items()
    }

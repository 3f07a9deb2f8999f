"""A client's calls to the data service."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from .. import _core
from .._common.arguments import Function, Timeout, seconds, strings, text, whole
from .._sessions.background import nonblocking
from .datasets import (
    Dataset,
    DatasetInfo,
    TaskLike,
    op_arguments,
    op_name,
    task_of,
    task_rows,
)

# The plain fields of a JobInfo, and those of each WorkerHistory and SkippedTask.
_JobRow = tuple[
    tuple[str, str, str, str, str, str, int, int, int, int, int, int, float, list[str]],
    list[tuple[str, int, int, int, float]],
    list[tuple[int, int, str, str]],
]


@dataclass(frozen=True)
class Output:
    """Where a batch job's elements go."""

    dataset: str
    """Made once the whole job has succeeded, with a task for each file."""
    folder: str | os.PathLike[str]
    _: KW_ONLY
    sink: str | Function = "safetensors"
    sink_args: Mapping[str, Any] | None = None
    source: str | Function = "safetensors"
    """This and `source_args` are the new dataset's."""
    source_args: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class WorkerHistory:
    name: str
    assigned: int
    finished: int
    failed: int
    seconds: float
    """That its ended tasks took, waiting for consumers included."""


@dataclass(frozen=True)
class SkippedTask:
    task: int
    """Its place in the dataset."""
    epoch: int
    description: str
    error: str


@dataclass(frozen=True)
class JobInfo:
    name: str
    dataset: str
    output: str
    """A batch job's dataset."""
    state: str
    """One of running, succeeded, failed, cancelled and collected."""
    error: str
    waiting_for: str
    """What holds it up, if anything."""
    epochs: int
    tasks: int
    """This and the next three count over all epochs."""
    running: int
    finished: int
    skipped: int
    elements: int
    """Of the finished tasks."""
    seconds: float
    consumers: list[str]
    workers: list[WorkerHistory]
    skipped_tasks: list[SkippedTask]
    """The first 1,000."""


def job_name(job: str | JobInfo) -> str:
    return job.name if isinstance(job, JobInfo) else text(job, "job")


def _info(row: _JobRow) -> JobInfo:
    plain, workers, skipped = row
    return JobInfo(
        *plain, [WorkerHistory(*each) for each in workers], [SkippedTask(*each) for each in skipped]
    )


class JobCalls:
    """`Client`'s methods for datasets and jobs."""

    @property
    def _native(self) -> _core.Client:
        raise NotImplementedError

    def create_dataset(
        self,
        name: str,
        tasks: TaskLike | Iterable[TaskLike],
        source: str | Function | None = None,
        args: Mapping[str, Any] | None = None,
        *,
        timeout: Timeout = None,
    ) -> None:
        """Names a list of tasks: paths, ranges or `Task`s. Repeatable with the same contents.

        Only the name of `source` is sent: workers must have it. By default, each task is a
        .safetensors or .npy file, or a folder of them, and the `args` are `batch`, the rows in an
        element, and `drop_last`.
        """
        _core.create_dataset(
            self._native,
            text(name, "name"),
            task_rows(tasks),
            "" if source is None else op_name(source, "source"),
            op_arguments(args),
            seconds(timeout),
        )

    def read_dataset(self, name: str, *, timeout: Timeout = None) -> Dataset:
        rows, source, args = _core.read_dataset(self._native, text(name, "name"), seconds(timeout))
        return Dataset([task_of(row, index) for index, row in enumerate(rows)], source, args)

    def list_datasets(self, *, timeout: Timeout = None) -> list[DatasetInfo]:
        return [DatasetInfo(*row) for row in _core.list_datasets(self._native, seconds(timeout))]

    def delete_dataset(self, name: str, *, timeout: Timeout = None) -> None:
        """Deletes no file. It fails while a running job reads the dataset."""
        _core.delete_dataset(self._native, text(name, "name"), seconds(timeout))

    def submit_job(
        self,
        dataset: str,
        *,
        name: str | None = None,
        epochs: int = 1,
        shuffle_seed: int | None = None,
        skip_failed: bool = False,
        filters: str | Iterable[str] = (),
        min_consumers: int = 1,
        tasks_per_worker: int = 1,
        stall_timeout: Timeout = 300,
        lease: Timeout = 600,
        output: Output | None = None,
        timeout: Timeout = None,
    ) -> JobInfo:
        """Starts a job. If the same is running under `name`, it is returned: every rank may submit.

        Args:
            shuffle_seed: Gives each epoch another order of tasks.
            skip_failed: Whether a task that has failed three times is skipped, or fails the job.
            filters: The workers that may run it. By default, all that can.
            min_consumers: No task begins until it has this many.
            tasks_per_worker: How many a worker runs at once: for each consumer, or of a batch job.
            stall_timeout: A task fails after this many seconds on one element.
            lease: The job is collected after this many seconds without a consumer.
            output: Makes it a batch job, which has a sink in place of consumers.
        """
        seed = None if shuffle_seed is None else whole(shuffle_seed, "shuffle_seed") % (1 << 64)
        options: dict[str, Any] = {
            "name": name,
            "epochs": whole(epochs, "epochs"),
            "shuffle_seed": seed,
            "skip_failed": bool(skip_failed),
            "filters": strings(filters),
            "min_consumers": whole(min_consumers, "min_consumers"),
            "tasks_per_worker": whole(tasks_per_worker, "tasks_per_worker"),
            "stall_timeout": seconds(stall_timeout),
            "lease": seconds(lease),
        }
        if not isinstance(output, Output | None):
            raise TypeError(f"output must be a tensorferry.Output(dataset, folder), not {output!r}")
        if output:
            options |= {
                "output": text(output.dataset, "the output's dataset"),
                "folder": os.fspath(output.folder),
                "sink": op_name(output.sink, "sink"),
                "sink_args": op_arguments(output.sink_args),
                "source": op_name(output.source, "source"),
                "source_args": op_arguments(output.source_args),
            }
        return _info(
            _core.submit_job(self._native, text(dataset, "dataset"), options, seconds(timeout))
        )

    def describe_job(self, job: str | JobInfo, *, timeout: Timeout = None) -> JobInfo:
        return _info(_core.describe_job(self._native, job_name(job), seconds(timeout)))

    def list_jobs(self, *, timeout: Timeout = None) -> list[JobInfo]:
        """The running jobs and the last 100 others, without `workers` and `skipped_tasks`."""
        return [_info(row) for row in _core.list_jobs(self._native, seconds(timeout))]

    def wait_job(self, job: str | JobInfo, *, timeout: Timeout = None) -> JobInfo:
        """Waits for its end. Raises `Aborted` unless it has succeeded."""
        return _info(_core.wait_job(self._native, job_name(job), seconds(timeout)))

    def cancel_job(self, job: str | JobInfo, *, timeout: Timeout = None) -> JobInfo:
        """A job that has ended stays as it is."""
        return _info(_core.cancel_job(self._native, job_name(job), seconds(timeout)))

    icreate_dataset = nonblocking(create_dataset)
    iread_dataset = nonblocking(read_dataset)
    ilist_datasets = nonblocking(list_datasets)
    idelete_dataset = nonblocking(delete_dataset)
    isubmit_job = nonblocking(submit_job)
    idescribe_job = nonblocking(describe_job)
    ilist_jobs = nonblocking(list_jobs)
    iwait_job = nonblocking(wait_job)
    icancel_job = nonblocking(cancel_job)

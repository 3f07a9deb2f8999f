"""A job as a PyTorch dataset. Unlike the rest of the package, this imports PyTorch."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch.utils.data

from ._cluster.worker import Worker
from ._common.arguments import whole
from ._common.events import logger
from ._errors import InvalidArgument
from ._jobs.client_calls import JobInfo, job_name
from ._jobs.consumer import Consumer
from ._jobs.elements import Element

__all__ = ["JobDataset"]

_OWN_PROCESS = (
    "a JobDataset works only in its worker's process; give the DataLoader num_workers=0, since "
    "the job's workers already prepare and prefetch the elements"
)


class JobDataset(torch.utils.data.IterableDataset[Any]):
    """This process's share of a job, as PyTorch tensors. Each pass over it is the next epoch.

    If the elements are batches already, use `DataLoader(dataset, batch_size=None)`. `options` are
    those of `Worker.consume`.
    """

    def __init__(self, worker: Worker, job: str | JobInfo, **options: Any) -> None:
        self._worker = worker
        self._job = job_name(job)
        self._options = {"kind": "torch"} | options
        self._epoch = 0
        self._consumer: Consumer | None = None

    def set_epoch(self, epoch: int) -> None:
        """Which epoch the next pass is. Only a trainer that rejoins a running job needs it."""
        self._epoch = whole(epoch, "epoch")

    def __iter__(self) -> Iterator[Any]:
        if torch.utils.data.get_worker_info() is not None:
            raise InvalidArgument(_OWN_PROCESS)
        # The last pass's consumer has kept the job from being collected until now.
        self.close()
        consumer = self._worker.consume(self._job, last_epoch=self._epoch, **self._options)
        if self._epoch >= consumer.epochs:
            consumer.close()
            raise InvalidArgument(
                f"this is pass {self._epoch + 1} over the job {self._job!r}, which was submitted "
                f"with epochs={consumer.epochs}"
            )
        self._consumer = consumer
        self._epoch += 1
        return self._values(consumer, self._epoch - 1)

    def _values(self, consumer: Consumer, epoch: int) -> Iterator[Any]:
        warned = False

        def value(element: Element) -> Any:
            nonlocal warned
            if element.epoch < epoch and not warned:
                warned = True
                logger.warning(
                    "the pass for epoch %d of the job %r also yields what nobody took of epoch %d",
                    epoch,
                    self._job,
                    element.epoch,
                )
            return element.value

        return map(value, consumer.elements())

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument(_OWN_PROCESS)

    def close(self) -> None:
        """Gives what is left of this pass to the other consumers. Repeatable."""
        if self._consumer is not None:
            self._consumer.close()

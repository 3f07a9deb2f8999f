"""A checkpoint transport for torchft, with which a restarted replica heals from a live one."""

import contextlib
import logging
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torchft.checkpointing.transport import CheckpointTransport

from .._cluster.worker import Worker
from .._cluster.worker_options import WorkerOptions
from .._errors import Cancelled, DeadlineExceeded, Error, FailedPrecondition, InvalidArgument
from ._own_master import OwnMaster, with_token
from ._settings import Settings
from ._torch_state import Decoder, encode

__all__ = ["TensorferryTransport"]

_NAME = "state"
_SILENCE = 10.0  # Seconds without an answer from a source's master, after which it counts as dead.
_METADATA = re.compile(r"tensorferry://(?:([0-9a-f]{64})@)?([^\s@']+)")


def _hide_token(record: logging.LogRecord) -> bool:
    if isinstance(record.msg, str):
        record.msg = _METADATA.sub(r"tensorferry://\2", record.msg)
    return True


# The manager logs its source's metadata at each heal.
logging.getLogger("torchft.manager").addFilter(_hide_token)


class TensorferryTransport(CheckpointTransport):
    """For `torchft.Manager(checkpoint_transport=...)`. Each rank makes one.

    It runs a master of its own, so a heal depends only on its two ends. Workers last for one heal.

    Args:
        hostname: The name or address at which other replicas reach this host. By default, its name.
        port: The master's. By default, a free one.
        meshes: Those of the state's DTensors. By default, they are found in this process.
        options: Those of `tensorferry.Worker`.
    """

    def __init__(
        self,
        *,
        hostname: str | None = None,
        port: int = 0,
        meshes: Iterable[DeviceMesh] = (),
        **options: Any,
    ) -> None:
        if "master" in options:
            raise InvalidArgument("each transport runs its own master, so it takes no `master`")
        settings = Settings.read(options, own=("hostname", "port", "meshes"))
        self._options = settings.options
        self._meshes = list(meshes)
        self._lock = threading.Lock()
        self._workers: set[Worker] | None = set()  # None after `shutdown`.
        self._offer = contextlib.ExitStack()
        self._master = OwnMaster(settings, hostname or socket.gethostname(), port)
        try:  # A wrong option should show now, and not once a replica has died.
            with self._worker("source", self._master.address, self._master.options, _SILENCE):
                pass
        except BaseException:
            self._master.close()
            raise

    def metadata(self) -> str:
        token = f"{self._master.token}@" if self._master.token else ""
        return f"tensorferry://{token}{self._master.address}"

    def send_checkpoint(
        self, dst_ranks: list[int], step: int, state_dict: Any, timeout: timedelta
    ) -> None:
        """Offers a snapshot until `disallow_checkpoint`. It waits for no healer."""
        self.disallow_checkpoint()
        deadline = time.monotonic() + timeout.total_seconds()
        uses_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        if uses_gpu:
            torch.cuda.synchronize()  # The optimizer ran on another stream than torchft's.
        worker = self._offer.enter_context(
            self._worker("source", self._master.address, self._master.options, _left(deadline))
        )
        session = worker.join(f"step-{step}", timeout=_left(deadline))
        # Ending the session frees its name, for when the step is tried again.
        self._offer.callback(_quietly, session.close, timeout=_SILENCE)
        try:
            # A snapshot, because the forward pass runs meanwhile and may change buffers.
            offer = session.publish(
                _NAME, [encode(state_dict), None], delta=False, timeout=_left(deadline)
            )
        except (Error, TypeError) as error:
            _quietly(session.publish, _NAME, [None, str(error)], timeout=_left(deadline))
            raise
        self._offer.callback(lambda: offer.retire(_left(deadline)))
        if uses_gpu:  # The snapshot's copy is only queued, and training's stream does not wait.
            torch.cuda.current_stream().synchronize()

    def disallow_checkpoint(self) -> None:
        """Refuses new healers. Those that are reading may go on until the send's timeout."""
        with self._lock:
            offer = self._offer.pop_all()
        offer.close()

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        """The source's state at `step`, with its tensors in host memory."""
        if not (source := _METADATA.fullmatch(metadata)):
            raise InvalidArgument(
                f"replica {src_rank} has another checkpoint transport; give every replica a "
                "TensorferryTransport"
            )
        token, address = source.groups()
        deadline = time.monotonic() + timeout.total_seconds()
        options = with_token(self._options, token)
        options.setdefault("watchdog", _SILENCE)
        failed = f"cannot heal to step {step} from replica {src_rank} at {address}"
        try:
            with self._worker("healer", address, options, _left(deadline)) as worker:
                session = worker.join(f"step-{step}", timeout=_left(deadline))
                state, refusal = session.fetch(_NAME, timeout=_left(deadline)).value
        except Error as error:
            cause = "timed out: " if isinstance(error, DeadlineExceeded) else ""
            error.args = (f"{failed}: {cause}{error}",)
            raise
        if refusal is not None:
            raise FailedPrecondition(f"{failed}: it could not offer its state: {refusal}")
        return Decoder(self._meshes).decode(state)

    def shutdown(self, wait: bool = True) -> None:
        """Ends the heals under way at either end, and the master."""
        with self._lock:
            workers, self._workers = self._workers, None
        for worker in workers or ():
            worker.close()
        self.disallow_checkpoint()
        self._master.close()

    @contextlib.contextmanager
    def _worker(
        self, job: str, master: str, options: WorkerOptions, timeout: float
    ) -> Iterator[Worker]:
        """A worker that `shutdown` can close. Its name is new, so it waits for no dead holder."""
        self._open_workers()
        options = options.copy()
        options["timeout"] = min(timeout, _SILENCE)
        with Worker(f"{job}/{secrets.randbits(31)}", master, **options) as worker:
            with self._lock:
                workers = self._open_workers()
                workers.add(worker)
            try:
                yield worker
            finally:
                with self._lock:
                    if self._workers:
                        workers.discard(worker)

    def _open_workers(self) -> set[Worker]:
        if self._workers is None:
            raise Cancelled("the checkpoint transport has been shut down")
        return self._workers


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.001)


def _quietly(call: Any, *arguments: Any, **options: Any) -> None:
    with contextlib.suppress(Error):
        call(*arguments, **options)

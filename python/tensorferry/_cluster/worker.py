"""`Worker`: a process's place in a cluster, and the end of its transfers."""

import contextlib
import functools
import math
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .. import _core
from .._common import events
from .._common.arguments import (
    Cluster,
    Function,
    Timeout,
    device_name,
    seconds,
    seconds_or,
    session_options,
    shape_of,
    strings,
    text,
    whole,
)
from .._common.credentials import FilePath, Tls, credentials
from .._errors import InvalidArgument
from .._graphs.ops import Op, OpThreads
from .._jobs.client_calls import JobInfo, job_name
from .._jobs.consumer import Consumer
from .._sessions.background import AsyncExit, nonblocking
from .._sessions.future import Future
from .._sessions.session import Session
from .._tensors.results import to_python
from .._tensors.views import NUMPY, TORCH, Viewer, dtype_and_library
from .embedded_master import EmbeddedMaster
from .worker_options import WorkerOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack  # `typing` has it from Python 3.11.


class Registration:
    """Keeps a tensor alive and registered for RDMA until it is closed or dropped."""

    def __init__(self, native: _core.Registration, view: _core.View) -> None:
        self._held: list[object] = [view, native]  # A list lets go of its last item first.

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._held.clear()


def _paths(one_or_more: FilePath | Iterable[FilePath] | None) -> list[str] | None:
    if one_or_more is None:
        return None
    paths = [one_or_more] if isinstance(one_or_more, str | os.PathLike) else one_or_more
    return [os.fspath(path) for path in paths]


def _port_range(ports: str | range | None) -> str | None:
    if not isinstance(ports, range):
        return ports
    if ports.step != 1:
        raise InvalidArgument(f"ports must be consecutive, unlike {ports}")
    return f"{ports.start}-{ports.stop - 1}"


def _gpu_of_rank(local_rank: int | None, allowed: Sequence[int]) -> int:
    if local_rank is None and len(allowed) > 1:
        raise InvalidArgument(
            f"cannot tell which of {len(allowed)} GPUs is this rank's; set LOCAL_RANK to its index "
            "among the ranks of its host, or pass gpus=[N], or gpus=[] for none"
        )
    return allowed[(local_rank or 0) % len(allowed)]


def _stop(native: _core.Worker, ops: _core.OpQueue, embedded: list[EmbeddedMaster]) -> None:
    native.stop()
    ops.close()
    while embedded:
        embedded.pop().stop_after_workers()


class Worker(AsyncExit):
    """A named member of a cluster, usually one to a process. It is registered once it is made.

    An argument that is left as None takes the TENSORFERRY_* variable of the `worker` command's
    flag, if that is set.

    Args:
        name: "JOB/TASK", "JOB/REPLICA/TASK" or "/job:J/replica:R/task:T".
        master: "HOST:PORT", or "HOST" for port 7420. An absent one is retried until `timeout`.
        transport: "auto" (the default), "rdma", "shm" or "tcp".
        timeout: Seconds, for this call and every later one that names none. By default, 600.
            `math.inf` is never.
        token, tls, insecure: As for `Master`.
        encrypt: By default, with a token or TLS, TCP is encrypted and RDMA is not. True refuses
            RDMA. False leaves tensors' bytes in clear on links whose other end says the same.
        ops: Functions that graphs and jobs may run here: see `op`, `source` and `sink`.
        plugins: Paths of shared libraries with more ops.
        run_tasks: Whether it runs jobs' tasks. By default, if it has a source or sink of its own.
        data_dirs: The folders in which the built-in sources and sink may work. By default, all,
            or none if the worker or its master is `insecure`.
        watchdog: It stops once the master has been silent for this many seconds.
        wait_for_coordinator: Whether `shutdown` waits to be told to go: see `Client.coordinate`.
        coordinator_timeout: Seconds for which it waits for that. By default, 60.
        drain_timeout: Seconds that the transfers under way then get. By default, 10.
        listen: Where its control service listens. By default, on the route to the master.
        advertise: What peers dial, if not that. "%port%" stands for the bound port.
        data_interface: The network interface for tensors over TCP, or a list of them.
        ports: Those that it may take where none is named: "7500-7599", or a range. By default, any.
        metrics: Where to serve Prometheus's metrics: "HOST:PORT", or "HOST" for a free port.
        gpus: The GPUs to use, by CUDA's numbers. By default, all.
        allow_staging: If false, GPU memory that has no direct path is an error.
        eager_limit: Messages under this many bytes do not wait for their receive.
        receive_budget: Bytes of unreceived messages to hold for each sender in each session.
        allocation_limit: The most bytes that one receive allocates. By default, 256 GiB.
        rdma_devices: The ports to use, such as "mlx5_0:1". By default, the fastest and nearest.
        rdma_rails: The most ports for one transfer, unless they are named. By default, 2.
        rdma_gid_index, rdma_service_level, rdma_traffic_class: These override UCX's variables.
        rdma_bind_progress: Whether its progress thread stays on the NUMA node of its ports.
    """

    name: str
    """In full: "/job:J/replica:R/task:T"."""
    address: str
    metrics_address: str | None
    task: int
    device: str
    """Such as "cuda:1" if it was given one GPU, or else "cpu"."""
    world_size: int | None = None
    """From `from_env`, if the launcher says."""

    def __init__(
        self,
        name: str | None = None,
        master: str | None = None,
        *,
        transport: str | None = None,
        timeout: Timeout = None,
        token: str | None = None,
        tls: Tls | None = None,
        insecure: bool | None = None,
        encrypt: bool | None = None,
        ops: Iterable[Op | Function] = (),
        plugins: FilePath | Iterable[FilePath] | None = None,
        run_tasks: bool | None = None,
        data_dirs: FilePath | Iterable[FilePath] | None = None,
        watchdog: Timeout = None,
        wait_for_coordinator: bool | None = None,
        coordinator_timeout: Timeout = None,
        drain_timeout: Timeout = None,
        listen: str | None = None,
        advertise: str | None = None,
        data_interface: str | Iterable[str] | None = None,
        ports: str | range | None = None,
        metrics: str | None = None,
        gpus: Iterable[int] | None = None,
        allow_staging: bool = True,
        eager_limit: int | None = None,
        receive_budget: int | None = None,
        allocation_limit: int | None = None,
        rdma_devices: str | Iterable[str] | None = None,
        rdma_rails: int | None = None,
        rdma_gid_index: int | None = None,
        rdma_service_level: int | None = None,
        rdma_traffic_class: int | None = None,
        rdma_bind_progress: bool | None = None,
    ) -> None:
        events.start()
        defaults = _core.worker_defaults()
        gpus = defaults["gpus"] if gpus is None else list(gpus)
        op_threads = OpThreads(ops)
        self._timeout = seconds_or(timeout, defaults["timeout"])
        self._native = _core.start_worker(
            {
                "name": name,
                "master": master,
                "transport": transport,
                "timeout": self._timeout,
                "insecure": insecure,
                "encrypt": encrypt,
                "ops": op_threads.queue,
                "plugins": _paths(plugins),
                "run_tasks": run_tasks,
                "data_dirs": _paths(data_dirs),
                "watchdog": seconds(watchdog),
                "wait_for_coordinator": wait_for_coordinator,
                "coordinator_timeout": seconds(coordinator_timeout),
                "drain_timeout": seconds(drain_timeout),
                "allocation_limit": allocation_limit,
                "listen": listen,
                "advertise": advertise,
                "data_interface": None
                if data_interface is None
                else ",".join(strings(data_interface)),
                "ports": _port_range(ports),
                "metrics": metrics,
                "gpus": gpus,
                "allow_staging": allow_staging,
                "eager_limit": eager_limit,
                "receive_budget": receive_budget,
                "rdma_devices": None if rdma_devices is None else strings(rdma_devices),
                "rdma_rails": rdma_rails,
                "rdma_gid_index": rdma_gid_index,
                "rdma_service_level": rdma_service_level,
                "rdma_traffic_class": rdma_traffic_class,
                "rdma_bind_progress": rdma_bind_progress,
            }
            | credentials(token, tls)
        )
        self._embedded: list[EmbeddedMaster] = []
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._stop = weakref.finalize(self, _stop, self._native, op_threads.queue, self._embedded)
        with contextlib.ExitStack() as on_failure, events.starting_threads():
            on_failure.callback(self._stop)
            op_threads.start()
            on_failure.pop_all()
        self.name = self._native.name
        self.address = self._native.address
        self.metrics_address = self._native.metrics_address or None
        self.task = int(self.name.rpartition(":")[2])
        self.device = f"cuda:{gpus[0]}" if gpus and len(gpus) == 1 else "cpu"

    @classmethod
    def istart(
        cls, name: str | None = None, master: str | None = None, **options: "Unpack[WorkerOptions]"
    ) -> "Future[Worker]":
        """As `Worker(...)`, without waiting for the master."""

        def start() -> Worker:
            return cls(name, master, **options)

        return nonblocking(start, undo=cls.close)()

    @classmethod
    def from_env(
        cls,
        job: str | None = None,
        replica: int = 0,
        master: str | None = None,
        **options: "Unpack[WorkerOptions]",
    ) -> "Worker":
        """Takes task and GPU from torchrun, Open MPI, Slurm or a Kubernetes indexed Job.

        Without `master` or TENSORFERRY_MASTER, rank 0 embeds a master, and `job` may be left as
        "worker". `options` are the constructor's. Without `gpus`, the worker takes one of
        TENSORFERRY_GPUS, or else of all, by its local rank. If there are several and the local
        rank is unknown, it raises InvalidArgument.
        """
        events.start()
        if (launch := _core.read_launch()) is None:
            raise InvalidArgument(
                "this process was not started by torchrun, mpirun, Slurm or an indexed Job: none "
                "of RANK, OMPI_COMM_WORLD_RANK, PMI_RANK, SLURM_PROCID and JOB_COMPLETION_INDEX "
                "is set"
            )
        defaults = _core.worker_defaults()
        master = master or defaults["master"]
        if master and not job:
            raise InvalidArgument("launches that share a master must each name their job=")
        chosen = defaults | {name: value for name, value in options.items() if value is not None}
        token, tls, insecure = options.get("token"), options.get("tls"), chosen["insecure"]
        if "gpus" not in options:
            allowed = range(_core.count_gpus()) if defaults["gpus"] is None else defaults["gpus"]
            if allowed:
                options["gpus"] = [_gpu_of_rank(launch.local_rank, allowed)]

        with contextlib.ExitStack() as on_failure:
            embedded = []
            if not master:
                master, listen = launch.place_master(credentials(token, tls), bool(insecure))
                if launch.rank == 0:
                    security = {"token": token, "tls": tls, "insecure": insecure}
                    own = EmbeddedMaster(master, listen, chosen["metrics"], security)
                    on_failure.callback(own.stop)
                    embedded = [own]
            worker = cls(f"{job or 'worker'}/{replica}/{launch.rank}", master, **options)
            on_failure.pop_all()
        worker._embedded.extend(embedded)
        worker.world_size = launch.world_size
        return worker

    @classmethod
    def ifrom_env(
        cls,
        job: str | None = None,
        replica: int = 0,
        master: str | None = None,
        **options: "Unpack[WorkerOptions]",
    ) -> "Future[Worker]":
        """As `from_env`, without waiting for the master."""
        return nonblocking(cls.from_env, undo=cls.close)(job, replica, master, **options)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorferry.Worker {self.name}>"

    def join(
        self,
        name: str,
        wait_for: Mapping[str, int | None] | None = None,
        *,
        timeout: Timeout = None,
        filters: str | Iterable[str] = (),
        cluster: Cluster | None = None,
        isolated: bool = True,
        fail_fast: bool = False,
        lease: Timeout = None,
    ) -> Session:
        """Creates the session or attaches to it.

        It waits until each job in `wait_for` has at least that many members, this one included.
        A count may be `world_size`, which is refused if it is None.
        Whoever creates it decides whether members keep its resources apart (`isolated`), whether
        one's death ends it (`fail_fast`), and how long it is kept once nobody holds it (`lease`).
        `filters` and `cluster` put other workers in, as for `Client.create_session`.
        """
        if not isinstance(wait_for, Mapping | None):
            raise TypeError(f"wait_for must be like {{'trainer': 2}}, not {wait_for!r}")
        if unknown := [job for job, count in (wait_for or {}).items() if count is None]:
            raise TypeError(
                f"wait_for[{unknown[0]!r}] must be a whole number, not None; if it is the worker's "
                "world_size, which not every launcher tells, set WORLD_SIZE"
            )
        counts = {
            job: whole(count, f"wait_for[{job!r}]") for job, count in (wait_for or {}).items()
        }
        create = session_options(filters, cluster, isolated, fail_fast, lease)
        native = self._native.join(text(name, "name"), counts, create, seconds(timeout))
        session = Session(native, name, self, self.device)
        self._sessions.add(session)
        return session

    ijoin = nonblocking(join, undo=Session.leave)

    def consume(
        self,
        job: str | JobInfo,
        *,
        device: Any = None,
        kind: str | None = None,
        prefetch: int = 8,
        max_tasks: int = 16,
        last_epoch: int | None = None,
        timeout: Timeout = None,
    ) -> Consumer:
        """Becomes one of a job's consumers. It waits for a job that has not been submitted yet.

        Args:
            device: Where elements are allocated, such as "cuda". By default, in host memory.
            kind: "torch" or "numpy". By default, what the source yielded, or else NumPy.
            prefetch: How many elements are received ahead.
            max_tasks: How many tasks it has at once, and so the most workers that feed it.
            last_epoch: It takes nothing from later epochs.
            timeout: Seconds, for this call and for each element.
        """
        if kind not in (None, "torch", "numpy"):
            raise InvalidArgument(f"kind must be 'torch' or 'numpy', not {kind!r}")
        origin = TORCH if kind == "torch" else NUMPY
        convert = functools.partial(to_python, default_origin=origin, always=kind is not None)
        limit = seconds_or(timeout, self._timeout)
        options = {
            "device": None if device is None else device_name(device, self.device),
            "prefetch": whole(prefetch, "prefetch"),
            "max_tasks": whole(max_tasks, "max_tasks"),
            "last_epoch": None if last_epoch is None else whole(last_epoch, "last_epoch"),
            "timeout": limit,
        }
        return Consumer(_core.consume(self._native, job_name(job), options), self, convert, limit)

    iconsume = nonblocking(consume, undo=Consumer.close)

    def empty(self, shape: int | Iterable[int], dtype: Any) -> Any:
        """An uninitialised host tensor, from which peers on this host copy directly.

        A large transfer from it, or from any view of it, takes one copy instead of two. It is a
        PyTorch tensor for a PyTorch dtype, and otherwise a NumPy array. Its memory lasts as long as
        any view of it, even after the worker has stopped. A forked child shares it.
        """
        code, library = dtype_and_library(dtype)
        return to_python(self._native.empty(code, shape_of(shape)), library, always=True)

    def register(self, tensor: Any) -> Registration:
        """Registers a tensor for RDMA once, for every transfer that lies inside it."""
        view = Viewer(None, writes=True).view(tensor)
        return Registration(self._native.register(view), view)

    def shutdown(self) -> None:
        """Begins to stop gracefully and returns at once, so a signal handler may call it.

        The worker turns lame duck, may wait for its coordinator, refuses new transfers, lets the
        others finish, and stops.
        """
        self._native.shutdown()

    def wait(self, timeout: Timeout = None) -> bool:
        """Whether it stopped within `timeout` (no limit by default). Its watchdog is an error."""
        return self._native.wait(seconds_or(timeout, math.inf))

    iwait = nonblocking(wait)

    def close(self) -> None:
        """Cancels what is under way, leaves every session and unregisters. Repeatable."""
        self._stop()
        for session in list(self._sessions):
            session._stop_sharing()

    iclose = nonblocking(close)

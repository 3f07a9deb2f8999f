"""Lets a type checker see the options that `Worker`'s class methods pass on."""

from collections.abc import Iterable
from typing import TypedDict

from .._common.arguments import Function, Timeout
from .._common.credentials import FilePath, Tls
from .._graphs.ops import Op


class WorkerOptions(TypedDict, total=False):
    """The keyword-only arguments of `Worker`."""

    transport: str | None
    timeout: Timeout
    token: str | None
    tls: Tls | None
    insecure: bool | None
    encrypt: bool | None
    ops: Iterable[Op | Function]
    plugins: FilePath | Iterable[FilePath] | None
    run_tasks: bool | None
    data_dirs: FilePath | Iterable[FilePath] | None
    watchdog: Timeout
    wait_for_coordinator: bool | None
    coordinator_timeout: Timeout
    drain_timeout: Timeout
    listen: str | None
    advertise: str | None
    data_interface: str | Iterable[str] | None
    ports: str | range | None
    metrics: str | None
    gpus: Iterable[int] | None
    allow_staging: bool
    eager_limit: int | None
    receive_budget: int | None
    allocation_limit: int | None
    rdma_devices: str | Iterable[str] | None
    rdma_rails: int | None
    rdma_gid_index: int | None
    rdma_service_level: int | None
    rdma_traffic_class: int | None
    rdma_bind_progress: bool | None

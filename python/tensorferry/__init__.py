"""Moves tensors between processes over shared memory, RDMA or TCP."""

from . import _core
from ._client import Client, ClusterInfo, OpInfo, SessionInfo, WaitInfo, WorkerInfo
from ._consumer import Consumer
from ._credentials import Tls
from ._datasets import Dataset, DatasetInfo, Task, ranges
from ._elements import Element
from ._errors import (
    Aborted,
    Cancelled,
    DeadlineExceeded,
    EndOfStream,
    Error,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unavailable,
)
from ._future import Future, wait
from ._graph import Graph
from ._jobs import JobInfo, Output, SkippedTask, WorkerHistory
from ._master import Master
from ._ops import Op, op, sink, source, step_cancelled
from ._pool import Lease, Pool
from ._publication import Fetched, Publication
from ._remote_pool import Layer, PreparedTransfer, RemotePool
from ._results import Tensor
from ._session import ANY, Message, Path, Session
from ._shards import Shard
from ._steps import Callable, PartialRun
from ._trace import Trace, TraceInfo
from ._watch import MemberChange, MemberWatch
from ._worker import Registration, Worker

__version__: str = _core.VERSION

__all__ = [
    "ANY",
    "Aborted",
    "Callable",
    "Cancelled",
    "Client",
    "ClusterInfo",
    "Consumer",
    "Dataset",
    "DatasetInfo",
    "DeadlineExceeded",
    "Element",
    "EndOfStream",
    "Error",
    "Fetched",
    "Future",
    "Graph",
    "InvalidArgument",
    "JobInfo",
    "Layer",
    "Lease",
    "Master",
    "MemberChange",
    "MemberWatch",
    "Message",
    "NotFound",
    "Op",
    "OpInfo",
    "Output",
    "PartialRun",
    "Path",
    "Pool",
    "PreparedTransfer",
    "Publication",
    "Registration",
    "RemotePool",
    "ResourceExhausted",
    "Session",
    "SessionInfo",
    "Shard",
    "SkippedTask",
    "Task",
    "Tensor",
    "Tls",
    "Trace",
    "TraceInfo",
    "Unavailable",
    "WaitInfo",
    "Worker",
    "WorkerHistory",
    "WorkerInfo",
    "op",
    "ranges",
    "sink",
    "source",
    "step_cancelled",
    "wait",
]

"""Moves tensors between processes over shared memory, RDMA or TCP."""

from . import _core
from ._cluster.client import (
    Client,
    ClusterInfo,
    LeaseInfo,
    MessageInfo,
    OpInfo,
    PoolInfo,
    PublicationInfo,
    SessionInfo,
    WaitInfo,
    WorkerInfo,
)
from ._cluster.master import Master
from ._cluster.trace import Trace, TraceInfo
from ._cluster.worker import Registration, Worker
from ._common.credentials import Tls
from ._errors import (
    Aborted,
    Cancelled,
    DeadlineExceeded,
    EndOfStream,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    StillPending,
    Unavailable,
)
from ._graphs.graph import Graph
from ._graphs.ops import Op, op, sink, source, step_cancelled
from ._jobs.client_calls import JobInfo, Output, SkippedTask, WorkerHistory
from ._jobs.consumer import Consumer
from ._jobs.datasets import Dataset, DatasetInfo, Task, ranges
from ._jobs.elements import Element
from ._sessions.future import Future, wait
from ._sessions.pool import Lease, Pool, make_ticket
from ._sessions.publication import Fetched, Publication
from ._sessions.remote_pool import Layer, PreparedTransfer, RemotePool
from ._sessions.session import ANY, Message, Path, Session
from ._sessions.steps import Callable, PartialRun
from ._sessions.tensor_stream import TensorInfo, TensorStream, VersionInfo
from ._sessions.update import Update
from ._sessions.watch import MemberChange, MemberWatch
from ._tensors.results import Tensor
from ._tensors.shards import Shard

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
    "FailedPrecondition",
    "Fetched",
    "Future",
    "Graph",
    "InvalidArgument",
    "JobInfo",
    "Layer",
    "Lease",
    "LeaseInfo",
    "Master",
    "MemberChange",
    "MemberWatch",
    "Message",
    "MessageInfo",
    "NotFound",
    "Op",
    "OpInfo",
    "Output",
    "PartialRun",
    "Path",
    "Pool",
    "PoolInfo",
    "PreparedTransfer",
    "Publication",
    "PublicationInfo",
    "Registration",
    "RemotePool",
    "ResourceExhausted",
    "Session",
    "SessionInfo",
    "Shard",
    "SkippedTask",
    "StillPending",
    "Task",
    "Tensor",
    "TensorInfo",
    "TensorStream",
    "Tls",
    "Trace",
    "TraceInfo",
    "Unavailable",
    "Update",
    "VersionInfo",
    "WaitInfo",
    "Worker",
    "WorkerHistory",
    "WorkerInfo",
    "make_ticket",
    "op",
    "ranges",
    "sink",
    "source",
    "step_cancelled",
    "wait",
]

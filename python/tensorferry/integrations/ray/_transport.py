"""Ray's interface to a transport. A source exposes each object, and its readers do the rest."""

import os
import socket
import weakref
from dataclasses import dataclass, field
from typing import Any

import ray
import torch
from ray._private.worker import global_worker
from ray.experimental import CommunicatorMetadata, TensorTransportManager, TensorTransportMetadata
from ray.experimental.rdt.tensor_transport_manager import FetchRequest

from ..._errors import FailedPrecondition, InvalidArgument
from . import register
from ._endpoint import Endpoint
from ._read import Read, Source

NAME = "TENSORFERRY"

# Ray makes a process's store of objects at its first use, without a lock. An actor's first transfer
# uses it from two threads, and is lost if each makes one. This makes it beforehand.
_ = global_worker.rdt_manager


@dataclass
class Metadata(TensorTransportMetadata):
    """What Ray carries from an object's source to its readers."""

    devices: list[str] = field(default_factory=list)
    source: Source | None = None
    """None if the object has no bytes to read."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Ray tells no task, other driver or restarted actor of the transport, but each unpickles
        # this before it reads.
        register()
        self.__dict__.update(state)


@dataclass
class _Fetch(FetchRequest):
    read: Read | None = None

    def __del__(self) -> None:
        if self.read:  # Ray drops the rest of a `ray.get` when one of its objects fails.
            self.read.stop()


class Transport(TensorTransportManager):
    """Ray makes one in each process."""

    def __init__(self) -> None:
        self._endpoint = Endpoint()
        self._receiving: dict[str, Read] = {}  # Ray receives an actor's arguments one at a time.
        self._told: weakref.WeakSet[Any] = weakref.WeakSet()

    def tensor_transport_backend(self) -> str:
        return NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        # Ray passes on only the transports that were registered when it made the actor.
        if actor not in self._told:
            actor.__ray_call__.remote(_register_in)
            self._told.add(actor)
        return True

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> Metadata:
        for tensor in rdt_object:
            _check(tensor)
        devices = [tensor.device.type for tensor in rdt_object]
        metadata = Metadata(
            [(tensor.shape, tensor.dtype) for tensor in rdt_object],
            next(iter(devices), None),
            devices,
        )
        if any(tensor.numel() for tensor in rdt_object):
            # A method that has returned has left its `with torch.cuda.stream(...)`.
            for gpu in {tensor.device for tensor in rdt_object if tensor.is_cuda}:
                torch.cuda.synchronize(gpu)
            self._endpoint.offer(obj_id, rdt_object)
            metadata.source = Source(self._endpoint.name, self._endpoint.master, _this_process())
        return metadata

    def garbage_collect(
        self, obj_id: str, tensor_transport_meta: TensorTransportMetadata, tensors: list[Any]
    ) -> None:
        self._endpoint.withdraw(obj_id)

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> _Fetch:
        metadata = tensor_transport_metadata
        assert isinstance(metadata, Metadata)
        tensors = target_buffers or [
            torch.empty(shape, dtype=dtype, device=device)  # type: ignore[arg-type]
            for (shape, dtype), device in zip(metadata.tensor_meta, metadata.devices, strict=True)
        ]
        if metadata.source is None:
            return _Fetch(obj_id, tensors)
        return _Fetch(obj_id, tensors, Read(self._endpoint, obj_id, metadata.source, tensors))

    def wait_fetch_complete(self, fetch_request: FetchRequest, timeout: float = -1) -> list[Any]:
        assert isinstance(fetch_request, _Fetch)
        if fetch_request.read:
            fetch_request.read.finish(None if timeout < 0 else timeout)
        return fetch_request.tensors

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        fetch = self.fetch_multiple_tensors(
            obj_id, tensor_transport_metadata, communicator_metadata, target_buffers
        )
        if fetch.read:
            self._receiving[obj_id] = fetch.read
        try:
            return self.wait_fetch_complete(fetch)
        finally:
            self._receiving.pop(obj_id, None)

    def abort_transport(self, obj_id: str, communicator_metadata: CommunicatorMetadata) -> None:
        if read := self._receiving.get(obj_id):
            read.cancel()

    def send_multiple_tensors(
        self,
        tensors: list[Any],
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
    ) -> None:
        raise FailedPrecondition("Tensorferry's transport is one-sided: its readers fetch")


def _register_in(actor: object) -> None:
    register()


def _check(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise InvalidArgument(
            "Tensorferry moves only dense tensors, not sparse, nested or quantized ones"
        )


def _this_process() -> str:
    actor = ray.get_runtime_context().get_actor_id()
    kind = f"the actor {actor}" if actor else "the process"
    return f"{kind} (pid {os.getpid()} on {socket.gethostname()})"

"""The work behind each target, and its baseline."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from gpu_block_copies import BlockCopies
from gpu_cluster import MESSAGE_SIZE, Cluster, Expose, Send, message, random_bytes
from gpu_timing import Comparison, Speed, Trial, Wait, medians, time_in_flight

Work = Callable[[Cluster], Iterator[Comparison]]

_TRANSFERS_PER_TRIAL = 32  # The same for both sides, since a trial includes filling the pipeline.
_DEPTHS = {"one at a time": 1, "4 in flight": 4}


def _check(actual: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(actual, expected.to(actual.device)):
        raise RuntimeError("wrong bytes arrived")


def _check_path(cluster: Cluster, transport: str, expected: str) -> None:
    path = cluster.sessions[transport].path_to(f"owner_{transport}/0")
    if path.gpu != expected:
        raise RuntimeError(f"GPU memory did not take the path {expected}: {path}")


class _Messages:
    """Receives the owner's message into `out`, again and again."""

    def __init__(self, cluster: Cluster, request: Send) -> None:
        self._cluster = cluster
        self._request = request
        device = "cpu" if request.on_host else cluster.gpu
        self.outs = [
            torch.zeros(MESSAGE_SIZE, dtype=torch.uint8, device=device)
            for _ in range(request.depth)
        ]
        torch.cuda.synchronize()

    def trial(self) -> float:
        request = self._request
        session, owner = self._cluster.sessions[request.transport], f"owner_{request.transport}/0"
        name = self._cluster.ask_owner(request)
        session.recv(name, owner, out=self.outs[0])  # The owner has woken up by its end.
        return time_in_flight(
            lambda slot: session.irecv(name, owner, out=self.outs[slot]).wait,
            request.count,
            request.depth,
        )

    def verify(self) -> None:
        for out in self.outs:
            out.zero_()
        self.trial()
        for out in self.outs:
            _check(out, message(self._cluster.owners_gpu, False))


def _contiguous(cluster: Cluster, depth: int) -> Iterator[Comparison]:
    ours = _Messages(cluster, Send("shm", False, _TRANSFERS_PER_TRIAL, depth))
    source = message(cluster.owners_gpu, False)
    stream = torch.cuda.current_stream()
    events = [torch.cuda.Event() for _ in range(depth)]  # type: ignore[no-untyped-call]

    def copy(slot: int) -> Wait:
        ours.outs[slot].copy_(source)
        if depth == 1:
            return stream.synchronize
        events[slot].record(stream)
        return events[slot].synchronize

    times = medians(ours.trial, lambda: time_in_flight(copy, _TRANSFERS_PER_TRIAL, depth))
    ours.verify()
    _check_path(cluster, "shm", "cuda_ipc")
    yield Comparison(Speed(MESSAGE_SIZE, times[0]), "`copy_`", Speed(MESSAGE_SIZE, times[1]), 0.9)


def _blocks(
    cluster: Cluster, blocks: int, size: int, layers: int, depth: int
) -> Iterator[Comparison]:
    """Each read takes a random half of the owner's blocks to a random half of the reader's."""
    count = blocks // layers
    shape = layers, 2 * count, size
    pool = cluster.sessions["shm"].open(cluster.ask_owner(Expose(shape)), "owner_shm/0")
    source = random_bytes(shape, cluster.owners_gpu)
    outs = [torch.zeros(shape, dtype=torch.uint8, device=cluster.gpu) for _ in range(depth)]
    out_layers = [list(out) for out in outs]
    arrays = [[torch.randperm(2 * count)[:count].numpy() for _ in range(2)] for _ in outs]
    lists = [[index.tolist() for index in both] for both in arrays]
    copies = [
        BlockCopies(source, index, out, out_index)
        for out, (index, out_index) in zip(outs, lists, strict=True)
    ]
    contiguous = _Messages(cluster, Send("shm", False, _TRANSFERS_PER_TRIAL, depth))

    def read_with(indexes: list[list[Any]]) -> float:
        def read(slot: int) -> Wait:
            index, out_index = indexes[slot]
            return pool.iread(out_layers[slot], index=index, out_index=out_index).wait

        return time_in_flight(read, _TRANSFERS_PER_TRIAL, depth)

    def copy_each_block() -> float:
        def copy(slot: int) -> Wait:
            copies[slot].queue()
            return torch.cuda.synchronize

        return time_in_flight(copy, depth, depth) - copies[0].overhead()

    reads: list[Trial] = [functools.partial(read_with, indexes) for indexes in (arrays, lists)]
    *ours, whole, each = medians(*reads, contiguous.trial, copy_each_block)
    for trial in [*reads, copy_each_block]:
        for out in outs:
            out.zero_()
        trial()
        for out, (index, out_index) in zip(outs, lists, strict=True):
            expected = torch.zeros_like(source)
            expected[:, out_index] = source[:, index]
            _check(out, expected)
    _check_path(cluster, "shm", "cuda_ipc")
    speed = Speed(
        blocks * size, min(ours)
    )  # With indexes as arrays or lists, whichever is quicker.
    yield Comparison(speed, "our 256 MiB", Speed(MESSAGE_SIZE, whole), 0.7)
    yield Comparison(speed, "a copy for each block", Speed(blocks * size, each), 5)


def _snapshot(cluster: Cluster, pinned: bool) -> Iterator[Comparison]:
    """Its GB/s count the float32 bytes."""
    session, name = cluster.sessions["shm"], "pinned" if pinned else "gpu"
    tensors = {
        f"layer{number}": torch.randn(2048, 2048, device=cluster.gpu) for number in range(64)
    }
    device = "cpu" if pinned else cluster.gpu
    copies = [
        torch.empty(tensor.shape, dtype=torch.bfloat16, device=device, pin_memory=pinned)
        for tensor in tensors.values()
    ]
    stream, versions, publications = torch.cuda.current_stream(), itertools.count(1), []

    def publish(_slot: int) -> Wait:
        publications.append(
            session.publish(
                name,
                tensors,
                version=next(versions),
                dtype=torch.bfloat16,
                device=None if pinned else cluster.gpu,
            )
        )
        del publications[:-2]
        return stream.synchronize

    def copy(_slot: int) -> Wait:
        for target, tensor in zip(copies, tensors.values(), strict=True):
            target.copy_(tensor, non_blocking=True)  # If it blocked, the CPU would do the cast.
        return stream.synchronize

    time_in_flight(publish, 4, 1)  # After these, each snapshot reuses an earlier one's memory.
    times = medians(*(functools.partial(time_in_flight, each, 3, 1) for each in (publish, copy)))
    for tensor in tensors.values():
        tensor.normal_()  # Reused memory must not pass for the new snapshot.
    publish(0)()
    fetched = session.fetch(name, device=cluster.gpu)
    for key, tensor in tensors.items():
        _check(fetched[key], tensor.to(torch.bfloat16))
    for publication in publications:
        publication.retire()
    size = sum(tensor.nbytes for tensor in tensors.values())
    yield Comparison(Speed(size, times[0]), "`copy_`", Speed(size, times[1]), 0.8)


def _over_tcp(cluster: Cluster) -> Iterator[Comparison]:
    gpu, host = (_Messages(cluster, Send("tcp", on_host, 2, 1)) for on_host in (False, True))
    ours, baseline = medians(gpu.trial, host.trial, seconds=4)
    gpu.verify()
    host.verify()
    _check_path(cluster, "tcp", "staged")
    yield Comparison(Speed(MESSAGE_SIZE, ours), "host to host", Speed(MESSAGE_SIZE, baseline), 0.9)


def _all_work() -> Iterator[tuple[str, Work]]:
    for pace, depth in _DEPTHS.items():
        yield f"256 MiB over CUDA IPC, {pace}", functools.partial(_contiguous, depth=depth)
    for (blocks, kib), layers, (pace, depth) in itertools.product(
        [(20_000, 4), (4_000, 32)], [1, 40], _DEPTHS.items()
    ):
        yield (
            f"{blocks:,} blocks of {kib} KiB in {layers} layer{'s' * (layers > 1)}, {pace}",
            functools.partial(_blocks, blocks=blocks, size=kib << 10, layers=layers, depth=depth),
        )
    for place, pinned in ("on the GPU", False), ("in pinned memory", True):
        name = f"Snapshot of 1 GiB of float32 as bfloat16, {place}"
        yield name, functools.partial(_snapshot, pinned=pinned)
    yield "256 MiB from GPU to GPU over TCP", _over_tcp


WORK = dict(_all_work())

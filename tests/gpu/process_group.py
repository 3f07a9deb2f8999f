"""A `torch.distributed` group among a test's roles."""

import contextlib
from datetime import timedelta

import torch
import torch.distributed as dist
from peer_process import CALL_LIMIT


@contextlib.contextmanager
def process_group(backend, folder, rank=0, size=1):
    """PyTorch ends a collective that outlasts the timeout, so no kernel spins for good."""
    device = torch.device("cuda", torch.cuda.current_device())
    dist.init_process_group(
        backend,
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=CALL_LIMIT),
        device_id=device if backend == "nccl" else None,
    )
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()

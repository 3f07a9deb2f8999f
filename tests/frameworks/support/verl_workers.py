"""What stands in for verl's trainer and inference servers, which need GPUs."""

import hashlib
import json
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.workers.rollout import RolloutReplica


def describe(name, tensor):
    data = tensor.detach().contiguous().flatten().view(torch.uint8).numpy()
    return [name, str(tensor.dtype), list(tensor.shape), hashlib.sha256(data).hexdigest()]


class Trainer(Worker):
    """It uses its checkpoint engine as verl's ActorRolloutRefWorker does."""

    def __init__(self, config):
        super().__init__()
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(*(torch.nn.Linear(601, 601) for _ in range(6)))
        fully_shard(self.model, mesh=init_device_mesh("cpu", (self.world_size,)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.engine = CheckpointEngineRegistry.new(
            config.backend,
            is_master=self.rank == 0,
            bucket_size=config.update_weights_bucket_megabytes << 20,
            **config.engine_kwargs.get(config.backend, {}),
        )
        self.freezes = False

    def _weights(self):
        for name, each in self.model.state_dict().items():
            if self.freezes and name == "3.weight":
                self.freezes = False
                os.kill(os.getpid(), signal.SIGSTOP)
            yield name, each.full_tensor()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def freeze_rank_0_in_next_update(self):
        self.freezes = self.rank == 0
        return os.getpid()

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def train(self):
        """Takes a step, and describes the new weights."""
        self.optimizer.zero_grad()
        self.model(torch.randn(4, 601)).square().sum().div(601).backward()
        self.optimizer.step()
        return [describe(*each) for each in self._weights()]

    @register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps=None, mode="auto"):
        return await self.engine.send_weights(self._weights(), global_steps=global_steps)

    @register(dispatch_mode=Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method, *args, **kwargs):
        return getattr(self.engine, method)(*args, **kwargs)


class Server:
    """Describes each whole update in its folder. A file there can ask for a signal part-way."""

    def __init__(self, folder):
        self.folder = Path(folder)

    async def update_weights(self, weights, global_steps, wire_format):
        assert wire_format == "named_tensors"
        (self.folder / "pid").write_text(str(os.getpid()))
        fault = self.folder / f"signal-{global_steps}"
        loaded = []
        try:
            async for name, tensor in weights:
                loaded.append(describe(name, tensor))
                if len(loaded) == 2 and fault.exists():
                    os.kill(os.getpid(), int(fault.read_text()))
        except Exception:
            (self.folder / f"failed-{global_steps}").touch()
            raise
        (self.folder / "partial").write_text(json.dumps(loaded))
        (self.folder / "partial").rename(self.folder / str(global_steps))


class Replica(RolloutReplica):
    async def launch_servers(self):
        """It has none, so verl's calls to pause and resume them do nothing."""

"""One rank of a replica that trains until it is killed, and logs its state after each step.

Usage: replica.py LOG SEED [forget-optimizer]. With several ranks it trains under FSDP2.
"""

import hashlib
import json
import os
import sys
import time

import torch
import torch.distributed as dist
import torchft
from doc_pages import blocks_of
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

log, seed, *flags = sys.argv[1:]


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def digest(value):
    parts = [
        local(each).detach().numpy().tobytes() if torch.is_tensor(each) else repr(each).encode()
        for each in tree_leaves(value)
    ]
    return hashlib.sha256(b"".join(parts)).hexdigest()


def state_dict():
    return {name: part.state_dict() for name, part in parts.items()}


def load_state_dict(state):
    for name, part in parts.items():
        if f"forget-{name}" not in flags:
            part.load_state_dict(state[name])


dist.init_process_group("gloo")
torch.manual_seed(int(seed))  # Replicas differ in their first weights, and in their data.
# Odd sizes give uneven shards, and the last layer leaves one rank an empty shard.
model = torch.nn.Sequential(torch.nn.Linear(33, 257), torch.nn.Tanh(), torch.nn.Linear(257, 1))
if dist.get_world_size() > 1:
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], gamma=0.5)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

# torchft asks for the state during the forward pass, where FSDP2's `state_dict` would reshard.
offered = state_dict()
names = {"state_dict": lambda: offered, "load_state_dict": load_state_dict}
exec(blocks_of("torchft.md", "python")[0], names)
manager: torchft.Manager = names["manager"]

deadline = time.monotonic() + 900
while time.monotonic() < deadline:
    offered = state_dict()
    manager.start_quorum()
    optimizer.zero_grad()
    batch = torch.randn(16, 33)
    (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
    for parameter in model.parameters():
        manager.allreduce(local(parameter.grad)).wait()
    if manager.should_commit():
        optimizer.step()
        scheduler.step()
        entry = {name: digest(state) for name, state in state_dict().items()}
        entry |= {"step": manager.current_step(), "replicas": manager.num_participants()}
        with open(f"{log}.{os.environ['RANK']}", "a") as file:
            print(json.dumps(entry), file=file)
    time.sleep(0.05)  # It leaves the cores to a replica that is starting.

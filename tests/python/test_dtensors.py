"""DTensors of real `torch.distributed` ranks, compared with what `full_tensor()` gives."""

import sys

import pytest

RANKS = """
import math, sys, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

store, grid, row_counts = sys.argv[1], *(list(map(int, each.split(","))) for each in sys.argv[2:])
size = math.prod(grid)


def tensors_of(mesh):
    torch.manual_seed(0)
    tensors = {}
    for rows in row_counts:
        model = torch.nn.Sequential()
        model.head, model.down = torch.nn.Linear(3, rows), torch.nn.Linear(6, rows, bias=False)
        plan = {"head": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model, mesh["tp"], plan)
        fully_shard(model, mesh=mesh[mesh.mesh_dim_names[:-1]])
        tensors |= model.state_dict(prefix=f"{rows}.")
        tensors[f"{rows}.cast"] = model.head.weight.detach().double()
    # Strided shards that stand for no order of the mesh's axes.
    whole = torch.randn(3, 4 * size, 2)
    tensors["flattened"] = distribute_tensor(whole, mesh["tp"], [Shard(1)]).flatten(0, 1)
    tensors["in_groups"] = distribute_tensor(
        whole.flatten()[:23], mesh["tp"], [_StridedShard(0, split_factor=3)], src_data_rank=None
    )
    return tensors


def run(rank):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    names = ("replicas", "dp", "tp")[-len(grid) :]
    tensors = tensors_of(init_device_mesh("cpu", tuple(grid), mesh_dim_names=names))
    expected = {name: tensor.full_tensor() for name, tensor in tensors.items()}
    master = ferry.Master("127.0.0.1:0") if rank == 0 else None
    address = [master and master.address]
    dist.broadcast_object_list(address)
    with ferry.Worker(f"trainer/{rank}", address[0], timeout=120) as worker:
        session = worker.join("test")
        session.publish("sharded", tensors, publishers=size)
        if rank == 0:
            fetched = session.fetch("sharded")
            for name, whole in expected.items():
                assert torch.equal(fetched[name], whole), name
            session.publish("whole", {name: -whole for name, whole in expected.items()})
        dist.barrier()
        before = {name: tensor.to_local().clone() for name, tensor in tensors.items()}
        out = {name: tensor.clone() for name, tensor in tensors.items()}
        session.fetch("whole", out=out)
        for name, tensor in out.items():
            assert torch.equal(tensor.to_local(), -before[name]), name
        state = {"state": {0: {"exp_avg": out}}, "ranks": {rank: size}}
        session.publish("nested", state, publishers=size)
        into = {"state": {0: {"exp_avg": tensors}}, "ranks": {}}
        session.fetch("nested", out=into)
        assert into["ranks"] == dict.fromkeys(range(size), size)
        for name, tensor in tensors.items():
            assert torch.equal(tensor.to_local(), -before[name]), name
        dist.barrier()
    dist.barrier()
    dist.destroy_process_group()


# Forking spares each rank the import of PyTorch.
torch.multiprocessing.start_processes(run, nprocs=size, start_method="fork")
"""


@pytest.mark.parametrize(
    ("grid", "rows"), [("2,2", "50257,8,5,3"), ("4,2", "17,9,3"), ("2,3", "7,13"), ("2,2,2", "9")]
)
def test_fsdp_over_tensor_parallelism_with_uneven_rows(programs, isolated, tmp_path, grid, rows):
    command = sys.executable, programs.write(RANKS), tmp_path / "store", grid, rows
    env = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    programs.finish(programs.launch(*isolated, *command, env=env), quiet=False)

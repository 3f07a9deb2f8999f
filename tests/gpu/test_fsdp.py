"""The sharded state dict of an FSDP2 model is published and fetched as it is."""

import pytest
import torch
import torch.distributed as dist
from checks import assert_on_this_gpu, assert_same
from peer_process import meet
from peers import has_second_gpu, run
from process_group import process_group
from samples import cast

pytestmark = pytest.mark.skipif(
    not (dist.is_available() and dist.is_nccl_available()), reason="this PyTorch has no NCCL"
)


@pytest.fixture(scope="module")
def trio(processes):
    return [*processes.start_pair(), processes.start(second=True)]


def make_model(seed):
    """Two ranks split its rows unevenly, and the second has none of the last layer."""
    torch.manual_seed(seed)
    sizes = (512, 1025), (1025, 768), (768, 1)
    return torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes))


def full_weights(seed):
    return dict(make_model(seed).state_dict())


def make_sharded_model(seed, group):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(group, "cuda")  # `init_device_mesh` would put NCCL for gloo.
    model = make_model(seed).to("cuda")
    for module in *model, model:
        fully_shard(module, mesh=mesh)
    return model


@pytest.mark.parametrize("ranks", [2, 1])
def test_shards_are_fetched_whole_and_filled_again(trio, tmp_path, ranks):
    # NCCL refuses two ranks on one GPU. Sharding and the state dict need no collective.
    backend = "nccl" if ranks == 1 or has_second_gpu() else "gloo"

    def trainer(session):
        rank = int(session.worker_name.rpartition(":")[2])
        with process_group(backend, tmp_path, rank, ranks) as group:
            model = make_sharded_model(1, group)
            if backend == "nccl":  # FSDP then has gathered and freed the whole parameters.
                model(torch.ones(4, 512, device="cuda")).sum().backward()
            state = model.state_dict()
            assert_on_this_gpu(*(tensor.to_local() for tensor in state.values()))
            session.publish("pinned", state, publishers=ranks)
            session.publish("gpu", model, publishers=ranks, dtype=torch.bfloat16, device="cuda")
            with session.publish("borrowed", state, publishers=ranks, copy=False):
                meet()
                meet()
            session.fetch("new", out=model)
            for name, whole in full_weights(2).items():
                rows = -(-len(whole) // ranks)
                expected = whole[rank * rows : (rank + 1) * rows]
                assert_same(model.state_dict()[name].to_local(), expected, name)
            meet()

    def reader(session):
        expected = full_weights(1)
        rounded = cast(expected, torch.bfloat16)
        meet()
        for name in "pinned", "borrowed":
            assert_same(session.fetch(name, device="cuda"), expected)
            model = make_model(0).to("cuda", torch.bfloat16)
            session.fetch(name, out=model, cast=True)
            assert_same(model.state_dict(), rounded)
        assert_same(session.fetch("gpu", device="cuda"), rounded)
        session.publish("new", make_model(2).to("cuda"), copy=False)
        meet()
        meet()

    run([*trio[:ranks], trio[2]], *[trainer] * ranks, reader)

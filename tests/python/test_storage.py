"""PyTorch frees and moves bytes under tensors that the library still uses."""

import mmap
import threading
import weakref

import pytest
import torch
from conftest import eventually

import tensorferry as ferry

SHAPE = 256, 1024  # Large enough for its memory to be unmapped when it is freed.


def sevens(shape=SHAPE):
    return torch.full(shape, 7.0)


def free(tensor):
    tensor.untyped_storage().resize_(0)


def share(tensor):
    tensor.share_memory_()


def replace(tensor):
    tensor.data = tensor.clone()


def is_held(tensor):
    return not tensor.untyped_storage().resizable()


def is_watched(tensor):
    return weakref.getweakrefcount(tensor) > 0


@pytest.fixture
def unheld(monkeypatch):
    """As with a PyTorch that lacks the private call."""
    monkeypatch.setattr(torch.UntypedStorage, "_swap_data_ptr_", property())


@pytest.mark.parametrize("change", [share, replace])
def test_sources_keep_their_bytes(pair, change):
    sent, published, fed = sevens(), sevens(), sevens()
    graph = ferry.Graph()
    x = graph.placeholder("float32")
    y = graph.identity(x, device="b/0")
    pair.b.extend(graph)
    step = pair.a.make_callable(y, feeds=x).irun(fed)
    sending = pair.a.isend("x", sent, to="b/0")
    pair.a.publish("p", {"w": published}, copy=False)
    for tensor in sent, published, fed:
        with pytest.raises(RuntimeError, match="not resizable"):
            free(tensor)
        change(tensor)
        tensor.fill_(-1)
    for got in pair.b.recv("x", source="a/0"), pair.b.fetch("p")["w"], step.wait():
        assert (got == 7).all()
    sending.wait()


def test_array_of_a_tensor_keeps_its_bytes(pair):
    tensor = sevens()
    sending = pair.a.isend("x", tensor.numpy()[1:], to="b/0")
    share(tensor)
    assert (pair.b.recv("x", source="a/0") == 7).all()
    sending.wait()


def test_storage_is_its_owners_again_once_the_last_use_has_ended(pair):
    tensor = sevens()
    uses = [
        pair.a.publish("p", {"w": tensor}, copy=False).retire,
        pair.a.expose("kv", tensor[:8]).close,
        pair.a._worker.register(tensor).close,
    ]
    sending = pair.a.isend("x", tensor, to="b/0")
    pair.b.recv("x", source="a/0")
    for end in uses:
        end()
        assert is_held(tensor)
    eventually(sending.done)
    assert not is_held(tensor)
    assert (tensor == 7).all()
    free(tensor)


def test_storage_is_not_held_by_a_snapshot_a_failure_or_a_displaced_version(pair):
    tensor = sevens()
    snapshot = pair.a.publish("p", {"w": tensor})
    assert not is_held(tensor)
    calls = [
        lambda: pair.a.publish("p", {"w": tensor}, copy=False),
        lambda: pair.a.send("x", {"w": tensor, "other": "text"}, to="b/0"),
        lambda: pair.a.recv("x", source="b/0", out=tensor, timeout=0),
        lambda: pair.a.ifetch("none", out={"w": tensor}, serve=True, timeout=0).wait(),
        lambda: pair.a.expose("kv", tensor, block_dim=5),
    ]
    for call in calls:
        with pytest.raises((ferry.Error, TypeError)) as kept:
            call()
        assert not is_held(tensor), kept
    served = pair.b.fetch("p", version=snapshot.version, out={"w": tensor}, serve=True)
    assert is_held(tensor)
    pair.b.fetch("p", out={"w": tensor})
    assert (served.retired, is_held(tensor)) == (True, False)


@pytest.mark.parametrize("shape", [(2, 2), SHAPE])
@pytest.mark.parametrize("change", [share, replace])
def test_destination_that_has_left_its_memory_fails_by_name(pair, change, shape):
    received, fetched, read = (torch.zeros(shape) for _ in range(3))
    receiving = pair.b.irecv("x", source="a/0", out={"w": received})
    fetching = pair.b.ifetch("p", out={"w": fetched})
    pair.a.expose("kv", {"w": sevens(shape)})
    prepared = pair.b.open("kv", owner="a/0").prepare_read({"w": read}, index=[0, 1])
    for tensor in received, fetched, read:
        change(tensor)
    sending = pair.a.isend("x", {"w": sevens(shape)}, to="b/0")
    pair.a.publish("p", {"w": sevens(shape)})
    for finish in receiving.wait, fetching.wait, prepared.run:
        with pytest.raises(ferry.Error, match='"w" has freed or left'):
            finish()
    assert (pair.b.recv("x", source="a/0", out={"w": received})["w"] == 7).all()
    sending.wait()


@pytest.mark.parametrize("shape", [(2, 2), SHAPE])
@pytest.mark.parametrize("change", [share, replace])
def test_pool_stops_serving_memory_that_its_tensor_has_left(pair, change, shape):
    layers = {"k": sevens(shape), "v": sevens(shape)}
    pair.a.expose("kv", layers, writable=True)
    remote, out = pair.b.open("kv", owner="a/0"), torch.zeros(shape)
    change(layers["v"])
    assert (remote.read({"k": out}, index=[0, 1])["k"][:2] == 7).all()
    for move in remote.read, remote.write:
        with pytest.raises(ferry.Error, match='"v" has freed or left'):
            move({"v": out}, index=[0, 1])


@pytest.mark.usefixtures("unheld")
@pytest.mark.parametrize("change", [free, share])
def test_bytes_that_cannot_be_held_fail_their_transfers_by_name(pair, change):
    sent, published, exposed, received = (sevens() for _ in range(4))
    sending = pair.a.isend("x", {"w": sent}, to="b/0")
    pair.a.publish("p", {"w": published}, copy=False)
    pair.a.expose("kv", {"w": exposed})
    receiving = pair.a.irecv("y", source="b/0", out={"w": received})
    for tensor in sent, published, exposed, received:
        change(tensor)
    waiting, answer = pair.b.irecv("x", source="a/0"), pair.b.isend("y", {"w": sevens()}, to="a/0")
    for finish in (
        sending.wait,
        lambda: pair.b.fetch("p"),
        lambda: pair.b.open("kv", owner="a/0").read({"w": sevens()}, index=[0]),
        receiving.wait,
    ):
        with pytest.raises(ferry.Error, match='"w" has freed or left'):
            finish()
    assert not waiting.done()
    answer.cancel()


def test_shared_storage_stays_shared(pair):
    tensor = sevens().share_memory_()
    with pair.a.expose("kv", tensor):
        assert tensor.is_shared()
        assert (pair.b.open("kv", owner="a/0").read(torch.zeros(SHAPE), index=[3])[0] == 7).all()


def test_small_destination_that_another_thread_frees_is_not_written(pair):
    out = torch.zeros(4)
    pair.cross(torch.zeros(1))

    def free_then_send():
        eventually(lambda: is_watched(out))
        free(out)
        pair.a.send("x", sevens((4,)), to="b/0")

    thread = threading.Thread(target=free_then_send)
    thread.start()
    with pytest.raises(ferry.Error, match="has freed or left"):
        pair.b.recv("x", source="a/0", out=out)
    thread.join()


def test_tensor_beyond_its_storage_is_refused(pair):
    tensor = sevens()
    tensor.untyped_storage().resize_(16)
    for send in pair.a.send, pair.a.isend:
        with pytest.raises(ferry.InvalidArgument, match="smaller than the tensor"):
            send("x", tensor, to="b/0")


def test_fsdp_cannot_free_borrowed_parameters(master, programs):
    programs.run(
        """
        import sys, pytest, torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import init_device_mesh
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        session = ferry.Worker("trainer/0", sys.argv[1]).join("test")
        for copy in True, False:
            model = torch.nn.Linear(512, 512, bias=False)
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
            model.unshard()
            with torch.no_grad():
                model.weight.fill_(7)
            published = session.publish("p", dict(model.named_parameters()), copy=copy)
            if copy:
                model.reshard()
            else:
                with pytest.raises(RuntimeError, match="not resizable"):
                    model.reshard()
            assert (session.fetch("p")["weight"] == 7).all()
            published.retire()
        """,
        master.address,
        quiet=False,
    )


def test_sending_fresh_tensors_does_not_grow_the_heap(pair, programs):
    """Anything small that outlived a send would keep glibc from using a freed tensor's place."""
    sender = programs.start(
        f"""
        import torch
        resident = lambda: int(open("/proc/self/statm").read().split()[1])
        session = ferry.Worker("c/0", "{pair.master.address}").join("test")
        before, sends = resident(), []
        for fill in range(200):
            batch = {{"x": torch.full((1 << 20,), fill, dtype=torch.int32), "y": torch.ones(64)}}
            sends.append(session.isend("x", batch, to="b/0"))
            if len(sends) > 2:
                sends.pop(0).wait()
        ferry.wait(sends)
        print(resident() - before)
        """
    )
    for fill in range(200):
        assert pair.b.recv("x", source="c/0")["x"][-1] == fill
    grown = int(programs.finish(sender)) * mmap.PAGESIZE
    assert grown < 100 * (4 << 20)


def test_copy_on_write_destination_leaves_its_twin(pair):
    twin = torch.zeros(4)
    out = torch._lazy_clone(twin)
    assert (pair.cross(sevens((4,)), out=out) == 7).all()
    assert (twin == 0).all()

"""Memory that its owner has released is not served, and goes back to the GPU."""

import time

import pytest
import torch
from checks import assert_same, eventually
from offers import offer, take
from peer_process import meet
from peers import run
from samples import MIB, on_gpu, random_bits

import tensorferry as ferry

ALLOCATORS = "default", "expandable"
SHAPE = 24, MIB
LARGE = 512 * MIB  # Enough to stand out from what other processes allocate and free.

pytestmark = pytest.mark.parametrize("allocator", ALLOCATORS)


@pytest.fixture(scope="module")
def pairs(processes):
    return {allocator: processes.start_pair(allocator) for allocator in ALLOCATORS}


def counting_from(start):
    return torch.arange(start, start + LARGE // 4, dtype=torch.int32, device="cuda").view(64, -1)


def regained_by_emptying_the_cache(seconds):
    """The largest rise of the GPU's free memory. Other processes lower it too, at any time."""
    lowest, rise = torch.cuda.mem_get_info()[0], 0
    torch.cuda.empty_cache()
    deadline = time.monotonic() + seconds
    while True:
        free = torch.cuda.mem_get_info()[0]
        lowest, rise = min(lowest, free), max(rise, free - lowest)
        if rise > 0.75 * LARGE or time.monotonic() > deadline:
            return rise
        time.sleep(0.005)


@pytest.mark.parametrize("way", ["borrowed", "pool"])
@pytest.mark.parametrize("then", ["reused", "unmapped"])
@pytest.mark.parametrize(
    ("transport", "was_read"), [("shm", False), ("shm", True), ("tcp", True)], ids=str
)
def test_a_storage_that_was_resized_is_refused(pairs, allocator, way, then, transport, was_read):
    def owner(session):
        tensor = on_gpu(SHAPE, 1)
        end = offer(session, way, {"x": tensor})
        meet()
        tensor.untyped_storage().resize_(0)
        if then == "unmapped":
            torch.cuda.empty_cache()
        else:
            successor = on_gpu(SHAPE, 2)
        meet()
        meet()
        end()
        if then == "reused":
            assert_same(successor, random_bits(SHAPE, 2))
        session.send("afterwards", on_gpu(SHAPE, 3).bitwise_not_(), to="reader/0")

    def reader(session):
        out = {"x": on_gpu(SHAPE, 0)}
        if was_read:
            assert_same(take(session, way, out)["x"], random_bits(SHAPE, 1))
        meet()
        meet()
        with pytest.raises(ferry.Error) as raised:
            take(session, way, out)
        assert raised.value.code == "FAILED_PRECONDITION", raised.value
        meet()
        session.recv("afterwards", source="owner/0", out=out["x"])
        assert_same(out["x"], ~random_bits(SHAPE, 3))

    run(pairs[allocator], owner, reader, transport=transport)


@pytest.mark.parametrize("way", ["send", "borrowed", "pool"])
def test_the_gpu_gets_memory_back_that_a_peer_has_read(pairs, allocator, way):
    # Nothing retires a sent tensor, so its receiver may keep it mapped for a while.
    seconds = 4 if way == "send" else 1

    def owner(session):
        rises = []
        while len(rises) < 3 and max(rises, default=0) <= 0.75 * LARGE:
            session.send("again", torch.tensor(True), to="reader/0")
            end = offer(session, way, {"x": counting_from(len(rises))}, f"x{len(rises)}")
            meet()
            end()
            del end
            eventually(lambda: torch.cuda.memory_allocated() < LARGE, "the tensor is freed")
            rises.append(regained_by_emptying_the_cache(seconds))
        session.send("again", torch.tensor(False), to="reader/0")
        assert max(rises) > 0.75 * LARGE, f"only {[rise // MIB for rise in rises]} MiB came back"

    def reader(session):
        out, attempt = {"x": counting_from(-1)}, 0
        while session.recv("again", source="owner/0"):
            take(session, way, out, f"x{attempt}")
            is_right = torch.equal(out["x"], counting_from(attempt))
            assert is_right
            attempt += 1
            meet()

    run(pairs[allocator], owner, reader)


@pytest.mark.parametrize("way", ["send", "borrowed", "pool"])
def test_an_address_that_is_allocated_again_gives_the_new_bytes(pairs, allocator, way):
    seeds = range(1, 7)

    def owner(session):
        addresses = set()
        for seed in seeds:
            tensor = on_gpu(SHAPE, seed)
            addresses.add(tensor.data_ptr())
            end = offer(session, way, {"x": tensor}, f"x{seed}")
            meet()
            end()
            del tensor, end
            eventually(lambda: torch.cuda.memory_allocated() < MIB, "the tensor is freed")
            torch.cuda.empty_cache()
        meet()
        if len(addresses) == len(seeds):
            pytest.skip("the driver never gave the same address twice")

    def reader(session):
        out = {"x": on_gpu(SHAPE, 0)}
        for seed in seeds:
            take(session, way, out, f"x{seed}")
            meet()
            assert_same(out["x"], random_bits(SHAPE, seed), f"allocation {seed}")
        meet()

    run(pairs[allocator], owner, reader)

"""PyTorch's other allocators, at both ends: expandable segments, and cudaMallocAsync."""

import pytest
import torch
from checks import assert_on_this_gpu, assert_path, assert_same
from offers import offer, take, take_allocated
from peer_process import meet
from peers import run
from samples import MIB, on_gpu, random_bits, weights

ALLOCATORS = "expandable", "async"
# An expandable segment is mapped in pieces of 20 MiB, and rows of this size straddle their ends.
ROW = MIB + 4096

pytestmark = pytest.mark.parametrize("allocator", ALLOCATORS)


@pytest.fixture(scope="module")
def pairs(processes):
    return {allocator: processes.start_pair(allocator) for allocator in ALLOCATORS}


def spanning(rows, seed, device="cuda"):
    """The first tensor keeps the second from beginning where a piece does."""
    sizes = {"before": 64 << 10, "large": ROW}
    return {name: random_bits((rows, size), seed, device=device) for name, size in sizes.items()}


def assert_allocator_and_path(session, peer, allocator, transport="shm"):
    if allocator == "expandable":
        assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        assert_path(session, peer, transport)
    else:  # The driver cannot export its default pool, so the path may report a further copy.
        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
        path = session.path_to(peer)
        assert path.gpu == ("cuda_ipc" if transport == "shm" else "staged"), path


@pytest.mark.parametrize(
    ("way", "transport"), [("send", "shm"), ("borrowed", "shm"), ("pool", "shm"), ("send", "tcp")]
)
def test_large_tensors_arrive_also_after_reallocation(pairs, allocator, way, transport):
    row_counts = 50, 50, 70, 30

    def owner(session):
        for seed, rows in enumerate(row_counts, 1):
            tensors = spanning(rows, seed)
            end = offer(session, way, tensors, f"x{seed}")
            meet()
            end()
            assert_allocator_and_path(session, "reader/0", allocator, transport)
            del tensors, end
            torch.cuda.empty_cache()

    def reader(session):
        for seed, rows in enumerate(row_counts, 1):
            out = take(session, way, spanning(rows, 0), f"x{seed}")
            meet()
            assert_same(out, spanning(rows, seed, "cpu"))
            assert_allocator_and_path(session, "owner/0", allocator, transport)
            del out
            torch.cuda.empty_cache()

    run(pairs[allocator], owner, reader, transport=transport)


@pytest.mark.parametrize("way", ["send", "snapshot", "gpu_snapshot", "borrowed"])
def test_strided_and_small_tensors_arrive_as_results(pairs, allocator, way):
    def owner(session):
        end = offer(session, way, weights(1, "cuda") | {"small": on_gpu(100, 1)})
        meet()
        end()

    def reader(session):
        results = take_allocated(session, way)
        meet()
        assert_on_this_gpu(*results.values())
        assert_same(results, weights(1) | {"small": random_bits(100, 1)})
        assert_allocator_and_path(session, "owner/0", allocator)

    run(pairs[allocator], owner, reader)


def test_a_pool_can_be_written_while_its_owner_allocates_and_frees(pairs, allocator):
    shape = 50, ROW

    def owner(session):
        before, layer = on_gpu(shape, 0), on_gpu(shape, 0)
        with session.expose("x", layer, writable=True):
            meet()
            assert_same(layer, random_bits(shape, 1))
            after = on_gpu(shape, 3)
            del before
            torch.cuda.empty_cache()
            meet()
            meet()
        assert_same(layer, random_bits(shape, 2))
        assert_same(after, random_bits(shape, 3))
        assert_allocator_and_path(session, "writer/0", allocator)

    def writer(session):
        pool = session.open("x", owner="owner/0")
        pool.write(on_gpu(shape, 1), index=range(shape[0]))
        meet()
        meet()
        pool.write(on_gpu(shape, 2), index=range(shape[0]))
        meet()

    run(pairs[allocator], owner, writer)

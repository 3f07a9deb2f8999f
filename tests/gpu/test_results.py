"""What a receive or a fetch allocates on a GPU comes from PyTorch's allocator."""

import contextlib
import time

import pytest
import torch
from checks import PAUSE, assert_on_this_gpu, assert_same, eventually, give_time
from gate import Gate
from offers import offer, take_allocated
from peer_process import meet
from peers import run
from samples import MIB, on_gpu, random_bits

import tensorferry as ferry

SIZE = 16 * MIB  # PyTorch gives a block of this size a segment of its own.
LARGE = 4 * SIZE
either_way = pytest.mark.parametrize("way", ["send", "borrowed"], ids=["recv", "fetch"])


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def wait_until_results_are_freed():
    eventually(lambda: torch.cuda.memory_allocated() < SIZE, "PyTorch has the memory back")


def start_with_an_empty_cache():
    wait_until_results_are_freed()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def limited_to(size):
    """PyTorch's allocator may take only so much more from the GPU."""
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def owner_of_large_tensor(way):
    def owner(session):
        end = offer(session, way, {"x": on_gpu(LARGE, 1)})
        meet()
        end()

    return owner


@either_way
def test_pytorch_counts_a_result_until_it_is_dropped(pair, transport, way):
    def reader(session):
        start_with_an_empty_cache()
        result = take_allocated(session, way)["x"]
        assert torch.cuda.memory_allocated() >= LARGE
        assert_on_this_gpu(result)
        view = result[5:]
        del result
        time.sleep(PAUSE)
        assert torch.cuda.memory_allocated() >= LARGE
        assert_same(view, random_bits(LARGE, 1)[5:])
        del view
        wait_until_results_are_freed()
        meet()

    run(pair, owner_of_large_tensor(way), reader, transport=transport)


@either_way
@pytest.mark.parametrize("blocks", [1, 4])
def test_a_result_takes_its_room_from_pytorchs_cache(pair, way, blocks):
    def reader(session):
        start_with_an_empty_cache()
        cached = [empty(LARGE // blocks) for _ in range(blocks)]
        del cached
        assert torch.cuda.memory_reserved() >= LARGE
        with limited_to(LARGE // 2):
            result = take_allocated(session, way)["x"]
            assert torch.cuda.memory_allocated() >= LARGE
        assert_same(result, random_bits(LARGE, 1))
        meet()

    run(pair, owner_of_large_tensor(way), reader)


@either_way
def test_a_result_that_does_not_fit_can_be_taken_later(pair, transport, way):
    def reader(session):
        start_with_an_empty_cache()
        with limited_to(LARGE // 2), pytest.raises(ferry.ResourceExhausted):
            take_allocated(session, way)
        assert_same(take_allocated(session, way)["x"], random_bits(LARGE, 1))
        meet()

    run(pair, owner_of_large_tensor(way), reader, transport=transport)


@pytest.mark.parametrize("kind", ["default", "side"])
@pytest.mark.parametrize("posted", ["before", "after"])
def test_a_freed_block_that_its_stream_still_reads_is_not_overwritten(pair, kind, posted):
    """If the receive is posted before, its block was in use only after the call had returned."""

    def sender(session):
        tensor = on_gpu(SIZE, 1)
        session.send("first", tensor, to="receiver/0")
        meet()
        session.send("x", tensor, to="receiver/0")

    def receiver(session):
        start_with_an_empty_cache()
        stream = torch.cuda.default_stream() if kind == "default" else torch.cuda.Stream()
        with torch.cuda.stream(stream):
            block, saved = on_gpu(SIZE, 2), on_gpu(SIZE, 3)
            session.recv("first", source="sender/0", out=saved)
            if posted == "before":
                received = session.irecv("x", source="sender/0", device="cuda")
            with Gate():
                saved.copy_(block)
                del block
                if posted == "after":
                    received = session.irecv("x", source="sender/0", device="cuda")
                meet()
                give_time(received)
            assert_same(received.wait(), random_bits(SIZE, 1), "the result")
            assert_same(saved, random_bits(SIZE, 2), "the freed block")

    run(pair, sender, receiver)


@either_way
@pytest.mark.parametrize("taker", ["receive", "empty"])
def test_a_dropped_result_is_not_reused_while_a_side_stream_reads_it(pair, way, taker):
    def owner(session):
        end = offer(session, way, {"x": on_gpu(SIZE, 1)})
        if taker == "receive":
            session.send("next", on_gpu(SIZE, 2), to="reader/0")
        meet()
        end()

    def reader(session):
        start_with_an_empty_cache()
        saved, side, others = on_gpu(SIZE, 0), torch.cuda.Stream(), []
        result = take_allocated(session, way)["x"]
        address = result.data_ptr()
        with Gate(side.cuda_stream):
            with torch.cuda.stream(side):
                saved.copy_(result)
            del result
            for _ in range(6):
                time.sleep(PAUSE / 6)
                if taker == "empty":
                    others.append(empty(SIZE).fill_(0))
            if taker == "receive":
                received = session.irecv("next", source="owner/0", device="cuda")
                give_time(received)
        side.synchronize()
        assert_same(saved, random_bits(SIZE, 1), "the dropped result")
        assert address not in [other.data_ptr() for other in others]
        if taker == "receive":
            assert_same(received.wait(), random_bits(SIZE, 2), "the next result")
        meet()

    run(pair, owner, reader)

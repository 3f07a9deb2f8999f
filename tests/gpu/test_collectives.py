"""An owner serves its first fetch while an NCCL collective waits."""

import pytest
import torch
import torch.distributed as dist
from checks import assert_same
from gate import Gate
from offers import offer, take
from peer_process import meet
from peers import has_second_gpu, run
from process_group import process_group
from samples import on_gpu, random_bits, weights

pytestmark = [
    pytest.mark.skipif(
        not (dist.is_available() and dist.is_nccl_available()), reason="this PyTorch has no NCCL"
    ),
    pytest.mark.parametrize("way", ["snapshot", "borrowed"]),
]


def test_a_collective_behind_a_spinning_kernel_holds_up_no_fetch(fresh, partner, tmp_path, way):
    def owner(session):
        with process_group("nccl", tmp_path):
            gathered, earlier, part = (on_gpu(4096, seed) for seed in range(3))
            dist.all_gather_into_tensor(gathered, earlier, async_op=True).wait()  # To warm up.
            torch.cuda.synchronize()
            end = offer(session, way, weights(1, "cuda"))
            with Gate():
                collective = dist.all_gather_into_tensor(gathered, part, async_op=True)
                collective.wait()  # Only the stream waits.
                meet()
                meet()
                was_waiting = not collective.is_completed()
            assert was_waiting
            assert_same(gathered, random_bits(4096, 2))
            end()

    def reader(session):
        out = weights(0, "cuda")
        meet()
        take(session, way, out)
        meet()
        assert_same(out, weights(1))

    run([fresh, partner], owner, reader)


@pytest.mark.skipif(not has_second_gpu(), reason="two NCCL ranks need two GPUs with peer access")
def test_a_reader_may_fetch_before_it_joins_the_owners_barrier(fresh, partner, tmp_path, way):
    def owner(session):
        with process_group("nccl", tmp_path, 0, 2):
            dist.barrier()  # The first one connects the ranks.
            end = offer(session, way, weights(1, "cuda"))
            barrier = dist.barrier(async_op=True)
            meet()
            barrier.wait()
            torch.cuda.synchronize()
            end()

    def reader(session):
        with process_group("nccl", tmp_path, 1, 2):
            out = weights(0, "cuda")
            dist.barrier()
            meet()
            try:
                session.fetch("x", out=out, timeout=8)
            finally:
                dist.barrier()
            assert_same(out, weights(1))

    run([fresh, partner], owner, reader)

"""A transfer starts after the work that is on its stream."""

import pytest
import torch
from checks import assert_same, assert_stays_pending
from gate import Gate
from peer_process import meet
from peers import run
from samples import MIB, on_gpu, random_bits

SIZE = 4 * MIB


def stream_of(kind):
    return torch.cuda.default_stream() if kind == "default" else torch.cuda.Stream()


def call_on(stream, kind, function, *arguments, **options):
    if kind == "named":
        return function(*arguments, **options, stream=stream)
    with torch.cuda.stream(stream):
        return function(*arguments, **options)


@pytest.mark.parametrize("kind", ["default", "current", "named"])
def test_a_send_waits_for_the_work_that_fills_its_tensor(pair, transport, kind):
    def sender(session):
        tensor, new, stream = on_gpu(SIZE, 0), on_gpu(SIZE, 1), stream_of(kind)
        session.send("first", tensor, to="receiver/0")
        with Gate(stream.cuda_stream):
            call_on(stream, "current", tensor.copy_, new)
            sent = call_on(stream, kind, session.isend, "x", tensor, to="receiver/0")
            assert_stays_pending(sent)
        sent.wait()

    def receiver(session):
        out = on_gpu(SIZE, 2)
        with torch.cuda.stream(torch.cuda.Stream()):
            session.recv("first", source="sender/0", out=out)
            assert_same(session.recv("x", source="sender/0", out=out), random_bits(SIZE, 1))

    run(pair, sender, receiver, transport=transport)


@pytest.mark.parametrize("kind", ["default", "current", "named"])
def test_a_receive_waits_for_the_work_that_uses_its_tensor(pair, transport, kind):
    def sender(session):
        with torch.cuda.stream(torch.cuda.Stream()):
            session.send("first", on_gpu(SIZE, 0), to="receiver/0")
            session.send("x", on_gpu(SIZE, 1), to="receiver/0")

    def receiver(session):
        out, saved, other = (on_gpu(SIZE, seed) for seed in (2, 3, 4))
        stream = stream_of(kind)
        session.recv("first", source="sender/0", out=out)
        with Gate(stream.cuda_stream):
            with torch.cuda.stream(stream):
                saved.copy_(out)
                out.copy_(other)
            received = call_on(stream, kind, session.irecv, "x", source="sender/0", out=out)
            assert_stays_pending(received)
        received.wait()
        with torch.cuda.stream(torch.cuda.Stream()):  # Any stream may use it at once.
            assert_same(out, random_bits(SIZE, 1))
        stream.synchronize()
        assert_same(saved, random_bits(SIZE, 0))

    run(pair, sender, receiver, transport=transport)


@pytest.mark.parametrize("size", [256, SIZE], ids=["eager", "large"])
@pytest.mark.parametrize("kind", ["default", "side"])
def test_a_pinned_tensor_is_sent_after_its_download(pair, transport, kind, size):
    def sender(session):
        pinned, new = random_bits(size, 0).pin_memory(), on_gpu(size, 1)
        with torch.cuda.stream(stream_of(kind)), Gate():
            stream = torch.cuda.current_stream()
            assert (stream.cuda_stream == 0) == (kind == "default")
            pinned.copy_(new, non_blocking=True)
            sent = session.isend("x", pinned, to="receiver/0", stream=stream)
            assert_stays_pending(sent)
        sent.wait()

    def receiver(session):
        assert_same(session.recv("x", source="sender/0"), random_bits(size, 1))

    run(pair, sender, receiver, transport=transport)


@pytest.mark.parametrize("device", [None, "cuda"])
@pytest.mark.parametrize("kind", ["default", "side"])
def test_a_snapshot_is_taken_at_its_place_in_the_stream(pair, kind, device):
    def owner(session):
        tensor, new, later = (on_gpu(SIZE, seed) for seed in range(3))
        session.publish("w", {"x": tensor}, version=1, device=device).retire()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream_of(kind)), Gate():
            tensor.copy_(new)
            session.publish("w", {"x": tensor}, version=2, device=device)
            tensor.copy_(later)
            meet()
            meet()
        torch.cuda.synchronize()

    def reader(session):
        out = {"x": on_gpu(SIZE, 3)}
        meet()
        fetched = session.ifetch("w", version=2, out=out)
        assert_stays_pending(fetched)
        meet()
        assert_same(fetched.wait()["x"], random_bits(SIZE, 1))

    run(pair, owner, reader)

"""Nothing that the library does breaks the capture of a CUDA graph."""

import contextlib
import time
from concurrent import futures

import pytest
import torch
from checks import PAUSE, assert_same, eventually, give_time
from gate import Gate
from peer_process import CALL_LIMIT, meet
from peers import run
from samples import MIB, on_gpu, random_bits, weights

import tensorferry as ferry

SIZE = 16 * MIB
KINDS = "receive", "allocate", "send", "serve"
# Seconds of a capture that a transfer which allocates is given. It may also wait for its end.
ALLOCATION_TIME = 1


class Capture:
    """A graph with work before and after whatever happens in `running`."""

    def __init__(self):
        self._input = torch.arange(1000, device="cuda")
        self._output = (self._input + 1) * 3  # Loads the kernels.
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()

    @contextlib.contextmanager
    def running(self, synchronizes=True):
        with torch.cuda.graph(self._graph) if synchronizes else self._begun_at_once():
            between = self._input + 1
            yield
            self._output = between * 3

    @contextlib.contextmanager
    def _begun_at_once(self):
        """`torch.cuda.graph` would first wait for the GPU."""
        with torch.cuda.stream(torch.cuda.Stream()):
            self._graph.capture_begin()
            try:
                yield
            finally:
                self._graph.capture_end()

    def assert_replays(self):
        for start in 5, 70:
            values = torch.arange(start, start + 1000)
            self._input.copy_(values)
            self._graph.replay()
            assert_same(self._output, (values + 1) * 3, "the graph's output")


def sender_of(count):
    def sender(session):
        tensor = on_gpu(SIZE, 1)
        for _ in range(count):
            session.send("x", tensor, to="capturer/0")

    return sender


def receive_results(session, count):
    return [session.recv("x", source="sender/0", device="cuda") for _ in range(count)]


def wait_until_results_are_freed():
    eventually(lambda: torch.cuda.memory_allocated() < SIZE, "PyTorch has the memory back")


def roles_with_transfers(kinds):
    """The capturer begins these transfers, and the other end joins them during the capture."""

    def capturer(session):
        capture, out, tensors = Capture(), weights(0, "cuda"), weights(2, "cuda")
        transfers = []
        if "receive" in kinds:
            transfers.append(session.irecv("receive", source="other/0", out=out))
        if "allocate" in kinds:
            allocated = session.irecv("allocate", source="other/0", device="cuda")
        if "send" in kinds:
            transfers.append(session.isend("send", tensors, to="other/0"))
        if "serve" in kinds:
            publication = session.publish("serve", tensors, copy=False)
        with capture.running():
            meet()
            ferry.wait(transfers)
            if "serve" in kinds:
                publication.wait_fetched()
            if "allocate" in kinds:
                give_time(allocated, ALLOCATION_TIME)
        capture.assert_replays()
        if "receive" in kinds:
            assert_same(out, weights(1))
        if "allocate" in kinds:
            assert_same(allocated.wait(), weights(1))

    def other(session):
        tensors = weights(1, "cuda")
        meet()
        if "receive" in kinds:
            session.send("receive", tensors, to="capturer/0")
        if "send" in kinds:
            assert_same(session.recv("send", source="capturer/0", device="cuda"), weights(2))
        if "serve" in kinds:
            assert_same(session.fetch("serve", device="cuda"), weights(2))
        if "allocate" in kinds:
            session.send("allocate", tensors, to="capturer/0")

    return capturer, other


def test_the_first_transfers_may_run_during_a_capture(fresh, pair, transport):
    run([fresh, pair[1]], *roles_with_transfers(KINDS), transport=transport)


@pytest.mark.parametrize("kind", KINDS)
def test_a_transfer_may_run_during_a_capture(pair, transport, kind):
    run(pair, *roles_with_transfers([kind]), transport=transport)


def test_another_thread_may_begin_transfers_during_a_capture(pair):
    def capturer(session):
        capture, out, stream = Capture(), on_gpu(SIZE, 0), torch.cuda.Stream()

        def receive():
            session.recv("x", source="sender/0", out=out, stream=stream)
            return session.recv("x", source="sender/0", device="cuda")

        with futures.ThreadPoolExecutor() as threads:
            with capture.running():
                received = threads.submit(receive)
                futures.wait([received], ALLOCATION_TIME)
            capture.assert_replays()
            assert_same(received.result(CALL_LIMIT), random_bits(SIZE, 1), "the result")
        assert_same(out, random_bits(SIZE, 1))

    run(pair, capturer, sender_of(2))


@pytest.mark.parametrize("thread", ["capturing", "other"])
def test_a_result_may_be_dropped_during_a_capture(pair, thread):
    def capturer(session):
        capture, results = Capture(), receive_results(session, 1)
        with futures.ThreadPoolExecutor() as threads, capture.running():
            if thread == "other":
                threads.submit(results.clear).result(CALL_LIMIT)
            else:
                results.clear()
            time.sleep(PAUSE)
        capture.assert_replays()
        wait_until_results_are_freed()

    run(pair, capturer, sender_of(1))


@pytest.mark.parametrize("synchronizes", [True, False])
def test_a_result_may_be_dropped_just_before_a_capture(pair, synchronizes):
    delays = 0, 0, 0, 0.0001, 0.0003, 0.001, 0.003, 0.01  # To meet the library at different points.

    def capturer(session):
        results = receive_results(session, len(delays))
        for delay in delays:
            capture = Capture()
            results.pop()
            if delay:
                time.sleep(delay)
            with capture.running(synchronizes):
                time.sleep(PAUSE / 6)
            capture.assert_replays()
        wait_until_results_are_freed()

    run(pair, capturer, sender_of(len(delays)))


def test_a_dropped_results_last_reader_may_end_during_a_capture(pair):
    def capturer(session):
        with Capture().running():  # Loads what beginning a capture needs.
            pass
        capture, results = Capture(), receive_results(session, 1)
        saved, side = on_gpu(SIZE, 0), torch.cuda.Stream()
        with Gate(side.cuda_stream) as gate:
            with torch.cuda.stream(side):
                saved.copy_(results.pop())
            with capture.running(synchronizes=False):
                gate.open()
                time.sleep(PAUSE)
        torch.cuda.synchronize()
        capture.assert_replays()
        assert_same(saved, random_bits(SIZE, 1))

    run(pair, capturer, sender_of(1))


def test_a_send_on_a_capturing_stream_is_refused(pair):
    def capturer(session):
        capture, tensor = Capture(), on_gpu(SIZE, 0)
        with capture.running(), pytest.raises(ferry.InvalidArgument, match="captur"):
            session.send("x", tensor, to="receiver/0")
        capture.assert_replays()
        session.send("x", on_gpu(SIZE, 1), to="receiver/0")

    def receiver(session):
        assert_same(session.recv("x", source="capturer/0"), random_bits(SIZE, 1))

    run(pair, capturer, receiver)

"""A reader's first transfer ends while a kernel waits on another of its streams."""

import pytest
import torch
from checks import assert_on_this_gpu, assert_same
from gate import Gate
from offers import offer, take, take_allocated
from peer_process import meet
from peers import run
from samples import cast, weights


def owner_by(way):
    def owner(session):
        end = offer(session, way, weights(1, "cuda"))
        meet()
        meet()
        end()

    return owner


def spinning_beside():
    meet()
    return Gate(torch.cuda.Stream().cuda_stream)


@pytest.mark.parametrize(("way", "transport"), [("send", "shm"), ("send", "tcp"), ("pool", "shm")])
def test_into_strided_tensors(fresh, partner, way, transport):
    def reader(session):
        out = weights(0, "cuda")
        with spinning_beside():
            take(session, way, out)
        meet()
        assert_same(out, weights(1))

    run([partner, fresh], owner_by(way), reader, transport=transport)


def test_with_a_cast(fresh, partner):
    def reader(session):
        out = weights(0, "cuda", torch.bfloat16)
        with spinning_beside():
            session.fetch("x", out=out, cast=True)
        meet()
        assert_same(out, cast(weights(1), torch.bfloat16))

    run([partner, fresh], owner_by("borrowed"), reader)


@pytest.mark.parametrize("way", ["send", "snapshot"])
def test_into_allocated_results(fresh, partner, way):
    def reader(session):
        with spinning_beside():
            results = take_allocated(session, way)
        meet()
        assert_on_this_gpu(*results.values())
        assert_same(results, weights(1))

    run([partner, fresh], owner_by(way), reader)

"""An owner serves its first transfer while one of its kernels waits."""

import logging

import pytest
from checks import assert_same, eventually
from gate import Gate
from offers import WAYS, offer, take
from peer_process import logged, meet
from peers import run
from samples import weights

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


@pytest.fixture(scope="module", autouse=True)  # So that it starts along with the others.
def with_one_connection(processes):
    return processes.start(variables={CONNECTIONS: "1"})


@pytest.mark.parametrize(
    ("way", "transport"), [*((way, "shm") for way in WAYS), ("borrowed", "tcp")]
)
def test_a_peers_first_transfer_ends_while_the_owners_kernel_spins(fresh, partner, way, transport):
    def owner(session):
        end = offer(session, way, weights(1, "cuda"))
        with Gate():
            meet()
            meet()
        end()

    def reader(session):
        out = weights(0, "cuda")
        meet()
        take(session, way, out)
        meet()
        assert_same(out, weights(1))

    run([fresh, partner], owner, reader, transport=transport)


def test_a_worker_warns_that_one_connection_makes_streams_wait(with_one_connection):
    def worker(session):
        eventually(lambda: any(CONNECTIONS in each.getMessage() for each in logged), "it warns")
        levels = {each.levelno for each in logged if CONNECTIONS in each.getMessage()}
        assert levels == {logging.WARNING}

    run([with_one_connection], worker)

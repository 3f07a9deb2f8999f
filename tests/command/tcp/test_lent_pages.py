"""The kernel reads a sender's own pages until the receiver has, even once they are taken back."""

import signal

import pytest
from conftest import eventually, freeze
from machines import needs_package
from network import Network, needs_namespaces, run
from remote import start_pair, transferring

pytestmark = [needs_namespaces, needs_package]


@pytest.mark.parametrize("size", [1 << 19, 5 << 18])
def test_a_receiver_that_hears_of_no_cancel_does_not_take_reused_pages(commands, size):
    with Network(2, rails=2) as network:
        options = {"data_interface": "rail1", "encrypt": False}
        master = {"heartbeat_interval": 2}  # Both ends are frozen for a moment.
        a, b = start_pair(commands, network, "10.89.0.1:7420", options, options, master)
        with transferring(a, b, size, 8):  # It opens the stream and its window.
            pass
        a(f"keep(data=np.full({size}, 1, np.uint8))")
        a(f"keep(sent=session.isend('y', data, to={b.name!r}))")
        with transferring(a, b, 8):  # So the announcement has come.
            pass
        freeze(a.process)
        b(f"keep(received=session.irecv('y', {a.name!r}, timeout=3))")
        freeze(b.process)
        a.process.send_signal(signal.SIGCONT)

        def unread():
            lines = network.run(1, "ss", "--tcp", "--no-header").stdout.splitlines()
            return sum(int(line.split()[1]) for line in lines)

        eventually(lambda: unread() >= size)
        run(f"ip -n {network.switch} link set port0-1 nomaster")
        a("sent.cancel()")
        assert a("sent.wait()").startswith("CANCELLED")
        a("data.fill(2)")
        b.process.send_signal(signal.SIGCONT)
        # Bytes that were copied rather than lent may arrive, but only as they were.
        outcome = b("bool((received.wait() == 1).all())")
        assert outcome is True or str(outcome).startswith(("DEADLINE_EXCEEDED", "UNAVAILABLE"))

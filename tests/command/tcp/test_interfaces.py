"""A link over several interfaces uses them all, and outlives all but one."""

import json

import pytest
from conftest import eventually
from machines import needs_package
from network import Network, needs_namespaces, run
from remote import exchange, start_pair, transferring

pytestmark = [needs_namespaces, needs_package]

MIB = 1 << 20
MASTER = "10.89.0.1:7420"


@pytest.fixture
def network():
    with Network(2, rails=3) as made:
        yield made


def sent_on(network, host, rail):
    line = f"ip -n {network.hosts[host]} -json -statistics link show rail{rail}"
    return json.loads(run(line))[0]["stats64"]["tx"]["bytes"]


def cut(network, rail, how="in the switch"):
    if how == "in the switch":  # Neither host is told.
        run(f"ip -n {network.switch} link set port0-{rail} nomaster")
    else:
        run(f"ip -n {network.hosts[0]} link set rail{rail} down")


def mend(network, rail):
    run(f"ip -n {network.switch} link set port0-{rail} master bridge{rail}")
    run(f"ip -n {network.hosts[0]} link set rail{rail} up")


def link_up(commands, network, **options):
    # The order of the two lists does not matter.
    lists = ["rail1", "rail2"], "rail2, rail1"
    a, b = start_pair(commands, network, MASTER, *({"data_interface": x} | options for x in lists))
    eventually(lambda: a.path_to(b)["interface"] == "rail1,rail2")
    return a, b


@pytest.mark.parametrize("size", [MIB // 2, 16 * MIB])
def test_each_interface_carries_a_share_by_its_speed(commands, network, size):
    network.limit(0, 1, "20mbit")
    network.limit(0, 2, "80mbit")
    a, b = link_up(commands, network)
    with transferring(a, b, size, 32 * MIB // size):
        pass
    control, slow, fast = (sent_on(network, 0, rail) / MIB for rail in range(3))
    assert control < 1
    assert 2 < slow < fast / 1.5


@pytest.mark.parametrize("encrypt", [True, False])
@pytest.mark.parametrize(
    ("rail", "how", "sending_host"),
    [
        (1, "in the switch", 0),
        (2, "in the switch", 1),
        (1, "at the host", 1),
        (2, "at the host", 0),
    ],
)
def test_a_transfer_goes_on_when_an_interface_fails_and_uses_it_again_later(
    commands, network, rail, how, sending_host, encrypt
):
    for each in 1, 2:
        network.limit(0, each, "100mbit")
    a, b = link_up(commands, network, encrypt=encrypt)
    ends = (a, b) if sending_host == 0 else (b, a)
    with transferring(*ends, 12 * MIB, 2):
        eventually(lambda: sent_on(network, sending_host, rail) > 2 * MIB)
        cut(network, rail, how)

    def is_reported():
        exchange(a, b)
        return all(
            f"over rail{rail} is down" in x.path_to(y)["fallback_reason"]
            for x, y in [(a, b), (b, a)]
        )

    eventually(is_reported)
    assert a.path_to(b)["interface"] == f"rail{3 - rail}"

    mend(network, rail)
    before = sent_on(network, 0, rail)
    eventually(lambda: exchange(a, b) or sent_on(network, 0, rail) > before + MIB)
    assert "is down" not in a.path_to(b)["fallback_reason"]


def test_small_messages_arrive_once_and_in_order_while_interfaces_fail_in_turn(commands, network):
    a, b = link_up(commands, network)
    for rail in 1, 2, 1:
        cut(network, rail)
        for ends in (a, b), (b, a):
            with transferring(*ends, 800, 2000):
                pass
        mend(network, rail)
        eventually(lambda: exchange(a, b) or a.path_to(b)["interface"] == "rail1,rail2")


def test_a_link_comes_up_with_an_interface_that_is_cut(commands, network):
    cut(network, 1)
    a, b = start_pair(commands, network, MASTER, *[{"data_interface": "rail1,rail2"}] * 2)
    exchange(a, b)
    assert a.path_to(b)["interface"] == "rail2"


def test_a_link_with_no_interface_left_fails_by_name(commands, network):
    a, b = link_up(commands, network)
    for rail in 1, 2:
        cut(network, rail)
    error = a(f"send({b.name!r}, {MIB})")
    assert error.startswith("UNAVAILABLE")
    assert "frozen or cut off" in error


def test_a_stream_that_dies_alone_holds_no_transfer_up(commands, network):
    """As when one of a network's equal paths fails."""
    a, b = start_pair(commands, network, MASTER, *[{"data_interface": "rail1"}] * 2)
    a.path_to(b)

    def connections():
        lines = network.run(0, "ss", "--tcp", "--numeric", "--no-header", "src", "10.89.1.1")
        return {line.split()[3].split(":")[1] for line in lines.stdout.splitlines()}

    before = connections()
    with transferring(a, b, 2 * MIB):
        pass
    ports = ",".join(connections() - before)
    for line in (
        "add table inet t",
        "add chain inet t in { type filter hook input priority 0 ; }",
        f"add rule inet t in tcp sport {{ {ports} }} drop",
    ):
        run(f"ip netns exec {network.hosts[1]} nft {line}")
    with transferring(a, b, 2 * MIB):
        pass

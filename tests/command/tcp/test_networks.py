"""TCP works on any network that the control plane can use, however slow."""

import json
import signal

import pytest
from conftest import eventually
from machines import needs_package
from network import Network, needs_namespaces, run
from remote import exchange, start_pair, transferring

pytestmark = [needs_namespaces, needs_package]


def on_both(network, *lines):
    """In each line, {me} and {peer} are 1 and 2, or 2 and 1."""
    for line in lines:
        for index, host in enumerate(network.hosts):
            run(f"ip netns exec {host} " + line.format(me=index + 1, peer=2 - index))


NETWORKS = {
    "second address": ("10.70.0.1", "ip address add 10.70.0.{me}/24 dev rail0"),
    "alias": ("10.70.0.1", "ip address add 10.70.0.{me}/24 dev rail0 label rail0:data"),
    "address on lo": (
        "10.70.0.1",
        "ip address add 10.70.0.{me}/32 dev lo",
        "ip route add 10.70.0.{peer} via 10.89.0.{peer} src 10.70.0.{me}",
    ),
    "multipath": (
        "10.70.0.1",
        "ip address add 10.70.0.{me}/32 dev lo",
        "sysctl -w net.ipv4.fib_multipath_hash_policy=1",
        "ip route add 10.70.0.{peer} src 10.70.0.{me} "
        "nexthop via 10.89.0.{peer} nexthop via 10.89.1.{peer}",
    ),
    "IPv6": ("[fd70::1]", "ip address add fd70::{me}/64 dev rail0 nodad"),
    "link-local IPv6": (
        "[fe80::1%rail0]",
        "ip -6 address flush dev rail0",
        "ip address add fe80::{me}/64 dev rail0 nodad",
    ),
}


@pytest.mark.parametrize("kind", NETWORKS)
def test_a_network_that_reaches_the_master_carries_tensors(commands, kind):
    master, *lines = NETWORKS[kind]
    with Network(2, rails=2) as network:
        on_both(network, *lines)
        exchange(*start_pair(commands, network, f"{master}:7420"))


@pytest.mark.parametrize("name", ["rail1", "rail1:data", "10.70.0.{me}", "FD70:0::{me}"])
def test_a_data_interface_is_a_name_an_alias_or_an_address(commands, name):
    with Network(2, rails=2) as network:
        on_both(
            network,
            "ip address add 10.70.0.{me}/24 dev rail1 label rail1:data",
            "ip address add fd70::{me}/64 dev rail1 nodad",
        )
        options = [{"data_interface": name.format(me=me)} for me in (1, 2)]
        a, b = start_pair(commands, network, "10.89.0.1:7420", *options)
        exchange(a, b)
        assert a.path_to(b)["interface"] == b.path_to(a)["interface"] == "rail1"


def test_ucx_variables_choose_the_interface_and_can_rule_tcp_out(commands):
    with Network(2, rails=2) as network:
        a, b = start_pair(commands, network, "10.89.0.1:7420", UCX_NET_DEVICES="mlx5_0:1,rail1")
        assert a.path_to(b)["interface"] == b.path_to(a)["interface"] == "rail1"
        a("os.environ.update(UCX_TLS='sm')")
        assert "UCX_TLS=sm leaves out tcp" in a("join('c/0', '10.89.0.1:7420')")


@pytest.mark.parametrize(
    ("advertised", "refusal"), [("10.89.1.{me}", "drop"), ("host-{me}", "reject")]
)
def test_data_follows_the_control_plane_when_the_masters_network_does_not_join_workers(
    commands, advertised, refusal, tmp_path
):
    hosts = tmp_path / "hosts"  # Only each name's second address works.
    hosts.write_text("".join(f"10.89.{rail}.{me} host-{me}\n" for rail in (0, 1) for me in (1, 2)))
    with Network(2, rails=2) as network:
        on_both(
            network,
            "nft add table inet t",
            "nft add chain inet t in {{ type filter hook input priority 0 ; }}",
            f"nft add rule inet t in iifname rail0 tcp flags == syn tcp dport != 7420 {refusal}",
        )
        mount = ["sh", "-c", f'mount --bind {hosts} /etc/hosts && exec "$@"', "sh"]
        network.on = lambda host, on=network.on: {"prefix": on(host)["prefix"] + mount}
        options = [
            {"listen": f"10.89.1.{me}", "advertise": advertised.format(me=me)} for me in (1, 2)
        ]
        a, b = start_pair(commands, network, "10.89.0.1:7420", *options)
        exchange(a, b)
        assert a.path_to(b)["interface"] == "rail1"


def test_a_worker_that_takes_no_connections_can_still_send_and_receive(commands):
    with Network(2) as network:
        a, b = start_pair(commands, network, "10.89.0.1:7420")
        for line in (
            "add table inet t",
            "add chain inet t in { type filter hook input priority 0 ; }",
            "add rule inet t in tcp flags == syn drop",
        ):
            run(f"ip netns exec {network.hosts[1]} nft {line}")
        assert b.path_to(a)["transport"] == "tcp"
        exchange(a, b)


@pytest.mark.parametrize(("size", "count"), [(200_000, 1), (20_000, 10)])
def test_a_peer_whose_bytes_are_arriving_is_not_frozen(commands, size, count):
    """The queue holds so much that no ping gets through within the heartbeat timeout."""
    with Network(2, rails=2) as network:
        a, b = start_pair(commands, network, "10.89.0.1:7420", *[{"data_interface": "rail1"}] * 2)
        with transferring(b, a, size, count):
            pass
        shaper = f"tc -n {network.hosts[1]} qdisc"
        run(f"{shaper} add dev rail1 root tbf rate 200kbit burst 4k limit 4m")
        with transferring(b, a, size, count):
            pass


def test_a_frozen_peer_is_noticed_while_its_kernel_still_takes_bytes(commands):
    with Network(2, rails=2) as network:
        a, b = start_pair(commands, network, "10.89.0.1:7420", *[{"data_interface": "rail1"}] * 2)
        shaper = f"tc -n {network.hosts[1]} qdisc"
        run(f"{shaper} add dev rail1 root tbf rate 2mbit burst 4k latency 20ms")
        b.begin(f"send({a.name!r}, 16 << 20)")
        a.begin(f"receive({b.name!r}, 16 << 20)")

        def sent():
            return json.loads(run(f"tc -s -json -n {network.hosts[1]} qdisc show dev rail1"))[0][
                "bytes"
            ]

        eventually(lambda: sent() > 100_000)
        a.process.send_signal(signal.SIGSTOP)
        assert "frozen or cut off" in b.result()
        assert sent() < 6 << 20  # Its window was not full yet.


def test_an_idle_link_keeps_one_data_socket(commands):
    with Network(2) as network:
        a, b = start_pair(commands, network, "10.89.0.1:7420")

        def count_sockets():
            lines = network.run(1, "ss", "--tcp", "--numeric", "--no-header").stdout.splitlines()
            return sum(":7420" not in line for line in lines)

        exchange(a, b)
        eventually(lambda: count_sockets() == 2)  # With the link's control stream.
        exchange(a, b)

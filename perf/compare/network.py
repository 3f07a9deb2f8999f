"""Other hosts in network namespaces, and wires to them that are slow in various ways."""

import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .processes import await_condition, first_line, running

# Below the ephemeral ports, so that only the dialling end of a connection has one of those.
LISTENING_PORTS = "7500-7599"
FLOW_CLASSES = 256  # The most that one table of u32 has.
SWITCH_ADDRESS = "10.91.0.1"


@dataclass(frozen=True)
class Host:
    prefix: tuple[str, ...] = ()
    """What to put before a command that is to run there."""

    def run(self, line: str, given: str | None = None) -> str:
        command = [*self.prefix, *line.split()]
        return subprocess.check_output(command, input=given, text=True, timeout=30)


NEAR = Host()


@dataclass(frozen=True)
class Wire:
    """Its interface has the same name on both hosts."""

    name: str
    subnet: int
    far: Host

    @property
    def near_address(self) -> str:
        return f"10.90.{self.subnet}.1"

    @property
    def far_address(self) -> str:
        return f"10.90.{self.subnet}.2"

    def at_both_ends(self, line: str, given: str | None = None) -> None:
        for host in self.far, NEAR:
            host.run(line, given)

    def bring_up(self) -> None:
        NEAR.run(f"ip address add {self.near_address}/24 dev {self.name}")
        self.far.run(f"ip address add {self.far_address}/24 dev {self.name}")
        self.set_up()

    def set_up(self) -> None:
        self.at_both_ends(f"ip link set {self.name} mtu 1500 up")
        await_condition(self._is_up, f"{self.name} did not come up")

    def _is_up(self) -> bool:
        # A TUN device's state stays unknown.
        states = (
            host.run(f"ip -brief link show {self.name}").split()[1] for host in (NEAR, self.far)
        )
        return all(state in ("UP", "UNKNOWN") for state in states)

    def set_offloads(self, state: str) -> None:
        features = (f"{name} {state}" for name in ("tx", "rx", "sg", "tso", "gso", "gro"))
        self.at_both_ends(f"ethtool --features {self.name} {' '.join(features)}")

    def limit(self, rate: str, burst: str, queue: str = "10ms") -> None:
        bucket = f"tbf rate {rate} burst {burst} latency {queue}"
        self.at_both_ends(f"tc qdisc add dev {self.name} root {bucket}")

    def limit_each_flow(self, rate: str, burst: str) -> None:
        """A flow's class is a hash of its ephemeral port, so on occasion two share one."""
        device = f"dev {self.name}"
        shape = f"htb rate {rate} burst {burst} cburst {burst} quantum 65536"
        u32 = f"filter add {device} parent 1: prio 1 protocol ip"
        lines = [f"qdisc add {device} root handle 1: htb default 1"]
        lines += [
            f"class add {device} parent 1: classid 1:{index + 1:x} {shape}"
            for index in range(FLOW_CLASSES)
        ]
        # Linux dials from even ports, so the lowest bit is left out.
        for table, port, mask in (1, "sport", "0x01fe0000"), (2, "dport", "0x000001fe"):
            lines.append(f"{u32} handle {table}: u32 divisor {FLOW_CLASSES}")
            lines += [
                f"{u32} u32 ht {table}:{index:x}: match u32 0 0 classid 1:{index + 1:x}"
                for index in range(FLOW_CLASSES)
            ]
            ephemeral = f"match ip {port} 0x8000 0x8000"
            lines.append(f"{u32} u32 ht 800:: {ephemeral} hashkey mask {mask} at 20 link {table}:")
        self.at_both_ends("tc -batch -", "\n".join(lines) + "\n")

    @contextmanager
    def dropping_all(self) -> Iterator[None]:
        """Packets are dropped as they arrive, so that their sender is told nothing."""
        chain = f'type filter hook prerouting priority 0; iifname "{self.name}" drop;'
        self.at_both_ends(f"nft table ip cut {{ chain cut {{ {chain} }}; }}")
        try:
            yield
        finally:
            self.at_both_ends("nft delete table ip cut")

    @contextmanager
    def unplugged(self) -> Iterator[None]:
        self.far.run(f"ip link set {self.name} down")
        try:
            yield
        finally:
            self.far.run(f"ip link set {self.name} up")

    def bytes_sent(self) -> int:
        """By the near host."""
        return int(Path(f"/sys/class/net/{self.name}/statistics/tx_bytes").read_text())

    def bytes_received(self) -> int:
        """By the near host."""
        return int(Path(f"/sys/class/net/{self.name}/statistics/rx_bytes").read_text())


class Network:
    """Lays wires between this process's namespace and the far host's."""

    def __init__(self, holder: int, stack: ExitStack) -> None:
        self._holder = holder
        self._stack = stack
        self._wires = 0
        self._far = Host(("nsenter", "--net", "--mount", f"--target={holder}"))
        self._far.run("ip link set lo up")

    def wire(self, name: str) -> Wire:
        """A veth pair."""
        self._add_pair(name)
        return self._bring_up(name)

    def port(self, number: int) -> Wire:
        """A veth pair whose near end is on the bridge of `switch`, and so has no address."""
        wire = Wire(f"port{number}", 0, self._far)
        self._add_pair(wire.name)
        NEAR.run(f"ip link set {wire.name} master switch")
        self._far.run(f"ip address add 10.91.0.{number + 2}/24 dev {wire.name}")
        wire.set_up()
        return wire

    def long_wire(self, name: str, round_trip_ms: int) -> Wire:
        """Two TUN devices with a relay between them, which go when it does."""
        command = ["baselines", "relay", name, "far-end", str(round_trip_ms * 1000 // 2)]
        if not first_line(self._stack.enter_context(running(command))):
            raise RuntimeError("the packet relay did not start")
        NEAR.run(f"ip link set far-end netns {self._holder}")
        self._far.run(f"ip link set far-end name {name}")
        wire = self._bring_up(name)
        wire.at_both_ends(f"ip link set {name} txqueuelen 10000")  # While the relay has no core.
        return wire

    def _add_pair(self, name: str) -> None:
        NEAR.run(f"ip link add {name} type veth peer {name} netns {self._holder}")
        self._stack.callback(NEAR.run, f"ip link delete {name}")

    def _bring_up(self, name: str) -> Wire:
        wire = Wire(name, self._wires, self._far)
        self._wires += 1
        wire.bring_up()
        return wire


@contextmanager
def network() -> Iterator[Network]:
    hold = "mount -t sysfs none /sys && echo && exec cat"  # UCX finds interfaces there.
    with running(["unshare", "--net", "--mount", "sh", "-c", hold]) as holder, ExitStack() as stack:
        first_line(holder)
        yield Network(holder.pid, stack)


@contextmanager
def switch(hosts: int) -> Iterator[list[Wire]]:
    """That many far hosts, each on a wire to one bridge. This host is at `SWITCH_ADDRESS` on it."""
    with ExitStack() as stack:
        NEAR.run("ip link add switch type bridge")
        stack.callback(NEAR.run, "ip link delete switch")
        NEAR.run(f"ip address add {SWITCH_ADDRESS}/24 dev switch")
        NEAR.run("ip link set switch up")
        yield [stack.enter_context(network()).port(number) for number in range(hosts)]

"""The checkpoint transport: alone, across a slow network, and under torchft's real manager."""

import collections
import contextlib
import dataclasses
import enum
import io
import json
import logging
import os
import random
import shlex
import signal
import socket
import subprocess
import sys
import time
import unittest.mock
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore
from torchft.checkpointing.transport_test import run_multi_recovery_test
from torchft.coordination import LighthouseServer
from torchft.manager import _ManagerLogger
from waiting import eventually

import tensorferry as ferry
from tensorferry.integrations.torchft import TensorferryTransport

PROGRAMS = Path(__file__).parent / "torchft_programs"
LONG = timedelta(seconds=600)
SHORT = timedelta(seconds=1)


@pytest.fixture
def make():
    with contextlib.ExitStack() as stack:

        def make(**options):
            transport = TensorferryTransport(**{"hostname": "127.0.0.1"} | options)
            stack.callback(transport.shutdown)
            return transport

        yield make


@pytest.fixture
def pair(make):
    return make(), make()


def carry(pair, state, step=1):
    source, healer = pair
    try:
        source.send_checkpoint([1], step, state, LONG)
        return healer.recv_checkpoint(0, source.metadata(), step, LONG)
    finally:
        source.disallow_checkpoint()


def assert_same(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, DTensor):
        assert got._spec == sent._spec
        assert_same(got.to_local(), sent.to_local())
    elif isinstance(sent, torch.Tensor):
        torch.testing.assert_close(got, sent, rtol=0, atol=0)
    elif isinstance(sent, np.ndarray):
        np.testing.assert_array_equal(got, sent, strict=True)
    elif isinstance(sent, dict):
        assert_same(list(got.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, io.BytesIO):
        assert (got.getvalue(), got.tell()) == (sent.getvalue(), sent.tell())
    else:
        assert repr(got) == repr(sent)


class Phase(enum.IntEnum):
    WARM_UP = 1


Position = collections.namedtuple("Position", "epoch batch")


@dataclasses.dataclass(frozen=True)
class Progress:
    phase: Phase
    at: Position


@pytest.mark.full  # Its deadlines are too tight for loaded cores.
def test_it_passes_torchfts_own_test_of_transports(make):
    made = [make() for _ in range(3)]
    run_multi_recovery_test(unittest.TestCase(), lambda rank, _: made[rank], torch.device("cpu"))


def test_a_training_state_comes_back_with_its_types(pair):
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
    )
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 3, 9])
    model(torch.randn(8, 4)).sum().backward()
    optimizer.step()
    file = io.BytesIO(b"abc")
    file.read(1)
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "random": [random.getstate(), np.random.get_state(), torch.get_rng_state()],
        "tensors": [torch.randn(5, 3).bfloat16().t()[1:], torch.empty(0, 2), torch.tensor(True)],
        "torch": (torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1")),
        "bytes": [b"", b"x", os.urandom(17 << 20), bytearray(), bytearray(b"y"), file],
        "numbers": [np.float64(0.1), np.int8(3), np.bool_(True), 2**80, float("nan"), None],
        "containers": [{1}, frozenset("a"), collections.deque([1], 3), (), [], {}, ("set", [1])],
        (1, None): collections.defaultdict(list, a=[1]),
        "progress": Progress(Phase.WARM_UP, Position(1, 2)),
    }
    got = carry(pair, state)
    assert_same(got, state)
    assert got["model"]._metadata == state["model"]._metadata
    assert got["model"]["0.weight"].data_ptr() == got["model"]["2.weight"].data_ptr()
    for whole in (None, torch.ones(2), {"a": None}):
        assert_same(carry(pair, whole), whole)


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "value", [len, torch.ones(1).as_subclass(Subclass), torch.ones(1).to_sparse(), {len: 1}]
)
def test_what_cannot_travel_is_named_at_both_ends(pair, value):
    source, healer = pair
    with pytest.raises((TypeError, ferry.InvalidArgument), match="user/odd"):
        source.send_checkpoint([1], 1, {"user": {"odd": value}}, LONG)
    with pytest.raises(ferry.FailedPrecondition, match=r"replica 0 .*user/odd"):
        healer.recv_checkpoint(0, source.metadata(), 1, LONG)
    assert carry(pair, {"fine": 1}) == {"fine": 1}


def test_a_class_that_the_healer_lacks_is_named(pair, monkeypatch):
    source, healer = pair
    source.send_checkpoint([1], 1, Position(1, 2), LONG)
    monkeypatch.delitem(globals(), "Position")
    with pytest.raises(ferry.FailedPrecondition, match=r"Position.*not imported"):
        healer.recv_checkpoint(0, source.metadata(), 1, LONG)


@pytest.fixture
def mesh():
    dist.init_process_group("fake", rank=3, world_size=8, store=FakeStore())
    yield init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("replicate", "shard", "tp"))
    dist.destroy_process_group()


def test_dtensors_load_into_a_model_and_an_optimizer_that_has_not_stepped(pair, make, mesh):
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Linear(8, 5))
        parallelize_module(model[0], mesh["tp"], ColwiseParallel())
        fully_shard(model, mesh=mesh["replicate", "shard"])
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.to_local().normal_()
        return model, torch.optim.Adam(model.parameters())

    def step(parts):
        for parameter in parts[0].parameters():
            parameter.grad = parameter.detach() * 2
        parts[1].step()
        return [part.state_dict() for part in parts]

    live, restarted = build(), build()
    state = step(live)
    assert "_StridedShard" in repr(state[0]["0.weight"].placements)
    got = carry(pair, state)
    assert_same(got, state)
    for part, its_state in zip(restarted, got, strict=True):
        part.load_state_dict(its_state)
    assert_same(step(restarted), step(live))

    partial = DTensor.from_local(torch.ones(2), mesh["tp"], [Partial("max")])
    assert_same(carry(pair, partial), partial)
    assert_same(carry((pair[0], make(meshes=[mesh["tp"]])), partial), partial)
    with pytest.raises(ferry.FailedPrecondition, match=r"mesh cpu \[2, 3\] named \('tp',\)"):
        carry((pair[0], make(meshes=[mesh])), partial)

    reordered = DTensor.from_local(torch.ones(2), mesh["shard", "tp"], [Shard(0), Shard(0)])
    (order,) = reordered._spec.shard_order
    reordered._spec.shard_order = (order._replace(mesh_dims=(1, 0)),)
    with pytest.raises(TypeError, match="'w' is a DTensor with unusual placements"):
        carry(pair, {"w": reordered})


def test_healers_get_the_offered_step_as_it_was_and_only_while_it_is_allowed(make):
    source, healers = make(), [make() for _ in range(3)]
    weights = torch.zeros(1 << 20)

    def heal(healer, step, timeout=LONG):
        return healer.recv_checkpoint(0, source.metadata(), step, timeout)["w"].unique().tolist()

    with ThreadPoolExecutor() as threads:
        for attempt in range(3):  # torchft offers a step again if it did not commit it.
            early = [threads.submit(heal, healer, 5) for healer in healers[1:]]
            source.send_checkpoint([1, 2, 3], 5, {"w": weights}, LONG)
            weights += 1
            assert [heal(healers[0], 5), *(each.result() for each in early)] == [[attempt]] * 3
            if attempt == 0:
                with pytest.raises(ferry.DeadlineExceeded, match="step 6 from replica 0"):
                    heal(healers[0], 6, SHORT)
            source.disallow_checkpoint()
    with pytest.raises(ferry.DeadlineExceeded, match="step 5"):
        heal(healers[0], 5, SHORT)


def test_heals_leave_nothing_behind(pair):
    me = psutil.Process()

    def held():
        return np.array([me.num_fds(), me.num_threads(), me.memory_info().rss >> 24])

    state = {"w": torch.ones(1 << 24)}
    for step in range(3):
        carry(pair, state, step)
    before = held()
    for step in range(12):
        carry(pair, state, step)
    eventually(lambda: (held() < before + 12).all(), 30)


def test_shutdown_ends_a_heal_that_waits(pair):
    source, healer = pair
    with ThreadPoolExecutor() as threads:
        heal = threads.submit(healer.recv_checkpoint, 0, source.metadata(), 1, LONG)
        eventually(lambda: healer._workers)
        healer.shutdown()
        assert isinstance(heal.exception(120), ferry.Error)
    with pytest.raises(ferry.Cancelled, match="shut down"):
        healer.send_checkpoint([1], 1, {}, LONG)


def test_a_random_token_guards_the_master_and_stays_out_of_the_log(pair, caplog):
    source, _ = pair
    token, address = source.metadata().removeprefix("tensorferry://").split("@")
    with ferry.Client(address, token=token) as client:
        client.describe()
    with ferry.Client(address, timeout=60) as client, pytest.raises(ferry.Error, match="token"):
        client.describe()
    with caplog.at_level(logging.INFO):
        _ManagerLogger(unittest.mock.Mock(), "a", 0).info(f"with {source.metadata()!r}")
    assert address in caplog.text
    assert token not in caplog.text


def test_the_users_token_wins_and_is_not_passed_on(make, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_TOKEN", "a" * 64)
    pair = make(), make()
    assert "@" not in pair[0].metadata()
    assert carry(pair, [1]) == [1]


def test_bad_settings_are_refused_at_once(make):
    for options in ({"transprot": "tcp"}, {"transport": "pigeon"}, {"master": "127.0.0.1"}):
        with pytest.raises(ferry.InvalidArgument, match=next(iter(options))):
            make(**options)
    with pytest.raises(ferry.InvalidArgument, match="replica 2 has another checkpoint transport"):
        make().recv_checkpoint(2, "<n/a>", 1, LONG)


class OtherHost:
    """A transport behind a slow link. Like many hosts, it knows its own name as 127.0.1.1."""

    HERE, THERE, NAME = "10.9.0.1", "10.9.0.2", "other-host"
    ELEMENTS = 1 << 25  # The link needs a minute for these.

    def __init__(self, stack, folder):
        hosts = Path("/etc/hosts").read_text()
        (folder / "here").write_text(f"{hosts}\n{self.THERE} {self.NAME}\n")
        (folder / "there").write_text(f"{hosts}\n127.0.1.1 {self.NAME}\n")
        folder = shlex.quote(str(folder))
        set_up = f"""set -e; echo; read -r _
            mount -t sysfs none /sys; mount --bind {folder}/there /etc/hosts; hostname {self.NAME}
            ip link set lo up; {self._link("there", self.THERE)}
            exec {shlex.join([sys.executable, str(PROGRAMS / "peer.py")])}"""
        self.process = stack.enter_context(
            subprocess.Popen(
                ["unshare", "--net", "--mount", "--uts", "sh", "-c", set_up],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                bufsize=1,
            )
        )
        stack.callback(self.process.kill)
        self.process.stdout.readline()
        shell(f"ip link add here type veth peer name there netns {self.process.pid}")
        stack.callback(subprocess.run, ["ip", "link", "del", "here"], stderr=subprocess.DEVNULL)
        shell(f"{self._link('here', self.HERE)}; mount --bind {folder}/here /etc/hosts")
        stack.callback(shell, "umount /etc/hosts")
        assert self.call("") == "ready"

    @staticmethod
    def _link(name, address):
        return (
            f"ip address add {address}/24 dev {name}; ip link set {name} up; "
            f"tc qdisc add dev {name} root tbf rate 32mbit burst 128k latency 20ms"
        )

    def start(self, line):
        print(line, file=self.process.stdin)

    def call(self, line):
        self.start(line)
        return self.process.stdout.readline().strip()

    def wait_for_transfer(self):
        def moved():
            link = psutil.net_io_counters(pernic=True, nowrap=False)["here"]
            return link.bytes_recv + link.bytes_sent

        before = moved()
        eventually(lambda: moved() > before + (2 << 20))


def shell(command):
    subprocess.run(["sh", "-ec", command], check=True)


@pytest.fixture
def other_host(tmp_path):
    with contextlib.ExitStack() as stack:
        yield OtherHost(stack, tmp_path)


@pytest.mark.parametrize(
    "fault", [pytest.param(signal.SIGKILL, marks=pytest.mark.full), signal.SIGSTOP]
)
def test_a_source_that_fails_mid_heal_fails_that_heal_only(make, other_host, fault):
    healer = make()
    metadata = other_host.call(f"offer(1, {other_host.ELEMENTS})")
    with ThreadPoolExecutor() as threads:
        heal = threads.submit(healer.recv_checkpoint, 4, metadata, 1, LONG)
        other_host.wait_for_transfer()
        other_host.process.send_signal(fault)
        with pytest.raises(ferry.Error, match="step 1 from replica 4 at other-host"):
            heal.result(60)
    if fault == signal.SIGSTOP:
        other_host.process.send_signal(signal.SIGCONT)
        assert other_host.call("offer(1, 1000)") == metadata
        assert_same(healer.recv_checkpoint(4, metadata, 1, LONG), {"w": torch.arange(1000)})
    else:
        assert carry((make(), healer), [1]) == [1]


@pytest.mark.full
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_source_that_fails_before_its_offer_is_not_waited_for(make, other_host, fault):
    healer, metadata = make(), other_host.call("transport.metadata()")
    token, address = metadata.removeprefix("tensorferry://").split("@")
    with ThreadPoolExecutor() as threads, ferry.Client(address, token=token) as client:
        heal = threads.submit(healer.recv_checkpoint, 4, metadata, 1, LONG)
        eventually(lambda: client.describe().sessions)
        other_host.process.send_signal(fault)
        for attempt in (heal, threads.submit(healer.recv_checkpoint, 4, metadata, 1, LONG)):
            with pytest.raises(ferry.Error, match="replica 4"):
                attempt.result(60)


@pytest.mark.full
def test_a_frozen_healer_does_not_hold_the_source(make, other_host):
    source = make(hostname=other_host.HERE)
    source.send_checkpoint([1], 1, {"w": torch.arange(other_host.ELEMENTS)}, LONG)
    other_host.start(f"heal({source.metadata()!r}, 1)")
    other_host.wait_for_transfer()
    other_host.process.send_signal(signal.SIGSTOP)
    began = time.monotonic()
    source.disallow_checkpoint()
    assert time.monotonic() - began < 60
    assert carry((source, make()), [1]) == [1]


@pytest.mark.full
def test_a_heal_under_way_survives_the_end_of_the_sources_step(make, other_host):
    source, weights = make(hostname=other_host.HERE), torch.ones(1 << 22)
    source.send_checkpoint([1], 1, {"w": weights}, LONG)
    other_host.start(f"heal({source.metadata()!r}, 1)")
    other_host.wait_for_transfer()
    source.disallow_checkpoint()
    weights.zero_()
    assert other_host.process.stdout.readline() == f"{1 << 22}\n"


class Replica:
    def __init__(self, stack, lighthouse, log, ranks, seed, *flags):
        self._log, self._processes = log, []
        # As under torchrun, the store is the launcher's.
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        stack.callback(self.kill)
        for rank in range(ranks):
            variables = {
                "TORCHFT_LIGHTHOUSE": lighthouse.address(),
                "TORCHELASTIC_USE_AGENT_STORE": "True",
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(self._store.port),
                "RANK": str(rank),
                "WORLD_SIZE": str(ranks),
                "RUST_LOG": "warn",
            }
            command = [sys.executable, PROGRAMS / "replica.py", log, str(seed), *flags]
            self._processes.append(subprocess.Popen(command, env=os.environ | variables))

    def kill(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def steps(self):
        """What each rank has logged, for the steps that all have."""
        assert all(process.poll() is None for process in self._processes)
        logs = []
        for rank in range(len(self._processes)):
            path = Path(f"{self._log}.{rank}")
            lines = path.read_text().split("\n")[:-1] if path.exists() else []
            logs.append({entry["step"]: entry for entry in map(json.loads, lines)})
        return {n: [log[n] for log in logs] for n in logs[0] if all(n in log for log in logs)}


def steps_together(first, second):
    """Both replicas' entries, for at least three steps in which they averaged their gradients."""

    def common():
        ours, theirs = first.steps(), second.steps()
        pairs = [(ours[n], theirs[n]) for n in ours if n in theirs and ours[n][0]["replicas"] == 2]
        return len(pairs) >= 3 and pairs

    return eventually(common, 600)


@pytest.fixture
def resolvable_hostname():
    """torchft advertises the host's name, whose address this network may lack."""
    address = socket.gethostbyname(socket.gethostname())
    if not address.startswith("127."):
        shell(f"ip address add {address}/32 dev lo")
    yield
    if not address.startswith("127."):
        shell(f"ip address del {address}/32 dev lo")


@pytest.mark.usefixtures("resolvable_hostname")
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_killed_replica_heals_bit_for_bit(tmp_path, ranks):
    with contextlib.ExitStack() as stack:
        lighthouse = LighthouseServer(bind="[::]:0", min_replicas=1, join_timeout_ms=1000)
        stack.callback(lighthouse.shutdown)

        def start(seed, *flags):
            return Replica(stack, lighthouse, tmp_path / str(seed), ranks, seed, *flags)

        survivor, victim = start(1), start(2)
        assert all(ours == theirs for ours, theirs in steps_together(survivor, victim))
        victim.kill()
        killed_at = max(survivor.steps())
        eventually(lambda: max(survivor.steps()) > killed_at + 5, 600)

        restarted = start(3)
        pairs = steps_together(survivor, restarted)
        assert pairs[0][0][0]["step"] > killed_at + 5
        assert all(ours == theirs for ours, theirs in pairs)
        assert pairs[0][0][0]["model"] != pairs[1][0][0]["model"]
        restarted.kill()

        control = start(4, "forget-optimizer")
        for ours, theirs in steps_together(survivor, control):
            assert ours[0]["model"] != theirs[0]["model"]
            assert ours[0]["optimizer"] != theirs[0]["optimizer"]

"""The transport for Ray Direct Transport, between real actors."""

import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import ray
import torch
from doc_pages import blocks_of
from ray._private import ray_constants
from ray.exceptions import GetTimeoutError, RayActorError, RayTaskError
from ray.experimental import set_target_device_for_ref, set_target_for_ref, wait_tensor_freed
from ray.experimental.rdt.util import get_tensor_transport_manager
from waiting import eventually

import tensorferry as ferry
from tensorferry.integrations.ray import _master, register

LONG = 120  # Seconds that only a hang takes.
LARGE = 64 << 20  # Elements of float32, which take long enough to be interrupted.
INIT = {"num_cpus": 1, "include_dashboard": False, "object_store_memory": 100 << 20}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORFERRY_METRICS", "127.0.0.1:0")
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        register()
        ray.init(address="local", **INIT)
        yield
        ray.shutdown()


class Peer:
    """Runs what it is given."""

    def __init__(self, setup=lambda: None):
        setup()

    def run(self, function, *arguments):
        return function(*arguments)

    def run_on_self(self, function, *arguments):
        return function(self, *arguments)


def start(env=None, *arguments, kind=Peer, **options):
    if env:
        options["runtime_env"] = {"env_vars": env}
    return ray.remote(num_cpus=0, enable_tensor_transport=True, **options)(kind).remote(*arguments)


def run(actor, function, *arguments):
    return ray.get(actor.run.remote(function, *arguments), timeout=LONG)


def make(actor, function, *arguments):
    return actor.run.options(tensor_transport="tensorferry").remote(function, *arguments)


def made(actor, function):
    ref = make(actor, function)
    assert ray.wait([ref], timeout=LONG)[0]
    return ref


def total(tensor):
    return tensor.sum().item()


def is_working(source, reader):
    return run(reader, total, make(source, lambda: torch.arange(5))) == 10


def own_worker():
    return get_tensor_transport_manager("TENSORFERRY")._endpoint._membership.worker


def metric(name, *labels):
    """Of this process's worker."""
    with urllib.request.urlopen(f"http://{own_worker().metrics_address}/metrics") as page:
        lines = page.read().decode().splitlines()
    named = [line for line in lines if line.startswith(f"tensorferry_{name}")]
    assert named
    chosen = [line for line in named if all(f'"{label}"' in line for label in labels)]
    return sum(float(line.split()[-1]) for line in chosen)


def bytes_received(transport="shm"):
    return metric("transferred_bytes_total", "received", transport)


def master_actor():
    return ray.get_actor("master", namespace="tensorferry")


def describe():
    address, token = ray.get(master_actor().locate.remote(), timeout=LONG)
    with ferry.Client(address, token=token) as client:
        return client.describe()


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: "\nState:\tT" in Path(f"/proc/{pid}/status").read_text())
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def pair():
    actors = start(), start()
    assert is_working(*actors)
    return actors


@pytest.fixture
def source(pair):
    return pair[0]


@pytest.fixture
def reader(pair):
    return pair[1]


def run_script(path, text, *launcher, **variables):
    """In a Ray cluster of its own."""
    path.write_text(text)
    env = os.environ | {"RAY_ADDRESS": "local"} | variables
    command = [*launcher, sys.executable, path]
    done = subprocess.run(command, env=env, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode(), done.stderr.decode()


def test_the_page_runs(tmp_path):
    printed, errors = run_script(tmp_path / "page.py", "".join(blocks_of("ray.md", "python")))
    assert "1048576.0\ntorch.Size([1024, 1024])\n6.0\ntensor(1.)\n" in printed
    assert not re.search("Traceback|cannot join", errors)


# Values


def assorted():
    numbers = torch.randn(300, 200, generator=torch.Generator().manual_seed(1))
    dtypes = torch.bfloat16, torch.float8_e4m3fn, torch.float64, torch.int8, torch.bool
    complex_numbers = torch.complex(numbers[0], numbers[1])
    return {
        **{str(dtype): numbers.to(dtype) for dtype in dtypes},
        "whole": numbers,
        "transposed": numbers.T,
        "strided": numbers[5::3, 1::7],
        "expanded": numbers[0].expand(4, 200),
        "scalar": numbers[7, 7],
        "empty": numbers[:0],
        "conjugated": complex_numbers.conj(),
        "negated": complex_numbers.conj().imag,
        "with_grad": numbers.clone().requires_grad_() * 2,
        "parameter": torch.nn.Parameter(numbers[3].clone()),
    }


def summary(tensors):
    return {
        name: (tensor.dtype, tensor.shape, tensor.detach().to(torch.complex128).tolist())
        for name, tensor in tensors.items()
    }


def test_assorted_tensors_reach_an_actor_and_the_driver(source, reader):
    ref = make(source, assorted)
    assert run(reader, summary, ref) == summary(assorted())
    assert summary(ray.get(ref, timeout=LONG)) == summary(assorted())


@pytest.mark.parametrize(
    "value", [None, {"step": 7}, [torch.empty(0, 3)], ("a", [torch.ones(2), {"b": 1.5}])], ids=repr
)
def test_objects_keep_their_structure_with_or_without_bytes(source, reader, value):
    ref = make(source, lambda: value)
    assert run(reader, repr, ref) == repr(ray.get(ref, timeout=LONG)) == repr(value)


def test_the_bytes_go_through_tensorferry_and_not_the_object_store(source, reader):
    before = run(reader, bytes_received)
    assert run(reader, total, source.run.remote(torch.ones, 1 << 20)) == 1 << 20
    assert run(reader, bytes_received) == before
    ref = made(source, lambda: torch.ones(1 << 20))
    assert run(reader, total, ref) == 1 << 20
    assert run(reader, bytes_received) == before + (4 << 20)
    assert ray.experimental.get_local_object_locations([ref])[ref]["object_size"] < 10_000


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: torch.eye(2).to_sparse(), "only dense tensors"),
        (lambda: torch.empty(2, device="meta"), "on meta, not the host or CUDA"),
        (lambda: torch.empty(2, dtype=torch.bits8), "torch.bits8 cannot be transferred"),
    ],
)
def test_a_tensor_that_cannot_move_fails_its_task(source, reader, value, message):
    with pytest.raises(RayTaskError, match=message):
        run(reader, repr, make(source, value))
    assert is_working(source, reader)


# Ray's ways to pass them


def test_the_driver_puts_an_object_for_several_readers(pair):
    ref = ray.put(torch.arange(100_000), _tensor_transport="tensorferry")
    sums = [actor.run.remote(total, ref) for actor in pair * 3]
    assert ray.get(sums, timeout=LONG) == [4_999_950_000] * 6


def test_a_task_gets_what_an_actor_has_put(source):
    refs = run(source, lambda: [ray.put(torch.arange(5), _tensor_transport="tensorferry")])
    task = ray.remote(lambda refs: ray.get(refs[0]).tolist())
    assert ray.get(task.remote(refs), timeout=LONG) == [0, 1, 2, 3, 4]


def test_an_actor_passes_an_object_to_itself(reader):
    before = run(reader, bytes_received), run(reader, bytes_received, "local")
    assert is_working(reader, reader)
    assert (run(reader, bytes_received), run(reader, bytes_received, "local")) == before


def test_actors_exchange_objects_at_once(pair):
    refs = [make(actor, torch.full, (1 << 20,), value) for value, actor in enumerate(pair, 1)]
    sums = [actor.run.remote(total, ref) for actor, ref in zip(pair, refs[::-1], strict=True)]
    assert ray.get(sums, timeout=LONG) == [2 << 20, 1 << 20]


def test_target_buffers_are_filled_in_place(source):
    ref = made(source, lambda: [torch.arange(6.0).reshape(2, 3).T, torch.tensor(7)])
    targets = [torch.nn.Parameter(torch.zeros(3, 2)), torch.tensor(0)]
    set_target_for_ref(ref, targets)
    got = ray.get(ref, timeout=LONG)
    assert [tensor.tolist() for tensor in targets] == [[[0, 3], [1, 4], [2, 5]], 7]
    assert got[0] is targets[0]

    set_target_device_for_ref(ref, "cpu")
    again = ray.get(ref, timeout=LONG)
    assert again[0] is not targets[0]
    assert again[0].equal(targets[0])


def test_overlapping_target_buffers_are_refused(source):
    ref = made(source, lambda: [torch.ones(4), torch.ones(4)])
    memory = torch.zeros(6)
    targets = [memory[:4], memory[2:]]
    set_target_for_ref(ref, targets)
    with pytest.raises(ferry.InvalidArgument, match=r"cannot read the Ray object .*overlap"):
        ray.get(ref, timeout=LONG)
    assert not memory.any()


@pytest.mark.full
def test_an_async_actor_sends_and_receives(source, reader):
    class AsyncPeer:
        async def run(self, function, *arguments):
            return function(*arguments)

    actor = start(kind=AsyncPeer)
    assert is_working(actor, reader)
    assert is_working(source, actor)


# What is held


def test_many_objects_live_at_once_and_leave_nothing_behind(source, reader):
    def tracked(self, value):
        tensor = torch.full((1000,), value) if isinstance(value, int) else value
        vars(self).setdefault("storages", []).append(weakref.ref(tensor.untyped_storage()))
        return tensor if isinstance(value, int) else total(tensor)

    def held(actor):
        def count(self):
            return sum(storage() is not None for storage in self.storages)

        return ray.get(actor.run_on_self.remote(count), timeout=LONG)

    count = 1200  # More than a worker may have of publications.
    maker = source.run_on_self.options(tensor_transport="tensorferry")
    refs = [maker.remote(tracked, value) for value in range(count)]
    assert [total(each) for each in ray.get(refs, timeout=LONG)] == [*range(0, count * 1000, 1000)]
    sums = [reader.run_on_self.remote(tracked, ref) for ref in refs[:100]]
    assert ray.get(sums, timeout=LONG) == [*range(0, 100_000, 1000)]
    assert held(source) == count
    assert describe().pool_count >= count
    eventually(lambda: held(reader) == 0)

    names = {ref.hex() for ref in refs}
    assert names & {pool.name for pool in describe().pools}
    del refs, sums
    eventually(lambda: held(source) == 0)
    eventually(lambda: not names & {pool.name for pool in describe().pools})
    eventually(lambda: describe().waiting == 0)


def test_the_driver_lets_go_of_what_it_has_put(reader):
    tensor = torch.ones(1 << 20)
    ref = ray.put(tensor, _tensor_transport="tensorferry")
    assert run(reader, total, ref) == 1 << 20
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    del ref
    wait_tensor_freed(tensor, LONG)
    tensor.untyped_storage().resize_(0)


def test_a_read_of_a_freed_object_does_not_wait_for_it(source):
    """Ray begins to receive a task's arguments even if it then drops the task, and frees them."""
    ref = made(source, lambda: torch.ones(3))
    name, manager = ref.hex(), ray._private.worker.global_worker.rdt_manager
    metadata = manager.wait_for_tensor_transport_metadata(name, LONG)
    transport = get_tensor_transport_manager("TENSORFERRY")
    assert total(transport.recv_multiple_tensors(name, metadata, None)[0]) == 3
    del ref
    eventually(lambda: name not in [pool.name for pool in describe().pools])
    with pytest.raises(ferry.NotFound, match="Ray has freed it"):
        transport.recv_multiple_tensors(name, metadata, None)


# Registration


@pytest.mark.full
def test_actors_that_are_older_than_the_registration(tmp_path):
    script = f"""
import ray, torch
from tensorferry.integrations.ray import register

@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Peer:
    def make(self): return torch.arange(5)
    def total(self, tensor): return tensor.sum().item()

for _ in range(2):  # The second time, the driver's first master has gone with its cluster.
    ray.init(**{INIT})
    source, reader = Peer.remote(), Peer.remote()
    ray.get([source.make.remote(), reader.make.remote()])
    register()
    ref = source.make.options(tensor_transport="tensorferry").remote()
    print("sums", ray.get(reader.total.remote(ref)), ray.get(ref).sum().item())
    ray.shutdown()
"""
    printed, _ = run_script(tmp_path / "older.py", script)
    assert printed.count("sums 10 10") == 2


def test_an_actor_has_rays_store_before_two_threads_can_race_to_make_it():
    actor = start()
    ray._private.worker.global_worker.rdt_manager.wait_until_custom_transports_registered(actor)
    assert run(actor, lambda: ray._private.worker.global_worker._rdt_manager is not None)


def restart(actor):
    def has_restarted():
        with contextlib.suppress(RayActorError):
            return run(actor, os.getpid) != pid

    pid = run(actor, os.getpid)
    os.kill(pid, signal.SIGKILL)
    eventually(has_restarted)


def test_a_restarted_actor_receives_and_sends(source, reader):
    actor = start(None, register, max_restarts=1)
    old = made(actor, lambda: torch.ones(3))
    assert run(reader, total, old) == 3
    restart(actor)
    assert is_working(actor, reader)
    assert is_working(source, actor)
    with pytest.raises(ferry.Unavailable, match="cannot read the Ray object"):
        run(reader, total, old)


@pytest.mark.full
def test_a_restarted_actor_that_does_not_register_can_still_receive(source, reader):
    actor = start(max_restarts=1)
    assert is_working(actor, reader)
    restart(actor)
    with pytest.raises(RayTaskError, match="Unsupported tensor transport protocol: TENSORFERRY"):
        is_working(actor, reader)
    assert is_working(source, actor)


# Faults


def stop_at_first_bytes(ref, pid, target, timeout=LONG):
    """Gets `ref`, which is all ones, and freezes `pid` once the first bytes are in `target`."""
    set_target_for_ref(ref, [target.zero_()])
    getting = ThreadPoolExecutor(1).submit(ray.get, ref, timeout=timeout)
    while not target[:: LARGE // 16].any() and not getting.done():
        time.sleep(0.001)
    os.kill(pid, signal.SIGSTOP)
    return getting


@contextlib.contextmanager
def frozen_part_way(ref, pid, target, timeout=LONG):
    """Yields the future of a `ray.get` that has some of its bytes, and whose source is frozen."""
    try:
        for _ in range(10):  # On a busy host the transfer may win the race.
            getting = stop_at_first_bytes(ref, pid, target, timeout)
            wait([getting], timeout=1)
            if target.any() and not target.all():
                yield getting
                return
            os.kill(pid, signal.SIGCONT)
            assert wait([getting], timeout=LONG).done
        pytest.fail("the transfer was never caught part-way")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def large():
    return torch.ones(LARGE)


def can_get(ref):
    with contextlib.suppress(ferry.Unavailable, ferry.Aborted):
        return ray.get(ref, timeout=LONG).all()


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_source_fails_part_way(source, reader, fault):
    victim = start()
    pid, ref, target = run(victim, os.getpid), made(victim, large), torch.empty(LARGE)
    with frozen_part_way(ref, pid, target) as getting:
        if fault == "killed":
            os.kill(pid, signal.SIGKILL)
        with pytest.raises(ferry.Unavailable, match=rf"{ref.hex()} from the actor .*pid {pid} "):
            getting.result(LONG)
        assert is_working(source, reader)
    if fault == "frozen":
        eventually(lambda: can_get(ref))
    ray.kill(victim)


@pytest.mark.full
def test_a_get_that_times_out_part_way_writes_nothing_later():
    victim = start()
    pid, ref, target = run(victim, os.getpid), made(victim, large), torch.empty(LARGE)
    with frozen_part_way(ref, pid, target, timeout=2) as getting:
        assert isinstance(getting.exception(LONG), GetTimeoutError)
        target.zero_()
    set_target_device_for_ref(ref, "cpu")
    eventually(lambda: can_get(ref))
    assert not target.any()


def test_an_actor_survives_its_sources_death(source, reader):
    victim = start()
    pid, ref = run(victim, os.getpid), made(victim, lambda: torch.ones(3))
    assert run(reader, total, ref) == 3
    with frozen(pid):
        reading = reader.run.remote(total, ref)
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(ferry.Unavailable, match=f"pid {pid} "):
        ray.get(reading, timeout=LONG)
    assert is_working(source, reader)


@pytest.mark.parametrize("fault", ["killed", pytest.param("frozen", marks=pytest.mark.full)])
def test_a_source_frees_what_a_failed_reader_was_reading(source, reader, fault):
    def keep(self):
        self.kept = large()
        return self.kept

    def read_until_frozen(refs):
        stop_at_first_bytes(refs[0], os.getpid(), torch.empty(LARGE))

    def wait_until_free(self):
        wait_tensor_freed(self.kept, LONG)
        self.kept.untyped_storage().resize_(0)

    victim = start()
    pid = run(victim, os.getpid)
    ref = source.run_on_self.options(tensor_transport="tensorferry").remote(keep)
    assert run(reader, total, ref) == LARGE
    try:
        victim.run.remote(read_until_frozen, [ref])
        eventually(lambda: "\nState:\tT" in Path(f"/proc/{pid}/status").read_text())
        if fault == "frozen":
            assert run(reader, total, ref) == LARGE
    finally:
        os.kill(pid, signal.SIGKILL)
    assert is_working(source, reader)
    del ref
    ray.get(source.run_on_self.remote(wait_until_free), timeout=LONG)


@pytest.mark.full
def test_a_source_that_died_before_its_reader_began():
    victim, late = start(), start({"TENSORFERRY_TIMEOUT": "10"})
    ref = made(victim, lambda: torch.ones(3))
    worker = run(victim, lambda: own_worker().name)
    ray.kill(victim)
    eventually(lambda: worker not in [each.name for each in describe().workers])
    with pytest.raises(ferry.Unavailable, match=r"from the actor .*has not joined"):
        run(late, total, ref)


# The master in a Ray actor


def test_the_master_admits_only_those_with_its_token(pair):
    address, token = ray.get(master_actor().locate.remote(), timeout=LONG)
    assert len(token) == 64
    assert describe().workers
    with pytest.raises(ferry.Error, match="token"), ferry.Client(address, timeout=60) as stranger:
        stranger.describe()


@pytest.mark.full
def test_the_master_takes_the_users_token(tmp_path):
    script = f"""
import ray, torch, tensorferry.integrations.ray

tensorferry.integrations.ray.register()
ray.init(**{INIT})
ref = ray.put(torch.ones(3), _tensor_transport="tensorferry")
address, token = ray.get(ray.get_actor("master", namespace="tensorferry").locate.remote())
print("made", token, "pools", tensorferry.Client(address, token="mine").describe().pool_count)
"""
    printed, _ = run_script(tmp_path / "own_token.py", script, TENSORFERRY_TOKEN="mine")
    assert "made None pools 2" in printed


@pytest.mark.full
def test_objects_outlive_the_master(source):
    ref = made(source, lambda: torch.arange(5))
    ray.kill(master_actor())
    newcomer = start()

    def works():
        with contextlib.suppress(ferry.Error):
            return run(newcomer, total, ref) == 10 and ray.get(ref, timeout=LONG).sum() == 10

    eventually(works)


def test_the_master_ends_when_nobody_uses_it():
    def has_ended():
        try:
            ray.get(actor.locate.remote(), timeout=LONG)
        except RayActorError as error:
            return "ray.kill" in str(error)

    actor = ray.remote(num_cpus=0)(_master.TensorferryMaster).remote(True, 2)
    eventually(has_ended)


# The user's master


@pytest.fixture(scope="module")
def patient_master():
    """It and its workers never take a frozen peer for dead."""
    token = secrets.token_hex(32)
    with ferry.Master("127.0.0.1:0", token=token, heartbeat_misses=600) as master:
        env = {
            "TENSORFERRY_MASTER": master.address,
            "TENSORFERRY_TOKEN": token,
            "TENSORFERRY_TRANSPORT": "tcp",
            "TENSORFERRY_TIMEOUT": "600",
        }
        actors = start(env), start(env)
        assert is_working(*actors)
        with ferry.Client(master.address, token=token) as client:
            yield client, *actors
        for actor in actors:
            ray.kill(actor)


def test_the_variables_choose_the_master_and_the_transport(patient_master):
    client, source, reader = patient_master
    ref = made(source, lambda: torch.ones(1000))
    before = run(reader, bytes_received, "tcp")
    assert run(reader, total, ref) == 1000
    assert run(reader, bytes_received, "tcp") == before + 4000
    assert ref.hex() in [pool.name for pool in client.describe().pools]
    with pytest.raises(ferry.FailedPrecondition, match=r"MASTER is 127\S+ there, but unset here"):
        ray.get(ref, timeout=LONG)


@pytest.mark.full  # The reader must begin within 3 s, which a loaded machine may miss.
def test_ray_aborts_a_transfer_and_kills_nobody(patient_master, monkeypatch):
    _, source, reader = patient_master
    ref = made(source, lambda: torch.ones(3))
    with frozen(run(source, os.getpid)), monkeypatch.context() as patch:
        patch.setattr(ray_constants, "RDT_FETCH_FAIL_TIMEOUT_SECONDS", 3)
        with pytest.raises(ferry.Cancelled, match="Ray aborted the transfer"):
            run(reader, total, ref)
    assert run(reader, total, ref) == 3


def test_a_get_keeps_its_timeout_and_leaves_nothing_waiting(patient_master):
    def get_briefly(refs):
        try:
            ray.get(refs, timeout=0.5)
        except GetTimeoutError:
            return "timed out"

    _, source, reader = patient_master
    refs = [made(source, lambda: torch.ones(3)) for _ in range(2)]
    with frozen(run(source, os.getpid)):
        assert run(reader, get_briefly, refs) == "timed out"
        eventually(lambda: run(reader, metric, "waiting_operations") == 0)
    assert is_working(source, reader)


@pytest.mark.full
def test_the_users_master_is_late_and_then_restarts():
    def works():
        with contextlib.suppress(ferry.Error):
            return run(reader, total, ref) == 10

    address = "127.0.7.1:7420"  # The network is this run's own, and no other test has the host.
    env = {"TENSORFERRY_MASTER": address, "TENSORFERRY_TIMEOUT": "10"}
    source, reader = start(env), start(env)
    with pytest.raises(ferry.Error, match=address):
        ray.get(make(source, torch.arange, 5), timeout=LONG)
    with ferry.Master(address):
        ref = made(source, lambda: torch.arange(5))
    with ferry.Master(address):
        eventually(works)


# Two hosts

TWO_HOSTS = """
import subprocess, ray, torch
from ray.experimental.rdt.util import get_tensor_transport_manager
from tensorferry.integrations.ray import register
from waiting import eventually

def shell(line): subprocess.run(line, shell=True, check=True)

register()
other = subprocess.Popen(
    ["unshare", "--net", "sh", "-c", 'echo; read -r line; eval "$line"'],
    stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
try:
    other.stdout.readline()
    shell(f"ip link set lo up && ip link add near type veth peer name far netns {other.pid} && "
          "ip address add 10.7.0.1/24 dev near && ip link set near up")
    head = ray.init(_node_ip_address="10.7.0.1", **INIT).address_info["gcs_address"]
    print("ip link set lo up && ip address add 10.7.0.2/24 dev far && ip link set far up && "
          f"exec ray start --block --address {head} --node-ip-address 10.7.0.2 --num-cpus 1 "
          "--object-store-memory 100000000 >&2", file=other.stdin, flush=True)
    eventually(lambda: len(ray.nodes()) == 2)

    @ray.remote(num_cpus=0)
    class Peer:
        @ray.method(tensor_transport="tensorferry")
        def add_one(self, tensor): return tensor + 1

    near, far = (Peer.options(resources={f"node:10.7.0.{n}": 0.1}).remote() for n in (1, 2))
    first = far.add_one.remote(torch.zeros(1 << 20))
    ray.wait([first])
    print("sum", ray.get(far.add_one.remote(near.add_one.remote(first)), timeout=120).sum().item())
    session = get_tensor_transport_manager("TENSORFERRY")._endpoint.session()
    paths = [session.path_to(member) for member in session.members()]
    print(sorted((path.transport, path.encrypted) for path in paths))
finally:
    other.terminate()
    other.wait(120)
    ray.shutdown()
"""


@pytest.mark.full
def test_two_hosts_need_no_settings(tmp_path):
    script = f"INIT = {INIT}{TWO_HOSTS}"
    # `ray start` leaves an address in Ray's folder, which any later `ray.init()` would dial.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        variables = {
            "RAY_TMPDIR": folder,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
        }
        printed, _ = run_script(tmp_path / "hosts.py", script, "unshare", "--net", **variables)
    assert f"sum {3 << 20}.0" in printed
    assert "[('local', False), ('shm', False), ('tcp', True)]" in printed

"""The checkpoint engine: under verl's manager on Ray, and alone for what is easier to show so."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
import torch
from doc_pages import blocks_of
from omegaconf import OmegaConf
from verl.checkpoint_engine import (
    CheckpointEngineManager,
    CheckpointEngineRegistry,
    CheckpointEngineWorker,
)
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.workers.config import CheckpointEngineConfig, RolloutConfig
from verl_workers import Replica, Server, Trainer, describe
from waiting import eventually

import tensorferry as ferry

MIB = 1 << 20


def settings_on_page(block):
    lines = blocks_of("verl.md", "text")[block].split()
    config = OmegaConf.from_dotlist([line.lstrip("+") for line in lines])
    return OmegaConf.to_container(config.actor_rollout_ref.rollout.checkpoint_engine)


@pytest.fixture
def cluster():
    # Ray's sockets need a shorter path than pytest's.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ray.init(
            address="local",
            num_cpus=5,
            include_dashboard=False,
            object_store_memory=100 * MIB,
            _temp_dir=folder,
        )
        try:
            yield
        finally:
            ray.shutdown()


def group(size, cls, *arguments):
    pool = RayResourcePool([size], use_gpu=False, max_colocate_count=1)
    return RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(cls), *arguments))


@pytest.mark.usefixtures("cluster")
def test_verls_manager_updates_rollout_workers_that_come_go_freeze_and_die(tmp_path):
    config = CheckpointEngineConfig(**settings_on_page(0), update_weights_bucket_megabytes=2)
    rollout_config = RolloutConfig(name="vllm", checkpoint_engine=config)
    trainers = group(2, Trainer, config)
    replicas, folders = [], []
    for rank in range(3):
        folders.append(tmp_path / str(rank))
        folders[rank].mkdir()
        replicas.append(Replica(rank, rollout_config, None))
        server = Server(folders[rank])
        replicas[rank].workers = group(
            1, CheckpointEngineWorker, rollout_config, None, server
        ).workers
    manager = CheckpointEngineManager(config, trainers, replicas[:2])
    history = []

    def train():
        weights = trainers.train()[0]
        assert weights not in history
        history.append(weights)
        return len(history)

    def holders(step):
        files = {rank: folder / str(step) for rank, folder in enumerate(folders)}
        loaded = {rank: json.loads(f.read_text()) for rank, f in files.items() if f.exists()}
        assert all(weights == history[step - 1] for weights in loaded.values())
        return list(loaded)

    def update():
        metrics = manager.update_weights(step := train())
        assert metrics["tensorferry/received_bytes"] == metrics["tensorferry/weight_bytes"] > 8e6
        return holders(step)

    assert update() == update() == [0, 1]
    manager.add_replicas([replicas[2]])
    assert update() == [0, 1, 2]
    manager.remove_replicas([replicas[0]])
    assert update() == [1, 2]
    manager.add_replicas([replicas[0]])
    assert update() == [0, 1, 2]

    def fail_while_frozen(step, pid, outcome):
        with ThreadPoolExecutor() as threads:
            failing = threads.submit(manager.update_weights, step)
            try:
                eventually(outcome)
            finally:
                os.kill(pid, signal.SIGCONT)
            with pytest.raises(ferry.Error):
                failing.result(300)

    step, pid = train(), int((folders[2] / "pid").read_text())
    (folders[2] / f"signal-{step}").write_text(str(signal.SIGSTOP.value))
    fail_while_frozen(step, pid, lambda: holders(step) == [0, 1])
    assert update() == [0, 1, 2]

    step, pid = train(), trainers.freeze_rank_0_in_next_update()[0]
    fail_while_frozen(step, pid, lambda: all((f / f"failed-{step}").exists() for f in folders))
    assert update() == [0, 1, 2]

    step = train()
    (folders[1] / f"signal-{step}").write_text(str(signal.SIGKILL.value))
    with pytest.raises((ray.exceptions.RayActorError, ferry.Unavailable)):
        manager.update_weights(step)
    eventually(lambda: holders(step) == [0, 2])
    manager.remove_replicas([replicas[1]])
    assert update() == update() == [0, 2]


@pytest.mark.full
@pytest.mark.parametrize("first", ["verl", "tensorferry.integrations.verl"])
def test_either_import_registers_it(first):
    program = f"""if True:
        import {first}
        from verl.checkpoint_engine import CheckpointEngineRegistry
        CheckpointEngineRegistry.get("tensorferry")"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=600)


class Job:
    """Engines in this process, which it calls in the order of verl's manager."""

    def __init__(self, readers, bucket_size=2 * MIB, **settings):
        self._settings = {"bucket_size": bucket_size, "hostname": "127.0.0.1"} | settings
        self.made = []
        self.source = self.engine(is_master=True)
        self.readers = [self.engine() for _ in range(readers)]

    def engine(self, **more):
        self.made.append(CheckpointEngineRegistry.new("tensorferry", **self._settings | more))
        return self.made[-1]

    def prepare(self):
        engines = [self.source, *self.readers]
        metadata = [engine.prepare() for engine in engines]
        sides = self.source.build_topology(1, len(self.readers), metadata)
        for side, its_engines in zip(sides, (engines[:1], engines[1:]), strict=True):
            for rank, engine in enumerate(its_engines):
                engine.init_process_group(**{name: each[rank] for name, each in side.items()})

    def update(self, weights, loaders=()):
        """What the source and then each reader returned or raised."""
        self.prepare()
        loaders = [*loaders, *[load] * len(self.readers)]
        calls = [self.source.send_weights(weights)]
        calls += [loaders[i](each.receive_weights()) for i, each in enumerate(self.readers)]
        with ThreadPoolExecutor(len(calls)) as threads:
            futures = [threads.submit(asyncio.run, call) for call in calls]
        return [future.exception() or future.result() for future in futures]

    @staticmethod
    def end(engine):
        """As the end of its process would."""
        for part in (engine._membership, engine._master):
            if part:
                part.close()


async def load(weights):
    return [describe(name, tensor) async for name, tensor in weights]


def described(weights):
    return [describe(*each) for each in weights]


@pytest.fixture
def start():
    jobs = []

    def start(*arguments, **settings):
        jobs.append(Job(*arguments, **settings))
        return jobs[-1]

    yield start
    for job in jobs:
        for engine in reversed(job.made):
            job.end(engine)


def layers(count=6):
    return [(f"layer{i}", torch.randn(3 * MIB // 8)) for i in range(count)]


both_ways = pytest.mark.parametrize("delta", [False, True])


@both_ways
def test_any_weights_arrive_in_order(start, delta):
    job = start(2, delta=delta)
    odd = [
        ("empty", torch.empty(0, 3)),
        ("flags", torch.tensor([True, False, True])),
        ("scalar", torch.tensor(1.5, dtype=torch.float64)),
        ("larger than a bucket", torch.randn(MIB + 1)),
        ("transposed", torch.randn(5, 7).bfloat16().t()),
        ("float8", torch.randn(9).to(torch.float8_e4m3fn)),
        ("parameter", torch.nn.Parameter(torch.randn(3))),
    ]
    for weights in (odd, layers(), odd[::-1], odd[:1], []):
        assert job.update(weights)[1:] == [described(weights)] * 2

    scratch = torch.empty(MIB // 4)
    reusing = ((str(i), scratch.fill_(i)) for i in range(9))
    expected = [describe(str(i), torch.full_like(scratch, i)) for i in range(9)]
    assert job.update(reusing)[1:] == [expected] * 2


def test_the_trainer_holds_two_buckets_and_waits_for_a_slow_reader(start):
    made, ahead, places = [], [], {}

    def weights():
        for i in range(12):  # Each fills more of its bucket than the last.
            made.append(i)
            yield str(i), torch.randn(MIB // 4 + (i + 1) * 10_000)

    async def slowly(weights):
        async for _, tensor in weights:
            await asyncio.sleep(0.05)
            ahead.append(len(made) - len(ahead))
            places[tensor.data_ptr()] = tensor  # Held, so no new buffer gets its address.

    start(1).update(weights(), [slowly])
    assert len(ahead) == 12
    assert max(ahead) <= 4
    assert len(places) == 2


def test_readers_relay_so_the_trainer_sends_less_than_a_copy_each(start):
    job = start(4, 16 * MIB, transport="tcp")
    job.source = job.engine(is_master=True, metrics="127.0.0.1:0")
    weights = [(str(i), torch.randn(4 * MIB)) for i in range(4)]
    assert job.update(weights)[1:] == [described(weights)] * 4
    address = job.source._membership.worker.metrics_address
    with urllib.request.urlopen(f"http://{address}/metrics") as page:
        sent = re.search(rb'bytes_total{transport="tcp",direction="sent"} (\d+)', page.read())
    # It is one copy, unless a reader stalls and the next turns to the trainer.
    assert 1 <= int(sent[1]) / (64 * MIB) < 4


def test_deltas_carry_only_the_changes(start):
    settings = settings_on_page(1)["engine_kwargs"]["tensorferry"]
    job = start(2, transport="tcp", **settings)
    weights = [*layers(), ("steps", torch.tensor(2**40 + 1))]

    def share_received():
        for _, tensor in weights[:-1]:
            tensor[torch.randint(len(tensor), (len(tensor) // 200,))] += 1
        metrics, *loaded = job.update(weights)
        cast = [(name, tensor.bfloat16()) for name, tensor in weights[:-1]]
        assert loaded == [described([*cast, weights[-1]])] * len(job.readers)
        return metrics["tensorferry/received_bytes"] / metrics["tensorferry/weight_bytes"]

    assert share_received() >= 1
    assert share_received() < 0.1
    away = job.readers.pop()
    assert share_received() < 0.1
    job.readers.append(away)
    assert share_received() < 0.1
    job.readers = [job.engine()]
    assert share_received() >= 1


@both_ways
def test_a_server_that_fails_spoils_no_other(start, delta):
    async def failing(weights):
        async for _ in weights:
            raise MemoryError

    job, weights = start(3, delta=delta), layers()
    source, first, *others = job.update(weights, [failing])
    assert isinstance(first, MemoryError)
    assert others == [described(weights)] * 2
    assert isinstance(source, ferry.Unavailable)
    assert job.readers[0].prepare()["name"] in str(source)
    weights = layers()
    assert job.update(weights)[1:] == [described(weights)] * 3


@pytest.mark.full
def test_a_server_that_never_asks_holds_the_others_only_until_the_timeout(start):
    async def idle(weights):
        pass

    job, weights = start(2, timeout=10), layers()
    source, _, other = job.update(weights, [idle])
    assert isinstance(source, ferry.Unavailable)
    assert other == described(weights)


@both_ways
def test_a_trainers_error_reaches_the_readers_and_the_rest_is_still_made(start, delta):
    job = start(2, delta=delta)
    weights = iter([*layers(), ("odd", "no tensor"), *layers()])
    source, *readers = job.update(weights)
    assert isinstance(source, AttributeError)
    assert next(weights, None) is None
    assert all(isinstance(each, ferry.Aborted) and str(source) in str(each) for each in readers)
    weights = layers()
    assert job.update(weights)[1:] == [described(weights)] * 2


@both_ways
def test_readers_follow_a_new_trainer(start, delta):
    job = start(2, delta=delta)

    def dying():
        yield from layers()
        job.end(job.source)
        yield from layers()

    assert all(isinstance(each, ferry.Error) for each in job.update(dying()))
    job.source = job.engine(is_master=True)
    weights = layers()
    assert job.update(weights)[1:] == [described(weights)] * 2


@both_ways
@pytest.mark.parametrize("first_update", [False, True])
def test_readers_do_not_wait_for_a_trainer_that_died_before_sending(start, delta, first_update):
    job = start(1, delta=delta)
    if not first_update:
        job.update(layers(1))
    job.prepare()
    job.end(job.source)
    with pytest.raises(ferry.Error):
        asyncio.run(asyncio.wait_for(load(job.readers[0].receive_weights()), 60))


def test_a_delta_does_not_wait_for_a_master_that_died_with_the_trainer(start):
    job = start(1, delta=True)
    job.prepare()
    header = {"index": [], "size": 16, "delta": True}
    job.source._session().send("header", header, job.readers[0].prepare()["name"], step=1)
    with ThreadPoolExecutor() as threads:
        loading = asyncio.wait_for(load(job.readers[0].receive_weights()), 60)
        loaded = threads.submit(asyncio.run, loading)
        job.source._session().recv("ready", ferry.ANY, step=1)
        job.end(job.source)
        assert isinstance(loaded.exception(), ferry.Error)


def test_a_later_update_ends_one_that_still_waits(start):
    job, weights = start(1), layers()
    job.prepare()
    with ThreadPoolExecutor() as threads:
        stream = job.readers[0].receive_weights()
        waiting = threads.submit(asyncio.run, load(stream))
        eventually(lambda: stream.ag_await)
        assert job.update(weights)[1] == described(weights)
        assert isinstance(waiting.exception(120), ferry.Aborted)


def test_jobs_share_the_users_master(start, monkeypatch):
    with ferry.Master("127.0.0.1:0") as master, ferry.Client(master.address) as client:
        monkeypatch.setenv("TENSORFERRY_MASTER", master.address)
        jobs = [start(1), start(1)]
        for job in jobs * 2:
            weights = layers(2)
            assert job.update(weights)[1] == described(weights)
        assert len(client.describe().workers) == 4
        for engine in jobs[0].made + jobs[1].made:
            Job.end(engine)


def test_its_own_master_needs_the_random_token(start):
    metadata = start(0).source.prepare()
    with ferry.Client(metadata["master"], token=metadata["token"]) as client:
        assert len(client.describe().workers) == 1
    with (
        ferry.Client(metadata["master"], timeout=60) as client,
        pytest.raises(ferry.Error, match="token"),
    ):
        client.describe()


@pytest.mark.parametrize("settings", [{"detla": True}, {"delta": "no"}, {"dtype": "int8"}])
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(ferry.InvalidArgument, match=next(iter(settings))):
        CheckpointEngineRegistry.new("tensorferry", bucket_size=MIB, **settings)

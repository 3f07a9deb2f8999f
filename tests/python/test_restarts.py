"""Versions across restarts of their publishers and of the master."""

import random
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
from conftest import assert_times_out

import tensorferry as ferry

A_MOMENT = 0.03


def whole(value):
    return {"w": np.full(2, value)}


def half(rank, value):
    return {"w": ferry.Shard(np.full(1, value), (rank,), (2,))}


class Cluster:
    """A master that can restart, and workers that can be replaced."""

    def __init__(self, folder, port, stack):
        self.folder, self.stack, self.workers = folder, stack, {}
        self.address = f"127.0.0.1:{port}"
        self.master = ferry.Master(self.address, state_dir=folder)
        stack.callback(lambda: self.master.close())

    def start(self, name):
        self.stop(name)
        self.workers[name] = self.stack.enter_context(ferry.Worker(name, self.address, timeout=60))
        return self.stack.enter_context(self.workers[name].join("test"))

    def stop(self, name):
        if name in self.workers:
            self.workers.pop(name).close()

    def restart_master(self):
        self.master.close()
        self.master = ferry.Master(self.address, state_dir=self.folder)


@pytest.fixture
def cluster(tmp_path, free_port):
    with ExitStack() as stack:
        yield Cluster(tmp_path, free_port, stack)


def test_new_run_hides_the_old_one_and_is_reported_once(cluster):
    trainer, relay, reader = map(cluster.start, ["trainer/0", "relay/0", "reader/0"])
    trainer.publish("p", whole(10), version=10)
    old = relay.fetch("p", serve=True)
    trainer = cluster.start("trainer/0")
    assert reader.fetch("p").version == 10

    new = trainer.publish("p", whole(6), version=6)
    assert new.run > old.run
    for session in relay, reader, cluster.start("late/0"):
        assert session.wait_version("p", after=10) == 6
        with pytest.raises(ferry.DeadlineExceeded):
            session.wait_version("p", after=10, timeout=A_MOMENT)
    got = reader.fetch("p")
    assert (got.run, got.version) == (new.run, 6)
    pending = reader.ifetch("p", version=10)
    trainer.publish("p", whole(-10), version=10)
    assert pending.wait()["w"][0] == -10


def test_reader_that_has_fetched_from_the_new_run_is_not_told_of_it_again(cluster):
    cluster.start("trainer/0").publish("p", whole(1), version=10)
    cluster.start("trainer/0").publish("p", whole(2), version=6)
    reader = cluster.start("reader/0")
    with pytest.raises(ferry.DeadlineExceeded):
        reader.wait_version("p", after=reader.fetch("p").version, timeout=A_MOMENT)


def test_survivor_may_go_back_before_the_master_knows_of_the_death(cluster):
    ranks = [cluster.start(f"trainer/{rank}") for rank in range(2)]
    for version in range(5, 9):
        for rank, session in enumerate(ranks):
            old = session.publish("p", half(rank, 1), version=version, publishers=2)
    ranks[0].publish("p", half(0, 2), version=5, publishers=2)
    cluster.start("trainer/1").publish("p", half(1, 2), version=5, publishers=2)
    got = cluster.start("reader/0").fetch("p")
    assert (got.version, got["w"].tolist()) == (5, [2, 2])
    assert got.run > old.run


@pytest.mark.parametrize("master_restarts", [False, True])
def test_successor_never_completes_a_version_from_before_the_restart(cluster, master_restarts):
    a, b, reader = map(cluster.start, ["trainer/0", "trainer/1", "reader/0"])
    a.publish("p", half(0, 1), version=1, publishers=2)
    b.publish("p", half(1, 1), version=1, publishers=2)
    a.publish("p", half(0, 2), version=2, publishers=2)
    cluster.stop("trainer/1")
    if master_restarts:
        cluster.restart_master()
    cluster.start("trainer/1").publish("p", half(1, 3), version=2, publishers=2)
    assert_times_out(partial(reader.fetch, "p", version=2), "must publish it again")
    a.publish("p", half(0, 3), version=2, publishers=2)
    assert reader.fetch("p", version=2)["w"].tolist() == [3, 3]


def test_survivor_that_published_after_the_death_may_publish_that_number_again(cluster):
    a, b, reader = map(cluster.start, ["trainer/0", "trainer/1", "reader/0"])
    a.publish("p", half(0, 1), version=10, publishers=2)
    old = b.publish("p", half(1, 1), version=10, publishers=2)
    cluster.stop("trainer/1")
    a.publish("p", half(0, 2), version=11, publishers=2)
    a.publish("p", half(0, 3), version=11, publishers=2)
    cluster.start("trainer/1").publish("p", half(1, 3), version=11, publishers=2)
    got = reader.fetch("p")
    assert (got.version, got["w"].tolist()) == (11, [3, 3])
    assert got.run > old.run


def test_restarted_master_knows_which_publishing_of_a_number_was_last(cluster):
    reader = cluster.start("reader/0")
    for i in range(8):
        first = cluster.start(f"trainer/{i}")
        published = first.publish(f"p{i}", whole(1), version=7)
        relay = cluster.start(f"relay/{i}")
        cluster.stack.enter_context(relay.fetch(f"p{i}", serve=True))
        published.retire()
        second = cluster.start(f"trainer/{i}") if i % 2 else first
        cluster.stack.enter_context(second.publish(f"p{i}", whole(2), version=7))
    cluster.restart_master()
    assert [reader.fetch(f"p{i}", version=7)["w"][0] for i in range(8)] == [2] * 8
    assert [reader.fetch(f"p{i}")["w"][0] for i in range(8)] == [2] * 8


def test_readers_that_alone_have_a_version_keep_it_when_they_fetch_it_again(cluster):
    cluster.start("trainer/0").publish("p", whole(5))
    relays = [(cluster.start(f"relay/{i}"), whole(0)) for i in range(2)]
    served = [relay.fetch("p", out=out, serve=True) for relay, out in relays]
    cluster.stop("trainer/0")
    for serve in False, True, True:
        ferry.wait([relay.ifetch("p", out=out, serve=serve) for relay, out in relays])
        assert [out["w"].tolist() for _, out in relays] == [[5, 5]] * 2
        assert [each.retired for each in served] == [serve] * 2
    relay, out = relays[0]
    with pytest.raises(ferry.Error, match="would overwrite what this worker serves"):
        relay.fetch("p", out={"w": out["w"][::-1]})
    cluster.stop("relay/1")
    assert cluster.start("reader/0").fetch("p")["w"].tolist() == [5, 5]


class Model:
    """What the docs say of versions, for two ranks that each publish a half, and one relay."""

    def __init__(self):
        self.run, self.lost_publisher = 0, False
        self.values = {}  # Of the newest run, by version.
        self.held = [[], []]  # Each rank's runs and versions, oldest first.
        self.relayed = None

    def publish(self, version, value):
        if self.lost_publisher and version <= max(self.values):
            self.run, self.lost_publisher, self.values = self.run + 1, False, {}
        self.values[version] = value
        for held in self.held:
            held[:] = [*(each for each in held if each[1] != version), (self.run, version)][-2:]

    def available(self):
        def has(key):
            return key == self.relayed or all(key in held for held in self.held)

        return [version for version in self.values if has((self.run, version))]


@pytest.mark.parametrize("seed", range(3))
def test_random_histories_follow_the_model(cluster, seed):
    choose, model = random.Random(seed), Model()
    ranks = [cluster.start(f"trainer/{rank}") for rank in range(2)]
    relay, reader, relayed = cluster.start("relay/0"), cluster.start("reader/0"), whole(0)
    publications, runs, reported = {}, {}, 0
    master_restarts = set(choose.sample(range(10, 70), 2))

    def expect(got, version):
        assert (got.version, got["w"].tolist()) == (version, [model.values[version]] * 2)
        assert runs.setdefault(model.run, got.run) == got.run
        assert sorted(set(runs.values())) == list(runs.values())

    def publish(version, value):
        model.publish(version, value)
        for rank in choose.sample(range(2), 2):
            publications[rank, model.run, version] = ranks[rank].publish(
                "p", half(rank, value), version=version, publishers=2
            )
        expect(reader.fetch("p"), version)

    publish(5, -1)
    assert reader.wait_version("p") == 5
    for turn in range(80):
        highest = max(model.values)
        action = choose.choice(["step", "step", "retire", "restart", "go back", "relay"])
        if turn in master_restarts:
            cluster.restart_master()
            if choose.random() < 0.5:
                publish(highest + 1, turn)
            reader.publish("settled", {}, version=turn)  # It waits until all have come back.
        elif action == "step":
            publish(highest + choose.randint(1, 2), turn)
        elif action == "retire" and model.held[rank := choose.randrange(2)]:
            key = model.held[rank].pop(choose.randrange(len(model.held[rank])))
            publications[(rank, *key)].retire()
        elif action in ("restart", "go back"):
            for rank in choose.sample(range(2), choose.randint(1, 2)):
                ranks[rank], model.held[rank] = cluster.start(f"trainer/{rank}"), []
            model.lost_publisher = True
            if action == "go back":
                publish(highest - choose.randint(0, 3), turn)
        elif action == "relay" and model.available():
            version = choose.choice(model.available())
            expect(relay.fetch("p", version=version, out=relayed, serve=True).tensors, version)
            model.relayed = model.run, version

        available, highest = model.available(), max(model.values)
        if available:
            expect(reader.fetch("p"), max(available))
            if reported < model.run:
                assert reader.wait_version("p", after=1000) == max(available)
                reported = model.run
        version = highest + choose.randint(-3, 1)
        if version in available:
            expect(reader.fetch("p", version=version), version)
        elif version > highest:
            with pytest.raises(ferry.DeadlineExceeded):
                reader.fetch("p", version=version, timeout=A_MOMENT)
            with pytest.raises(ferry.DeadlineExceeded):
                reader.wait_version("p", after=highest, timeout=A_MOMENT)
        else:
            error = ferry.Aborted if version in model.values else ferry.NotFound
            # A restarted master cannot know what became of a version whose publishers went before.
            vague = (ferry.NotFound, ferry.DeadlineExceeded) if turn >= min(master_restarts) else ()
            with pytest.raises((error, *vague)):
                reader.fetch("p", version=version, timeout=0.2 if vague else None)
    assert model.run >= 3

"""Nested values travel by `publish` and `fetch`."""

import collections
import copy
import dataclasses
import gc
import io
import math
import signal
import sys
import weakref

import numpy as np
import pytest
import torch
from conftest import stop
from sparse_changes import assert_not_fetched, noise

import tensorferry as ferry


def assert_same(got, sent):
    if hasattr(sent, "shape"):
        assert type(got) is type(sent)
        assert got.dtype == sent.dtype
        assert got.tolist() == sent.tolist()
    elif isinstance(sent, dict):
        assert isinstance(got, dict)
        assert [(type(key), key) for key in got] == [(type(key), key) for key in sent]
        for key in sent:
            assert_same(got[key], sent[key])
    elif isinstance(sent, list | tuple):
        assert isinstance(got, list if isinstance(sent, list) else tuple)
        for each in zip(got, sent, strict=True):
            assert_same(*each)
    else:
        assert (type(got), repr(got)) == (type(sent), repr(sent))


def trained(steps):
    torch.manual_seed(steps)
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 / (1 + steps))
    for _ in range(steps):
        model(torch.ones(4)).square().sum().backward()
        optimizer.step()
    return model, optimizer


def checkpoint(step, size=4):
    return {"model": {"w": np.full(size, float(step))}, "step": step}


@pytest.mark.parametrize(
    "value",
    [
        {"a": [np.arange(3), (1, 2.5, "x")], 1: None, (2, "k"): b"\0", "nan": math.nan, "e": {}},
        {"a/b": np.ones(1), "a": {"b": np.zeros(1)}},
        {0: torch.ones(2)},
        {"step": 3},
        [np.arange(2), {"n": True}],
        (torch.ones(1), None),
        [],
    ],
    ids=["mixed", "paths", "int key", "no tensor", "list", "tuple", "empty"],
)
def test_a_value_arrives_with_its_structure_also_from_a_relay(join, value):
    published = join("trainer/0").publish("v", value, version=4, meta="m")
    relay = join("reader/0").fetch("v", serve=True)
    published.retire()
    got = join("reader/1").fetch("v")
    for each in relay.tensors, got, got.value, copy.deepcopy(got):
        assert_same(each, value)
    assert type(got.value) is type(value)
    assert (got.version, got.meta) == (4, "m")


def test_flat_dicts_arrive_as_tensors_alone(pair):
    w = np.ones(2)
    pair.a.publish("flat", {"w": w, "none": None, "no shards": [], "bytes": b"ab"})
    got = pair.b.fetch("flat")
    assert list(got) == ["w", "bytes"]
    assert got["bytes"].shape == (2,)
    out = {"w": np.zeros(2), "none": None, "no shards": []}
    assert_same(pair.b.fetch("flat", out=out), {"w": w, "none": None, "no shards": []})
    pair.a.publish("skipped", {"w": w, "step": 3, "more": {"x": w}}, skip_non_tensors=True)
    assert list(pair.b.fetch("skipped")) == ["w"]


def test_an_optimizer_is_restored_with_or_without_out(pair):
    model, optimizer = trained(3)
    pair.a.publish("state", {"model": model, "optimizer": optimizer.state_dict(), "step": 3})
    got = pair.b.fetch("state")
    fresh = trained(0)[1]
    fresh.load_state_dict(got["optimizer"])
    assert_same(fresh.state_dict(), optimizer.state_dict())
    torch.save(got, saved := io.BytesIO())
    assert torch.load(io.BytesIO(saved.getvalue()))["step"] == 3

    other, its_optimizer = trained(1)
    out = {"model": other, "optimizer": its_optimizer.state_dict(), "step": 1}
    moment = out["optimizer"]["state"][0]["exp_avg"]
    got = pair.b.fetch("state", out=out)
    assert got.value is out
    assert (out["step"], got["step"]) == (3, 3)
    assert out["optimizer"]["state"][0]["exp_avg"] is moment
    assert_same(out["optimizer"], optimizer.state_dict())
    assert_same(other.state_dict(), model.state_dict())


def test_out_takes_the_parts_that_it_has_keys_for(pair):
    pair.a.publish("v", checkpoint(3) | {"log": {"loss": [1.0, 0.5]}})
    assert pair.b.fetch("v", out={"step": 0}) == {"step": 3}
    assert pair.b.fetch("v", out={"log": {}}) == {"log": {"loss": [1.0, 0.5]}}
    got = pair.b.fetch("v", out={"step": None, "model": None, "other": None})
    assert got == {"step": 3, "model": None, "other": None}
    assert_same(pair.b.fetch("v", out={"model/w": np.zeros(4)}), {"model/w": np.full(4, 3.0)})
    assert pair.b.fetch("v", out={"step": 0}, skip_non_tensors=True) == {"step": 0}


def test_an_out_that_is_used_again_gets_each_dict_of_plain_values_whole(pair):
    out = {"w": np.zeros(1), "log": (log := {})}
    for version, sent in enumerate([{"loss": 1}, {"loss": 2, "kl": {"mean": 3}}, {"kl": {}}, {}]):
        pair.a.publish("v", {"w": np.ones(1), "log": sent}, version=version)
        pair.b.fetch("v", out=out)
        assert (out["log"], out["log"] is log) == (sent, True)


def test_an_optimizer_gets_the_settings_that_a_scheduler_has_added(pair):
    optimizer = trained(3)[1]
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    pair.a.publish("v", optimizer.state_dict())
    out = trained(1)[1].state_dict()
    pair.b.fetch("v", out=out)
    assert_same(out, optimizer.state_dict())


def test_keys_that_are_added_to_out_during_a_prefetch_stay(pair):
    pair.a.publish("v", checkpoint(3))
    out = checkpoint(0)
    update = pair.b.prefetch("v", out=out)
    out["mine"] = out["model"]["mine"] = 5
    update.apply()
    assert_same(out, {"model": {"w": np.full(4, 3.0), "mine": 5}, "step": 3, "mine": 5})


def test_plain_values_are_set_once_when_a_fetch_is_seen_done(pair):
    out = checkpoint(0)
    future = pair.b.ifetch("v", out=out)
    assert (future.done(), out["step"]) == (False, 0)
    pair.a.publish("v", checkpoint(3))
    ferry.wait([future], first=True)
    assert_same(out, checkpoint(3))
    out["step"] += 1
    assert future.wait().value["step"] == 4


def test_a_path_is_not_mistaken_for_a_key_that_looks_like_it(pair):
    pair.a.publish("v", {"a/b": np.ones(1), "a": {"b": np.full(1, 2.0)}})
    out = {"a": {"b": np.zeros(1)}}
    with pytest.raises(ferry.InvalidArgument, match="'a/b' is both a path and a key"):
        pair.b.fetch("v", out=out)
    assert pair.b.fetch("v", out=out | {"a/b": None})["a"]["b"].tolist() == [2]


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: [model]], ids=["top", "inner"])
def test_a_layer_whose_extra_state_is_none_so_far_gets_the_published_one(pair, wrap):
    class Scaled(torch.nn.Linear):
        extra = None

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, state):
            self.extra = state

    source, model = Scaled(2, 2), Scaled(2, 2)
    for version, source.extra in enumerate([None, {"scale": 3}]):
        torch.nn.init.normal_(source.weight)
        pair.a.publish("v", wrap(source), version=version)
        pair.b.fetch("v", out=wrap(model))
        assert_same(model.state_dict(), source.state_dict())


def test_dataclasses_and_named_tuples_fill_their_own_type(pair):
    @dataclasses.dataclass(frozen=True)
    class State:
        w: np.ndarray
        step: int

    for kind in State, collections.namedtuple("Pair", "w step"):
        pair.a.publish(kind.__name__, kind(np.ones(2), 3))
        out = kind(np.zeros(2), 0)
        filled = pair.b.fetch(kind.__name__, out=out).value
        assert (type(filled), filled.step, out.w.tolist()) == (kind, 3, [1, 1])
        assert filled.w is out.w


@pytest.mark.parametrize("call", ["fetch", "ifetch", "prefetch"])
@pytest.mark.parametrize(
    ("extra", "error", "words"),
    [
        ({"epoch": 0}, ferry.NotFound, "not published: 'epoch'"),
        ({"state": {}}, ferry.InvalidArgument, r"'state\[0\]' is a tensor, for which `out` has"),
        ({"state": [np.zeros(1)]}, ferry.InvalidArgument, "'state' is a dict of 1, but wanted as"),
    ],
    ids=["missing", "no place", "other container"],
)
def test_an_out_that_does_not_fit_is_refused_before_any_byte_moves(pair, call, extra, error, words):
    published = pair.a.publish("v", checkpoint(3) | {"state": {0: np.ones(1)}})
    out = checkpoint(0) | extra
    with pytest.raises(error, match=words):
        getattr(pair.b, call)("v", out=out).wait()
    assert_same(out, checkpoint(0) | extra)
    assert published.bytes_sent == 0
    assert_not_fetched(published)


@pytest.mark.parametrize("value", [np.ones(1), 3, "text", None, {"a": {"b": object()}}])
def test_what_is_no_container_of_tensors_and_plain_values_is_refused(pair, value):
    with pytest.raises(TypeError):
        pair.a.publish("v", value)
    pair.a.publish("v", checkpoint(0))


def test_parts_of_several_publishers_are_merged(join):
    whole = np.arange(8.0)
    published = []
    for rank in range(2):
        shard = ferry.Shard(whole[4 * rank : 4 * rank + 4], (4 * rank,), (8,))
        stages = [np.ones(1), None] if rank == 0 else [[], np.zeros(1)]
        value = {"state": {0: {"m": [shard]}}, "stages": stages, "seeds": {rank: 7}, "x": math.nan}
        published.append(join(f"trainer/{rank}").publish("v", value, publishers=3))
    published.append(join("trainer/2").publish("v", {"flat": whole}, publishers=3))
    merged = {
        "state": {0: {"m": whole}},
        "stages": [np.ones(1), np.zeros(1)],
        "seeds": {0: 7, 1: 7},
        "x": math.nan,
        "flat": whole,
    }
    assert_same(join("reader/0").fetch("v", serve=True).tensors, merged)
    published[1].retire()
    half = ferry.Shard(np.zeros(4), (2,), (8,))
    got = join("reader/1").fetch("v", out={"state": {0: {"m": half}}, "seeds": {}})
    assert (half.tensor.tolist(), got["seeds"]) == ([2, 3, 4, 5], {0: 7, 1: 7})


@pytest.mark.parametrize("theirs", [2, True, 1.0, [1], np.ones(1)], ids=repr)
def test_publishers_that_disagree_fail_only_readers_of_that_value(join, theirs):
    for rank, value in enumerate([1, theirs]):
        join(f"trainer/{rank}").publish("v", {"log": {"n": value}, "step": 3}, publishers=2)
    reader = join("reader/0")
    for options in {}, {"serve": True}, {"out": {"log": {"n": 0}}}:
        with pytest.raises(ferry.InvalidArgument, match="disagree on 'log/n': one has 1, and"):
            reader.fetch("v", **options)
    assert not reader._publications
    assert reader.fetch("v", out={"step": 0}) == {"step": 3}


def test_a_version_is_gone_with_the_only_publisher_of_some_plain_values(join):
    w = np.ones(2)
    published = [
        join(f"trainer/{rank}").publish("v", {"w": w, "seeds": {rank: 7}}, publishers=2)
        for rank in range(2)
    ]
    published[1].retire()
    with pytest.raises(ferry.Aborted):
        join("reader/0").fetch("v", version=0)


def test_plain_values_change_with_each_delta(monkeypatch, request):
    monkeypatch.setenv("TENSORFERRY_TRANSPORT", "tcp")
    join = request.getfixturevalue("join")
    trainer, relay, reader = join("trainer/0"), join("reader/0"), join("reader/1")
    w = noise(np.random.default_rng(0), 1 << 20, np.uint8)
    outs = [{"model": {"w": np.zeros_like(w)}, "step": -1} for _ in range(2)]
    for step in range(3):
        w[step] += 1
        published = trainer.publish("v", {"model": {"w": w}, "step": step}, version=step)
        served = relay.fetch("v", out=outs[0], serve=True)
        published.retire()
        update = reader.prefetch("v", out=outs[1]).wait()
        assert outs[1]["step"] == step - 1
        assert update.apply()["step"] == step
        for out in outs:
            assert (out["step"], np.array_equal(out["model"]["w"], w)) == (step, True)
        if step:
            assert max(served.bytes_received, update.bytes_received) < w.size / 10


def test_inspect_and_stream_name_tensors_by_path_and_have_the_plain_values(pair):
    pair.a.publish("v", checkpoint(3))
    described = {"model": {"w": ((4,), "float64")}, "step": 3}
    found = pair.b.inspect("v")
    assert (list(found), found.value) == (["model/w"], described)
    with pair.b.stream("v") as stream:
        assert stream.value == described
        assert_same(dict(stream), {"model/w": np.full(4, 3.0)})


@pytest.mark.parametrize("updates", [False, True])
def test_the_command_refuses_a_nested_version(pair, programs, tmp_path, updates):
    published = pair.a.publish("v", checkpoint(3))
    (folder := tmp_path / "model").mkdir()
    if updates:
        (folder / "config.json").write_text("{}")
    flags = "--master", pair.master.address, "--session=test"
    fetch = programs.launch(sys.executable, "-m", "tensorferry", "fetch", "v", folder, *flags)
    assert "it is a nested value" in fetch.communicate(timeout=120)[1]
    assert (fetch.returncode != 0, published.bytes_sent) == (True, 0)
    assert len(list(folder.iterdir())) == updates


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_plain_values_come_from_a_relay_once_their_publisher_is_lost(master, join, programs, fate):
    source = """
        import sys, numpy as np
        session = ferry.Worker("trainer/0", sys.argv[1]).join("test")
        session.publish("v", {"w": np.ones(4), "step": 3})
        input()
    """
    trainer = programs.start(source, master.address)
    join("reader/0").fetch("v", serve=True)
    stop(trainer, fate)
    try:
        assert join("reader/1").fetch("v", out={"step": 0}) == {"step": 3}
    finally:
        trainer.kill()


def test_dropping_a_fetched_value_frees_its_tensors_without_the_garbage_collector(join):
    publication = join("trainer/0").publish("v", checkpoint(1))
    reader = join("reader/0")
    gc.disable()
    try:
        tensor = weakref.ref(reader.fetch("v")["model"]["w"])
        assert tensor() is None
    finally:
        gc.enable()
        publication.retire()

"""A published version never changes, and its publishers agree."""

import contextlib
import threading

import numpy as np
import pytest
import torch

import tensorferry as ferry

MIB = 1 << 20


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096


def test_versions_keep_their_values_under_a_fused_optimizer(pair):
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    history = []
    for step in range(5):
        pair.a.publish("policy", model, version=step)
        history.append(model.weight.detach().clone())
        model(torch.randn(4, 64)).sum().backward()
        optimizer.step()
        for version in range(max(step - 1, 0), step + 1):
            assert torch.equal(pair.b.fetch("policy", version=version)["weight"], history[version])


@pytest.mark.parametrize(("options", "held"), [({}, 2), ({"keep": 1}, 1), ({"keep": None}, 5)])
def test_a_publisher_holds_its_newest_versions_of_each_name(pair, options, held):
    other = pair.a.publish("other", {"w": np.ones(1)})
    published = [pair.a.publish("p", {"w": np.full(2, v)}, version=v, **options) for v in range(5)]
    assert [each.retired for each in published] == [True] * (5 - held) + [False] * held
    assert not other.retired
    assert pair.b.fetch("p", version=5 - held)["w"][0] == 5 - held
    if held < 5:
        with pytest.raises(ferry.Aborted, match="retired it"):
            pair.b.fetch("p", version=4 - held)
        with pytest.raises(ferry.Error, match="has retired it"):
            published[0].wait_fetched()


def test_at_most_one_more_snapshot_than_keep_exists(pair):
    weights = {"w": np.ones(64 * MIB, np.uint8)}
    before = resident_bytes()
    for version in range(8):
        pair.a.publish("policy", weights, version=version)
    assert 2.5 * 64 * MIB < resident_bytes() - before < 3.5 * 64 * MIB
    pair.a.leave()
    assert resident_bytes() - before < 32 * MIB


def test_dtype_casts_floats_alone_and_halves_the_bytes(pair):
    table = torch.randn(300, 500)
    tensors = {"w": table.T, "tied": table.T, "steps": torch.arange(3), "empty": torch.empty(0)}
    tensors["fp8"] = torch.ones(8).to(torch.float8_e4m3fn)
    published = pair.a.publish("policy", tensors, dtype=torch.bfloat16)
    got = pair.b.fetch("policy")
    assert torch.equal(got["w"], table.T.bfloat16())
    assert got["tied"].data_ptr() == got["w"].data_ptr()
    assert (got["steps"].tolist(), got["fp8"].dtype) == ([0, 1, 2], torch.float8_e4m3fn)
    published.retire()
    assert published.bytes_sent == table.nbytes // 2 + 24 + 8


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keep": 0}, "keep must be at least 1"),
        ({"dtype": "int8"}, "dtype must be float16"),
        ({"dtype": "float16", "copy": False}, "copy=False"),
        ({"device": "cpu", "copy": False}, "copy=False"),
        ({"version": 1 << 70}, "64 bits"),
    ],
)
def test_wrong_options_are_refused(pair, options, words):
    with pytest.raises(ferry.InvalidArgument, match=words):
        pair.a.publish("policy", {"w": np.ones(2)}, **options)


def test_snapshot_that_does_not_fit_names_the_way_out(pair):
    huge = {"w": np.broadcast_to(np.ones(1, np.uint8), 1 << 41)}
    with pytest.raises(ferry.ResourceExhausted, match=r"2 TiB.*copy=False"):
        pair.a.publish("policy", huge)
    pair.a.publish("policy", huge, copy=False)
    out = {"w": ferry.Shard(np.zeros(3, np.uint8), (1 << 40,), (1 << 41,))}
    assert pair.b.fetch("policy", out=out)["w"].tensor.tolist() == [1, 1, 1]


def test_borrowed_memory_cannot_be_two_versions(pair):
    memory = np.zeros(8)
    first = pair.a.publish("policy", {"w": memory[::2]}, version=1, copy=False)
    with pytest.raises(ferry.Error, match='"w" is still published as version 1'):
        pair.a.publish("policy", {"w": memory[2:6]}, version=2, copy=False)
    pair.a.publish("policy", {"w": memory[1::2]}, version=2, copy=False)
    first.retire()
    pair.a.publish("policy", {"w": memory[::2]}, version=3, copy=False)


def test_fetch_fails_once_a_borrowed_tensor_has_changed(pair):
    weight, out = torch.ones(500, 500), {"w": torch.zeros(500, 500)}
    pair.a.publish("policy", {"w": weight}, copy=False)
    weight.data.add_(1)
    with pytest.raises(ferry.Error, match='has changed "w"'):
        pair.b.fetch("policy", out=out)
    assert not out["w"].any()


def test_reader_that_changes_what_it_serves_is_passed_over(join):
    trainer, relay, reader = join("trainer/0"), join("relay/0"), join("reader/0")
    published = trainer.publish("policy", {"w": np.ones(5000)})
    relay.fetch("policy", serve=True).tensors["w"][:] = 2
    assert (reader.fetch("policy", serve=True).tensors["w"] == 1).all()
    reader.leave()
    published.retire()
    with pytest.raises(ferry.Error, match='has changed "w"'):
        trainer.fetch("policy")


@pytest.mark.parametrize("copies", [(True, True), (True, False), (False, False)])
def test_ranks_that_publish_their_parts_as_wholes_are_found_out(join, copies):
    for rank, copy in enumerate(copies):
        tensors = {"norm": np.ones(4), "w": np.full((300, 300), rank)}
        join(f"trainer/{rank}").publish("policy", tensors, publishers=2, copy=copy)
    reader, out = join("reader/0"), {"w": np.full((300, 300), -1)}
    with pytest.raises(ferry.InvalidArgument, match=r'task:0 and .*task:1 .* "w".* Shard'):
        reader.fetch("policy", out=out)
    assert (out["w"] == -1).all()
    reader.fetch("policy", out={"norm": np.zeros(4)})


def test_snapshots_that_overlap_are_compared_in_every_byte_whatever_their_layout(join):
    a, b, reader = join("trainer/0"), join("trainer/1"), join("reader/0")
    whole = np.random.default_rng(0).random((900, 700))
    for version, wrong in enumerate([None, (431, 377), (0, 300), (899, 399), (5, 400)]):
        right = np.asfortranarray(whole[:, 300:])
        if wrong:
            right[wrong[0], wrong[1] - 300] += 1
        for session, part, first in (a, whole[:, :400], 0), (b, right, 300):
            shard = ferry.Shard(part, (0, first), whole.shape)
            session.publish("policy", {"w": shard}, version=version, publishers=2)
        if wrong and wrong[1] < 400:
            with pytest.raises(ferry.InvalidArgument, match=r'"w"\[0:900, 300:400\]'):
                reader.fetch("policy")
        else:
            assert np.array_equal(reader.fetch("policy")["w"][:, 300:], right)


def test_reader_gets_whole_versions_from_replicated_trainers_that_never_pause(join):
    trainers, reader = [join(f"trainer/{rank}") for rank in range(2)], join("reader/0")
    weights, stop = np.zeros(32 * MIB, np.uint8), threading.Event()

    def train():
        for version in range(2000):
            weights[[0, -1]] = version % 256
            for trainer in trainers:
                trainer.publish("policy", {"w": weights}, version=version, publishers=2)
            if stop.is_set():
                return

    thread = threading.Thread(target=train)
    thread.start()
    try:
        outcomes = []
        for _ in range(10):
            with contextlib.suppress(ferry.Aborted):  # It went before the fetch's first call.
                got = reader.fetch("policy")
                outcomes.append(got["w"][0] == got["w"][-1] == got.version % 256)
    finally:
        stop.set()
        thread.join()
    assert outcomes
    assert all(outcomes)


def test_one_publisher_too_many_is_refused_while_the_first_holds_the_version(join):
    a, b, reader = join("stage/0"), join("stage/1"), join("reader/0")
    first = a.publish("policy", {"layer0": np.ones(2)})
    with pytest.raises(ferry.Error, match=r"task:0 holds that version.*publishers=1") as refusal:
        b.publish("policy", {"layer1": np.ones(2)})
    assert refusal.value.code == "ALREADY_EXISTS"
    assert list(reader.fetch("policy")) == ["layer0"]
    first.retire()
    b.publish("policy", {"layer1": np.ones(2)})
    assert list(reader.fetch("policy")) == ["layer1"]

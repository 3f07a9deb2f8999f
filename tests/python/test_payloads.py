"""Nested values through `send` and `recv`."""

import asyncio
import collections
import dataclasses
import enum
import gc
import math
import signal
import types
import weakref
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from conftest import eventually, stop

import tensorferry as ferry
from tensorferry._tensors.nested import flatten, rebuild


@dataclasses.dataclass
class Batch:
    tokens: Any
    reward: Any = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    tokens: Any
    reward: Any = None


class Step(NamedTuple):
    tokens: Any
    reward: Any = None


class Color(enum.IntEnum):
    RED = 1


def ones(count=2):
    return torch.ones(count)


def zeros(count=2):
    return torch.zeros(count)


def assert_same(got, wanted):
    """A repr shows types, order, NaN and the sign of zero."""
    assert repr(got) == repr(wanted)


def nest(depth):
    value = ones()
    for _ in range(depth):
        value = {0: value}
    return value


def test_values_keep_their_structure_and_types(pair):
    keys = ["a", "", 1, "1", -(2**70), 1.5, None, False, b"\xff", (1, ("a", None)), (), "\udc80"]
    for value in [
        *(None, True, 7, -0.0, 1 - 2j, "", "模型", [], (), [[], {}, ()], [b"", b"\0\xff"]),
        [math.nan, math.inf, -math.inf, 5e-324, 1.0, 2**64, "\ud83d\ude00", '"\\\0'],
        {key: ones(index) for index, key in enumerate(keys)},
        {"z": {key: [np.arange(index, dtype="i2")] for index, key in enumerate(keys)}, "a": 1},
        {"\udc80": ones()},
        {"tensor": "x", "dict": {"tuple": [1]}},
        {"a/b": ones(1), "a": {"b": ones(2), "b/c": ones(3)}, "a/b[]": ones(4)},
        {0: ones(1), "[0]": ones(2), "0": ones(3), "a": [ones(4)], "a[0]": ones(5)},
        nest(100),
        [[[1, "a"]] * 2, [ones()]] * 2,
    ]:
        assert_same(pair.cross(value), value)
    assert pair.cross([-(10**5000), {10**5000: 1}]) == [-(10**5000), {10**5000: 1}]


def test_other_containers_and_subclasses_arrive_plain(pair):
    sent = collections.OrderedDict(
        batch=Batch(ones(), 1),
        step=Step(ones(), "x"),
        view=types.MappingProxyType({Color.RED: np.str_("s")}),
        size=ones().shape,
        layer=torch.nn.ParameterDict({"w": ones()}),
        scalar=np.float64(2),
    )
    wanted = {
        "batch": {"tokens": ones(), "reward": 1},
        "step": (ones(), "x"),
        "view": {1: "s"},
        "size": (2,),
        "layer": {"w": ones()},
        "scalar": np.array(2.0),
    }
    assert_same(pair.cross(sent), wanted)


def test_bytes_are_a_tensor_alone_and_in_a_flat_dict(pair):
    assert pair.cross(b"ab").memoryview() == b"ab"
    for kind in dict, types.MappingProxyType:
        assert pair.cross(kind({"a": b"ab", "b": np.int8(1)}))["a"].memoryview() == b"ab"
    assert pair.cross({"a": b"ab", "b": 1})["a"] == b"ab"


def test_tensors_are_named_by_their_paths_and_not_copied():
    tensor = ones()
    tensors, _ = flatten({"a/b": tensor, "state": {0: {"avg": tensor}, "0": [tensor]}, "n": 1})
    assert list(tensors) == ["a/b", "state[0]/avg", "state/0[0]"]
    assert all(each is tensor for each in tensors.values())


def test_optimizer_goes_on_from_a_received_state(pair):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(ones()).square().sum().backward()
        optimizer.step()

    theirs, ours = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    their_adam = torch.optim.AdamW(theirs.parameters(), lr=0.1, betas=(0.5, 0.6))
    our_adam = torch.optim.AdamW(ours.parameters())
    step(theirs, their_adam)
    our_adam.load_state_dict(pair.cross(their_adam.state_dict()))
    step(theirs, their_adam)
    out = {"model": ours, "adam": our_adam.state_dict()}
    assert pair.cross({"model": theirs, "adam": their_adam.state_dict(), "n": 2}, out=out) is out
    assert (out["model"], out["n"]) == (ours, 2)
    step(theirs, their_adam)
    step(ours, our_adam)
    assert torch.equal(ours.weight, theirs.weight)


def test_tensordict_travels_and_is_filled(pair):
    tensordict = pytest.importorskip("tensordict")

    def make(fill, note):
        content = {"obs": torch.full((3, 2), fill), "next": {"done": torch.full((3,), fill)}}
        return tensordict.TensorDict(content | {"note": note}, [3])

    sent, out = make(1.0, "new"), make(0.0, "old")
    assert_same(pair.cross(sent), sent.to_dict())
    address = out["next", "done"].data_ptr()
    assert pair.cross(sent, out=out) is out
    assert (out["note"], out["next", "done"].data_ptr()) == ("new", address)
    assert out["next", "done"].tolist() == [1, 1, 1]

    stacked = tensordict.lazy_stack([tensordict.TensorDict(x=zeros()) for _ in range(2)])
    pair.cross({"x": torch.ones(2, 2)}, out=stacked)  # Its entries are copies.
    assert stacked["x"].sum() == 4


@pytest.mark.parametrize("kind", [Batch, Frozen, Step])
def test_out_of_the_senders_type_is_filled_or_rebuilt(pair, kind):
    out = kind(zeros(), 0.0)
    got = pair.cross(kind(ones(), [0.5, "x"]), out=out)
    assert_same(got, kind(ones(), [0.5, "x"]))
    assert got.tokens is out.tokens
    assert (got is out) == (kind is Batch)

    sent = pair.a.isend("x", {"all": [kind(ones(), 1)]}, to="b/0", meta=5)
    message = pair.b.irecv_message("x", "a/0", out={"all": [kind(zeros())]}).wait()
    assert_same((message.value, message.meta), ({"all": [kind(ones(), 1)]}, 5))
    sent.wait()


def test_out_becomes_equal_to_the_value(pair):
    shared = []
    for value, out in [
        ({"lr": 0.1, "x": ones(), "info": {"a": [1]}}, {"x": zeros()}),
        ({"x": ones()}, {"x": zeros(), "stale": 1}),
        ([ones(), 1, 2], [zeros()]),
        ([ones()], [zeros(), 1, 2]),
        (
            {"a": [1], "b": [2], "c": None, "d": b"new"},
            {"a": shared, "b": shared, "c": [], "d": b""},
        ),
        ({"a": 1}, {}),
    ]:
        assert pair.cross(value, out=out) is out
        assert_same(out, value)


def test_placeholders_that_change_meanwhile_are_replaced_too(pair):
    value = {"a": {"done": False, "n": 0}, "b": Batch(ones())}
    out = {"a": {"done": False, "n": 0}, "b": Batch(zeros())}
    received = pair.b.irecv("x", "a/0", out=out)
    out["a"].update(done=True, stale=1)
    del out["a"]["n"]
    out["b"].reward = 5
    pair.a.send("x", value, to="b/0")
    assert received.wait() is out
    assert_same(out, value)


def test_dropped_receive_still_sets_plain_values(pair):
    out = {"x": zeros()}
    pair.b.irecv("x", "a/0", out=out)
    pair.a.send("x", {"x": ones(), "n": 1}, to="b/0")
    eventually(lambda: out.get("n") == 1)


def test_finished_future_in_its_own_destination_is_collected(pair):
    out = torch.nn.Linear(2, 2)
    out.future = pair.b.irecv("x", "a/0", out=out)
    pair.a.send("x", torch.nn.Linear(2, 2), to="b/0")
    out.future.wait()
    watched = weakref.ref(out)
    del out
    gc.collect()
    assert watched() is None


def test_module_takes_extra_state(pair):
    class Counting(torch.nn.Linear):
        state = None

        def get_extra_state(self):
            return self.state

        def set_extra_state(self, state):
            self.state = state

    theirs, ours = Counting(2, 2), Counting(2, 2)
    theirs.state = {"seen": 3}
    pair.cross(theirs, out=ours)
    assert (ours.state, ours.weight.tolist()) == ({"seen": 3}, theirs.weight.tolist())


@pytest.mark.parametrize("count", [2, 100_000])
def test_misfit_leaves_the_message_receivable(pair, count):
    one, zero = ones(count), zeros(count)
    for value, out, words in [
        ({"tokens": one, "reward": 1, "n": 2}, Batch(zero), "extra key 'n'.*Batch"),
        ({"b": {"tokens": one}}, {"b": Batch(zero)}, "no 'reward' at 'b'"),
        ((one, 1, 2), Step(zero), "3 items"),
        ({"w": one, "n": 2}, torch.nn.ParameterDict({"w": zero}), "extra key 'n'"),
        ([one, one], [zero], r"\[1\]"),
        ({"a": {0: one}}, {"a": [zero]}, r"a\[0\]"),
        ({"a/b": one}, {"a": {"b": zero}}, "a/b"),
        ({"a": 1}, {"a": zero}, "as well"),
        (5, {}, "int.*dict"),
        ([one], zero, "group"),
    ]:
        sent = [pair.a.isend("x", each, to="b/0") for each in (value, "next")]
        with pytest.raises(ferry.InvalidArgument, match=f"{words}.*can still be received"):
            pair.b.recv("x", "a/0", out=out)
        refused = pair.b.irecv("x", "a/0", out=out)
        for _ in range(2):
            with pytest.raises(ferry.InvalidArgument, match=words):
                refused.wait()
        assert_same(pair.b.recv("x", "a/0"), value)
        assert pair.b.recv("x", "a/0") == "next"
        ferry.wait(sent)


def test_cancelled_receive_keeps_the_structure(pair):
    value = {"x": [ones()], "n": 1}

    async def cancel_once_arrived(out):
        future = pair.b.irecv("x", "a/0", out=out)
        task = asyncio.ensure_future(asyncio.wait_for(future, None))
        await asyncio.sleep(0)
        pair.a.send("x", value, to="b/0")
        eventually(future.done)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    for out in None, {"x": [zeros()]}:
        asyncio.run(cancel_once_arrived(out))
        assert_same(pair.b.recv("x", "a/0"), value)


def test_what_cannot_travel_is_refused_by_its_path(pair):
    cycle, doubled = [], []
    cycle += cycle, cycle
    for _ in range(60):
        doubled = [doubled] * 1000
    for value, kind, words in [
        ({"a": [1, {2}]}, TypeError, r"'a\[1\]': set is not"),
        (Batch(ones(), object()), TypeError, "'reward': object is not"),
        (Batch, TypeError, "the value: type is not"),
        ({"a": {frozenset(): 1}}, TypeError, "'a' has a key of type frozenset"),
        ({math.nan: 1}, TypeError, "NaN"),
        ({"a": [ones().to_sparse()]}, TypeError, r"'a\[0\]'.*sparse"),
        (cycle, ferry.InvalidArgument, "contains itself"),
        (nest(101), ferry.InvalidArgument, "100 levels"),
        (doubled, ferry.InvalidArgument, "too many values"),
        (["x" * 2**20] * 2**19, ferry.InvalidArgument, "16 MiB"),
        ([bytes(13 << 20)], ferry.InvalidArgument, "16 MiB"),
        ({"a" * 5000: [ones()]}, ferry.InvalidArgument, "4096"),
    ]:
        with pytest.raises(kind, match=words):
            pair.a.isend("x", value, to="b/0")
    with pytest.raises(ferry.InvalidArgument, match="contains itself"):
        pair.b.irecv("x", "a/0", out=cycle)
    with pytest.raises(TypeError, match="int is not a tensor"):
        pair.b.irecv("x", "a/0", out=5)
    assert pair.cross(["x" * (15 << 20)]) == ["x" * (15 << 20)]


def test_malformed_structure_is_an_error():
    for structure in [
        *(b"\xff", b"[", b"[" * 100_000, b"{}", b"1", b'{"set":"a"}', b'{"tensor":"other"}'),
        *(
            b'[{"tensor":"t"},%b]' % part
            for part in [
                *(b'{"tensor":"t"}', b'{"tuple":"ab"}', b'{"bytes":"?"}', b'{"int":"z"}'),
                *(b'{"dict":[1]}', b'{"dict":[[],1]}', b'{"dict":[1,1,1,2]}', b'{"complex":[[]]}'),
            ]
        ),
    ]:
        with pytest.raises(ferry.Error, match="malformed") as raised:
            rebuild({"t": ones()}, structure)
        assert raised.value.code == "DATA_LOSS"


def test_malformed_message_fails_only_its_receive(master, join, programs):
    receiver = join("b/0")
    sender = programs.start(
        """
        import sys
        from tensorferry._tensors import nested
        with ferry.Worker("a/0", sys.argv[1]) as worker, worker.join("test") as session:
            nested._JSON.encode = lambda value: "[1"
            for value in [1], [1], b"next":
                session.send("x", value, "b/0")
        """,
        master.address,
    )
    for out in None, [0]:
        with pytest.raises(ferry.Error, match="malformed"):
            receiver.recv("x", "a/0", out=out)
    assert receiver.recv("x", "a/0").memoryview() == b"next"
    programs.finish(sender)


def test_nested_values_go_to_many(join):
    root, *others = map(join, ["root/0", "rollout/0", "rollout/1"])
    eventually(lambda: len(root.members()) == 3)
    value = {"x": [torch.arange(2**21)], 1: "one"}
    for send in [
        lambda: root.send("x", value, ["rollout/0", "rollout/1"]),
        lambda: root.isend("x", value, ("rollout/0", "rollout/1")).wait(),
        lambda: root.broadcast("x", value),
        lambda: root.ibroadcast("x", value, "rollout/*").wait(),
    ]:
        out = {"x": [torch.zeros(2**21, dtype=torch.int64)]}
        receives = [others[0].irecv("x", "root/0"), others[1].irecv("x", "root/*", out=out)]
        send()
        for got in ferry.wait(receives):
            assert (torch.equal(got["x"][0], value["x"][0]), got[1]) == (True, "one")
    for to in None, ["rollout/0", 1]:
        with pytest.raises(TypeError, match="to must be"):
            root.send("x", 1, to)


def test_i_forms_of_a_sessions_other_calls(pair):
    sent = [pair.a.isend("x", [torch.ones(2**20)], "b/0"), pair.a.iend("x", "b/0")]
    assert len(pair.b.recv("x", "a/0")) == 1
    with pytest.raises(ferry.EndOfStream):
        pair.b.recv("x", "a/0")
    ferry.wait(sent)
    ferry.wait([each.ibarrier("both", count=2) for each in (pair.a, pair.b)])
    assert pair.a.ipath_to("b/0").wait() == pair.a.path_to("b/0")
    pair.a.iclose().wait()
    with pytest.raises(ferry.Aborted):
        pair.b.recv("y", "a/0")


def test_i_forms_of_leaving(pair):
    async def leave():
        async with pair.a:
            pass

    asyncio.run(leave())
    pair.a.ileave().wait()
    eventually(lambda: pair.b.members() == [pair.b.worker_name])
    receive = pair.b.irecv("x", ferry.ANY)
    pair.b.iabort("enough").wait()
    with pytest.raises(ferry.Aborted, match="enough"):
        receive.wait()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_lost_sender_leaves_plain_values_as_they_were(master, join, programs, fault):
    receiver = join("b/0")
    sender = programs.start(
        """
        import sys
        session = ferry.Worker("a/0", sys.argv[1], transport="tcp").join("test")
        sent = session.isend("x", {"data": [bytearray(b"1" * 2**24)], "n": 1}, "b/0")
        session.send("announced", None, "b/0")
        sys.stdin.read()
        """,
        master.address,
    )
    assert receiver.recv("announced", "a/0") is None
    stop(sender, fault)
    out = {"data": [np.zeros(2**24, "u1")], "n": 0}
    try:
        with pytest.raises((ferry.Unavailable, ferry.DeadlineExceeded)):
            receiver.recv("x", "a/0", out=out, timeout=0.5)
        assert out["n"] == 0
    finally:
        sender.kill()

"""Models and types arrive as they were."""

import io

import numpy as np
import pytest
import torch
from conftest import eventually

import tensorferry as ferry


class Fused(torch.nn.Module):
    """Its state dict has copies of the halves of one parameter."""

    def __init__(self, loads=True):
        super().__init__()
        self.qk = torch.nn.Parameter(torch.randn(2, 3))
        self.bias = torch.nn.Parameter(torch.randn(3))
        self.register_state_dict_post_hook(split)
        if loads:
            self.register_load_state_dict_pre_hook(fuse)


def split(module, state, prefix, metadata):
    state["q"], state["k"] = (half.clone() for half in state.pop("qk"))


def fuse(module, state, *rest):
    state["qk"] = torch.stack([state.pop("q"), state.pop("k")])


class WithExtraState(torch.nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def are_equal(a, b):
    return all(map(torch.equal, a.parameters(), b.parameters()))


@pytest.mark.parametrize("make", [Fused, lambda: torch.nn.Linear(3, 3)])
@pytest.mark.parametrize("call", ["fetch", "ifetch", "dropped ifetch", "serve", "recv", "irecv"])
def test_out_updates_the_model_itself(pair, make, call):
    trained, model = make(), make()
    pair.a.publish("policy", trained)
    pair.a.send("policy", trained, to="b/0")
    if call == "dropped ifetch":
        pair.b.ifetch("policy", out=model)
        eventually(lambda: are_equal(model, trained))
    elif call == "serve":
        pair.b.fetch("policy", out=model, serve=True)
    else:
        source = {"source": "a/0"} if "recv" in call else {}
        result = getattr(pair.b, call)("policy", out=model, **source)
        if isinstance(result, ferry.Future):
            result.wait()
    assert are_equal(model, trained)


def test_model_that_moves_its_tensors_meanwhile_is_updated_all_the_same(pair):
    trained, model = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    fetching = pair.b.ifetch("policy", out=model)
    model.double().float()
    pair.a.publish("policy", trained)
    fetching.wait()
    assert are_equal(model, trained)


def test_model_that_cannot_load_its_copies_is_an_error(pair):
    pair.a.publish("policy", Fused())
    with pytest.raises(ferry.InvalidArgument, match="copies, such as 'q'"):
        pair.b.fetch("policy", out=Fused(loads=False))


def test_serving_copies_of_a_model_keeps_only_the_last(pair):
    model = Fused()
    del model.bias
    served = []
    for version in range(3):
        pair.a.publish("policy", Fused(), version=version)
        served.append(pair.b.fetch("policy", out=model, serve=True))
    assert [each.retired for each in served] == [True, True, False]


def test_none_is_left_out_and_other_values_on_request(pair):
    trained, model = WithExtraState(None), WithExtraState(None)
    pair.a.publish("none", trained)
    pair.b.fetch("none", out=model)
    assert are_equal(model, trained)

    model = WithExtraState(None)
    pair.a.send("none", trained, to="b/0")
    pair.b.recv("none", source="a/0", out=model)
    assert are_equal(model, trained)

    trained, model = WithExtraState(io.BytesIO(b"scales")), WithExtraState(io.BytesIO())
    with pytest.raises(TypeError, match=r"'_extra_state': BytesIO .* skip_non_tensors=True"):
        pair.a.publish("bytes", trained)
    pair.a.publish("bytes", trained, skip_non_tensors=True)
    pair.b.fetch("bytes", out=model, skip_non_tensors=True)
    assert are_equal(model, trained)


def test_extra_state_of_plain_values_is_fetched(pair):
    trained, model = WithExtraState({"scale": 0.5}), WithExtraState({"scale": 1.0})
    pair.a.publish("policy", trained)
    assert pair.b.fetch("policy", out=model)["_extra_state"] == {"scale": 0.5}
    assert are_equal(model, trained)
    assert model.get_extra_state() == {"scale": 0.5}


def test_what_was_fetched_is_saved_as_a_plain_state_dict(pair, tmp_path):
    trained, model = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    pair.a.publish("policy", trained, version=3, meta=b"\xff")
    torch.save(pair.b.fetch("policy"), tmp_path / "saved.pt")
    loaded = torch.load(tmp_path / "saved.pt", weights_only=True)
    model.load_state_dict(loaded)
    assert are_equal(model, trained)
    assert (loaded.version, loaded.meta) == (3, b"\xff")


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_every_dtype_of_pytorch_arrives_as_it_was_or_is_refused(pair):
    dtypes = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    refused = set()
    for dtype in sorted(dtypes, key=str):
        if "qint" in str(dtype) or "quint" in str(dtype):
            continue  # Bytes cannot be viewed as those.
        bits = torch.arange(32, dtype=torch.uint8) % 2
        for _ in range(2):  # The second time takes the quick way.
            try:
                pair.a.send("x", bits.view(dtype), to="b/0")
            except TypeError:
                refused.add(dtype)
                continue
            got = pair.b.recv("x", source="a/0")
            assert (got.dtype, got.view(torch.uint8).tolist()) == (dtype, bits.tolist())
    assert torch.uint4 in refused
    assert not refused & {torch.uint8, torch.bfloat16, torch.float4_e2m1fn_x2}


def test_argument_that_is_wrong_in_itself_raises_at_the_call(pair):
    one, frozen = np.ones(2), np.frombuffer(bytes(16))
    graph = ferry.Graph()
    x = graph.placeholder("float32")
    y = graph.identity(x)
    pair.a.extend(graph)
    pair.b.expose("kv", np.ones((2, 2)))
    remote = pair.a.open("kv", owner="b/0")
    calls = {
        "the metadata takes": lambda: pair.a.isend("x", one, to="b/0", meta="x" * 70_000),
        "no/such/name": lambda: pair.a.isend("x", one, to="no/such/name/at/all"),
        "the name takes": lambda: pair.a.irecv("x" * 5000, source="b/0"),
        "read-only": lambda: pair.a.irecv("x", source="b/0", out=frozen),
        "not both": lambda: pair.a.ifetch("p", out={"w": one}, device="cpu"),
        "written twice": lambda: remote.iread(np.ones((2, 2)), index=[0, 1], out_index=[0, 0]),
        "where the graph has": lambda: pair.a.make_callable(y, feeds=x).irun(one),
    }
    for words, call in calls.items():
        with pytest.raises(ferry.InvalidArgument, match=words):
            call()


def test_text_in_meta_counts_as_utf8(pair):
    meta = {"prompt": "你" * 15_000, "file": "\udc80"}
    pair.a.send("x", np.ones(1), to="b/0", meta=meta)
    assert pair.b.recv_message("x", source="a/0").meta == meta

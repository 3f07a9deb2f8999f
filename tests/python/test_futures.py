"""What a future keeps, and for whom."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from conftest import eventually

import tensorferry as ferry


def test_threads_that_wait_for_one_future_get_the_same_value(pair):
    tensors = {str(i): torch.ones(1, dtype=torch.float8_e5m2) for i in range(200)}
    with ThreadPoolExecutor(4) as threads:
        for _ in range(10):
            future = pair.b.irecv("x", source="a/0")
            waits = [threads.submit(future.wait) for _ in range(4)]
            pair.a.send("x", tensors, to="b/0")
            assert all(each.result() is future.wait() for each in waits)


@pytest.mark.parametrize("waited", [False, True])
def test_module_that_keeps_its_own_receive_is_collected(pair, waited):
    model = torch.nn.Linear(2, 2)
    model.receiving = pair.b.irecv("x", source="a/0", out=model)
    pair.a.send("x", torch.nn.Linear(2, 2), to="b/0")
    if waited:
        assert model.receiving.wait() is model
    gone = weakref.ref(model)
    del model
    eventually(lambda: gc.collect() >= 0 and gone() is None)


def test_calls_keep_no_reference_to_their_tensors(pair):
    for library in np, torch:
        source, out = library.ones(2), library.zeros(2)
        pair.a.send("x", {"w": source}, to="b/0")
        result = pair.b.recv("x", source="a/0")["w"]
        pair.cross(source, out=out)
        pair.a.send("x", source, to="b/0")
        pair.b.irecv_message("x", source="a/0", out=out).wait()
        references = [weakref.ref(each) for each in (source, out, result)]
        del source, out, result
        assert [each() for each in references] == [None] * 3


def test_ctrl_c_just_after_the_message_came_leaves_it_for_the_next(pair):
    class Interrupted(torch.nn.Linear):
        def parameters(self):
            raise KeyboardInterrupt

    sent = torch.nn.Linear(2, 2)
    pair.a.send("x", sent, to="b/0")
    with pytest.raises(KeyboardInterrupt):
        pair.b.recv("x", source="a/0", out=Interrupted(2, 2))
    assert torch.equal(pair.b.recv("x", source="a/0")["weight"], sent.weight)


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"name": None}, TypeError, "name must be a str, not None"),
        ({"name": "\udc80"}, TypeError, "name must be text that UTF-8 can hold"),
        ({"to": 3}, TypeError, "to must be a str, not 3"),
        ({"step": 1.0}, TypeError, "step must be a whole number, not 1.0"),
        ({"step": 1 << 63}, ferry.InvalidArgument, "step does not fit in 64 bits"),
        ({"timeout": float("nan")}, ferry.InvalidArgument, "0 or more seconds"),
        ({"stream": "default"}, TypeError, "stream must be a CUDA stream"),
    ],
)
def test_wrong_argument_raises_at_the_call_and_holds_nothing(pair, options, kind, words):
    tensor = torch.ones(1 << 16)
    for send in pair.a.send, pair.a.isend:
        with pytest.raises(kind, match=words):
            send(**{"name": "x", "value": tensor, "to": "b/0"} | options)
        assert tensor.untyped_storage().resizable()

"""One timeline of a cluster."""

import collections
import itertools
import json
import os
import threading

import numpy as np
import pytest
from conftest import ODD_NAME

import tensorferry as ferry

A, B = "/job:a/replica:0/task:0", "/job:b/replica:0/task:0"


def read_spans(path):
    """By server and activity. It checks that Perfetto can draw them: a row's may not overlap."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {(e["name"], e["tid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    spans, rows = collections.defaultdict(list), collections.defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            assert names["thread_name", event["tid"]] == event["cat"]
            event["end"] = round(event["ts"] + event["dur"], 3)
            spans[names["process_name", event["pid"]], event["cat"]].append(event)
            rows[event["tid"]].append(event)
    for row in rows.values():
        assert all(0 <= a["ts"] <= a["end"] < b["ts"] for a, b in itertools.pairwise(row))
    return spans


@pytest.fixture
def client(master):
    with ferry.Client(master.address, timeout=60) as connected:
        yield connected


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "trace.json"


def test_transfers_with_their_names_sizes_and_outcomes(pair, client, path):
    pair.cross(np.zeros(1))  # Before it.
    with client.trace(path) as trace:
        receives = [pair.b.irecv(ODD_NAME, source=ferry.ANY, step=n) for n in range(5)]
        for n in range(5):
            pair.a.send(ODD_NAME, np.zeros(10**n), to="b/0", step=n)
        ferry.wait(receives)
        with pytest.raises(TimeoutError):
            pair.b.recv("never", source="a/0", timeout=0.01)
    spans, info = read_spans(path), trace.finish()

    assert (info.servers, info.dropped, info.problems) == (["master", A, B], 0, [])
    assert info.spans == sum(map(len, spans.values())) == 11
    *received, failed = spans[B, "receive"]
    for n, (send, receive) in enumerate(zip(spans[A, "send"], received, strict=True)):
        both = {"status": "OK", "session": "test", "bytes": 8 * 10**n, "transport": "shm"}
        both |= {"step": str(n)} if n else {}
        assert (send["name"], send["args"]) == (ODD_NAME, both | {"peer": B})
        assert (receive["name"], receive["args"]) == (ODD_NAME, both | {"peer": A})
        assert receive["ts"] < send["ts"]
    assert (failed["args"]["status"], failed["dur"] >= 10_000) == ("DEADLINE_EXCEEDED", True)


def test_reads_writes_and_fetches_at_both_ends(pair, client, path):
    blocks = np.zeros((4, 100), np.uint8)
    with client.trace(path), pair.a.expose("kv", [blocks], block_dim=0, writable=True):
        remote = pair.b.open("kv", owner="a/0")
        remote.read(index=[1], out=[blocks.copy()], out_index=[0])
        remote.write([blocks.copy()], index=[1, 2], value_index=[0, 1])
        with pair.a.publish("w", {"x": blocks}, version=7):
            pair.b.fetch("w")
    spans = read_spans(path)
    sizes = {key: [span["args"].get("bytes") for span in found] for key, found in spans.items()}
    assert sizes[B, "read"] == sizes[A, "serve_read"] == [100, 400]
    assert sizes[B, "write"] == sizes[A, "serve_write"] == [200]
    assert [(span["name"], span["args"]["step"]) for span in spans[B, "fetch"]] == [("w", "7")]
    assert ("FindVersion", B) in {(s["name"], s["args"]["peer"]) for s in spans["master", "rpc"]}


def test_a_delta_is_a_read_at_both_ends(pair, client, path):
    weights = np.zeros(1 << 20, np.uint8)
    pair.a.publish("w", {"x": weights}, version=1)
    out = pair.b.fetch("w")
    weights[::1000] = 1
    with client.trace(path), pair.a.publish("w", {"x": weights}, version=2):
        received = pair.b.prefetch("w", out=out).bytes_received
    spans = read_spans(path)
    assert 0 < received < 1000
    for key in (B, "read"), (A, "serve_read"):
        assert [span["args"]["bytes"] for span in spans[key]] == [received]


def test_a_step_holds_its_part_and_that_its_op(master, client, path):
    def double(x):
        return 2 * x

    with (
        ferry.Worker("a/0", master.address) as a,
        ferry.Worker("b/0", master.address, ops=[double]) as b,
    ):
        session, _ = a.join("s"), b.join("s")
        graph = ferry.Graph()
        x = graph.placeholder("float64")
        y = graph.node("double", x, name="twice")
        session.extend(graph)
        with client.trace(path):
            session.run(y, {x: np.ones(3)})
    spans = read_spans(path)
    (step,), (part,), (op,) = spans[A, "step"], spans[B, "part"], spans[B, "op"]
    assert step["args"]["step"] == part["args"]["step"] == op["args"]["step"]
    assert step["ts"] < op["ts"] < op["end"] < step["end"]
    assert (op["name"], part["ts"] < op["ts"] < op["end"] < part["end"]) == ("twice", True)


def test_worker_that_comes_and_goes_loses_no_task(master, client, path):
    def numbers(task):
        yield np.array(task.start)

    with ferry.Worker("a/0", master.address) as a, client.trace(path) as trace:
        client.create_dataset("d", ferry.ranges(3, 1), "numbers")
        with ferry.Worker("b/0", master.address, ops=[ferry.source(numbers)]):
            assert len(list(a.consume(client.submit_job("d", name="j")))) == 3
    assert trace.finish().problems == []
    assert sorted(span["name"] for span in read_spans(path)[B, "task"]) == [
        f"j: task {n}" for n in range(3)
    ]


def test_one_trace_at_a_time_and_a_dropped_one_writes_nothing(pair, client, path):
    first = client.trace(path)
    with pytest.raises(ferry.Error, match="another trace is recording"):
        client.trace(path)
    del first
    assert os.listdir(path.parent) == []
    with client.trace(path):
        pair.cross(np.zeros(1))
    assert len(read_spans(path)[A, "send"]) == 1


def test_nothing_is_lost_or_doubled_between_collections(pair, client, path):
    count = 20_000
    with client.trace(path):
        sender = threading.Thread(
            target=lambda: [pair.a.send("x", b"1", to="b/0", step=n + 1) for n in range(count)]
        )
        sender.start()
        for n in range(count):
            pair.b.recv("x", source="a/0", step=n + 1)
        sender.join()
    spans = read_spans(path)
    for key in (A, "send"), (B, "receive"):
        assert [int(span["args"]["step"]) for span in spans[key]] == list(range(1, count + 1))

"""What a running cluster tells of itself: what waits for what, and its metrics."""

import concurrent.futures
import json
import re
import socket
import urllib.error
import urllib.request

import numpy as np
import pytest
from conftest import ODD_NAME, eventually

import tensorferry as ferry

A, B = "/job:a/replica:0/task:0", "/job:b/replica:0/task:0"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(server, path):
    with DIRECT.open(f"http://{server.metrics_address}{path}", timeout=60) as response:
        return response.read().decode()


def metric(server, name, /, **labels):
    """The sum of the samples that have those labels."""
    samples = re.findall(rf"^tensorferry_{name}(\{{.*\}})? (\S+)$", get(server, "/metrics"), re.M)
    wanted = [f'{label}="{value}"' for label, value in labels.items()]
    values = [float(value) for has, value in samples if all(each in has for each in wanted)]
    assert values, f"there is no {name} with {labels}"
    return sum(values)


@pytest.fixture
def metered(master):
    with (
        ferry.Worker("a/0", master.address, metrics=":0", transport="tcp") as a,
        ferry.Worker("b/0", master.address, metrics="127.0.0.1", transport="tcp") as b,
    ):
        yield a, b, a.join("s"), b.join("s")


def test_every_kind_of_wait_says_what_is_missing(master):
    with (
        concurrent.futures.ThreadPoolExecutor() as threads,
        ferry.Client(master.address) as client,
        ferry.Worker("a/0", master.address) as worker,
        ferry.Worker("b/0", master.address) as other,
    ):
        a, b = worker.join(ODD_NAME), other.join(ODD_NAME)
        held = [b.irecv("x", source="a/0", step=3), a.isend("big", np.zeros(1 << 20), to="b/0")]
        held += [a.irecv("y", source="c/0"), a.publish("w", {"x": np.zeros(1)}, version=1)]
        threads.submit(a.barrier, "epoch")
        threads.submit(b.wait_version, "w", after=1)
        threads.submit(held[-1].wait_fetched, 2)
        threads.submit(other.join, ODD_NAME, wait_for={"c": 2})
        expected = {
            (B, f'receive "x" (step 3) from {A}'): "no such message has been sent",
            (A, f'send "big" to {B}'): "its receive has not been posted",
            (A, 'receive "y" from /job:c/replica:0/task:0'): "has not joined the session",
            (A, 'barrier "epoch"'): f"still missing: {B}",
            (B, 'wait for a version of "w"'): "the last to be published was version 1",
            (A, 'wait for readers of "w"'): "0 of 2 readers",
            (B, "join"): "0 of 2",
        }

        def described():
            cluster = client.describe()
            causes = {(wait.worker, wait.what): wait.cause for wait in cluster.waits}
            return all(text in causes.get(key, "") for key, text in expected.items()) and cluster

        cluster = eventually(described)
        assert cluster.waiting == len(cluster.waits) == len(expected)
        assert {wait.session for wait in cluster.waits} == {ODD_NAME}
        seconds = [wait.seconds for wait in cluster.waits]
        assert seconds == sorted(seconds, reverse=True)
        a.close()
        eventually(lambda: client.describe().waiting == 0)


def test_of_many_waits_the_oldest_are_listed(pair):
    held = [pair.b.irecv("x", source=ferry.ANY, step=n + 1) for n in range(1000)]
    cluster = ferry.Client(pair.master.address).describe()
    assert (cluster.waiting, len(cluster.waits)) == (len(held), 100)
    assert cluster.waits[0].what == 'receive "x" (step 1) from any worker'


def test_queued_bytes_and_leases_rise_and_fall(metered):
    sender, receiver, a, b = metered
    a.send("small", np.zeros(1000, np.uint8), to="b/0")
    large = a.isend("large", np.zeros(1 << 20, np.uint8), to="b/0")
    lease = a.expose("kv", [np.zeros((4, 8))], block_dim=0).lease([1])
    assert metric(sender, "queued_bytes", direction="sent") == 1 << 20
    assert 1000 <= metric(receiver, "queued_bytes", direction="received") < 4000
    assert metric(sender, "waiting_operations") == metric(sender, "leases") == 1

    b.recv("small", source=ferry.ANY)
    b.recv("large", source="a/0")
    large.wait()
    lease.revoke()
    lease.returned.wait()
    assert metric(sender, "queued_bytes") == metric(receiver, "queued_bytes") == 0
    assert metric(sender, "waiting_operations") == metric(sender, "leases") == 0
    for worker, direction in (sender, "sent"), (receiver, "received"):
        moved = metric(worker, "transferred_bytes_total", transport="tcp", direction=direction)
        assert moved == metric(worker, "transferred_bytes_total") == (1 << 20) + 1000


def test_a_read_counts_at_both_ends_and_an_end_of_stream_is_no_failure(metered):
    owner, reader, a, b = metered
    blocks = np.zeros((4, 100), np.uint8)
    with a.expose("kv", [blocks], block_dim=0):
        b.open("kv", owner="a/0").read(index=[1, 2], out=[blocks.copy()], out_index=[0, 1])
        # The owner hears later that the bytes arrived, and closing the pool would cancel that.
        eventually(lambda: metric(owner, "transferred_bytes_total", direction="sent") > 0)
    a.end("x", to="b/0")
    with pytest.raises(ferry.EndOfStream):
        b.recv("x", source="a/0")
    assert metric(owner, "transferred_bytes_total", direction="sent") == 200
    assert metric(reader, "transferred_bytes_total", direction="received") == 200
    assert metric(reader, "transfer_seconds_count") == 1
    assert metric(owner, "transfer_seconds_count", operation="serve_read") == 1
    assert metric(reader, "transfer_failures_total") == 0
    owner.close()
    eventually(lambda: metric(reader, "links") == 0)
    assert metric(reader, "link_failures_total") == 0


def test_worker_counts_the_heartbeats_of_an_absent_master(free_port):
    address = f"127.0.0.1:{free_port}"
    with (
        ferry.Master(address, heartbeat_interval=0.05, heartbeat_misses=1000) as master,
        ferry.Worker("a/0", master.address, metrics=":0") as worker,
    ):
        before = metric(worker, "missed_heartbeats_total")
        master.close()
        eventually(lambda: metric(worker, "missed_heartbeats_total") >= before + 5)
        assert get(worker, "/healthz") == "serving\n"


def test_master_counts_leases_and_tasks_and_lists_its_workers_ports():
    with (
        ferry.Master("127.0.0.1:0", metrics=":0") as master,
        ferry.Worker("a/0", master.address, metrics=":0") as a,
        ferry.Worker("b/0", master.address) as b,
        ferry.Client(master.address) as client,
    ):
        assert b.metrics_address is None
        targets = [{"targets": [a.metrics_address], "labels": {"worker": A}}]
        assert json.loads(get(master, "/targets")) == targets
        a.join("brief", lease=0.01).leave()
        eventually(lambda: metric(master, "master_expired_sessions_total") == 1)
        client.create_dataset("d", ferry.ranges(3, 1), "numbers")
        client.submit_job("d", name='j"')
        assert metric(master, "master_job_tasks", name='j\\"', state="finished") == 0


def test_bad_requests_leave_the_port_serving(metered):
    worker = metered[0]
    host, port = worker.metrics_address.split(":")
    with socket.create_connection((host, port)):  # It says nothing, and holds nobody up.
        for request in b"\x00\xff\r\n\r\n", b"GET /metrics HTTP/1.1\r\n\r\n" * 50, b"GET " * 9999:
            with socket.create_connection((host, port)) as hasty:
                hasty.sendall(request)
        with pytest.raises(urllib.error.HTTPError, match="404") as missing:
            get(worker, "/")
        assert "/metrics" in missing.value.read().decode()
        assert metric(worker, "sessions") == 1


def test_metrics_that_cannot_be_served_are_an_error(master, metered):
    with pytest.raises(ferry.Error, match=r"the metrics: cannot listen on .* in use"):
        ferry.Worker("c/0", master.address, metrics=metered[0].metrics_address)
    with pytest.raises(ferry.Error, match=r"the metrics: listening on 0\.0\.0\.0:7421 would let"):
        ferry.Master("127.0.0.1:0", metrics="0.0.0.0")
    with pytest.raises(ValueError, match="is not an address"):
        ferry.Master("127.0.0.1:0", metrics="a b")

"""Without credentials, the host's other users stay out."""

import os
import socket

import numpy as np
import pytest
from conftest import eventually

import tensorferry as ferry

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become other users")

OWNER, STRANGER = 64801, 64802
PREAMBLE = """
import os, sys, grpc
import tensorferry as ferry
os.setuid(int(sys.argv[1]))
"""
SERVE = """
master = ferry.Master(sys.argv[2], metrics="127.0.0.1:0")
worker = ferry.Worker("w/0", master.address)
print(master.address, worker.address, master.metrics_address)
input()
"""
DESCRIBE = """
try:
    workers = ferry.Client(sys.argv[2], timeout=60).describe().workers
    print(*(each.error or "ok" for each in workers))
except ferry.Error as error:
    print(error.code, error)
"""
INSECURE = {"TENSORFERRY_INSECURE": "1"}


@pytest.fixture
def serve(programs):
    def start(user, listen="127.0.0.1:0", env=None):
        servers = programs.start(SERVE, str(user), listen, preamble=PREAMBLE, env=env)
        return servers.stdout.readline().split()

    return start


@pytest.fixture
def describe(programs):
    return lambda user, master, env=None: programs.run(
        DESCRIBE, str(user), master, preamble=PREAMBLE, env=env
    )


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "127.0.0.2:0", "localhost:0", "[::1]:0"])
def test_each_end_refuses_another_user(serve, describe, listen):
    if "::" in listen and not has_ipv6():
        pytest.skip("this host has no IPv6")
    master, _, _ = serve(OWNER, listen)
    assert describe(OWNER, master) == "ok\n"
    by_caller = describe(STRANGER, master)
    assert by_caller.startswith("UNAUTHENTICATED")
    assert f"it belongs to another user (uid {OWNER})" in by_caller
    by_server = describe(STRANGER, master, INSECURE)
    assert by_server.startswith("UNAUTHENTICATED")
    assert f"it takes calls only from its own user (uid {OWNER})" in by_server


@pytest.mark.skipif(not has_ipv6(), reason="this host has no IPv6")
def test_localhost_reaches_a_master_that_has_only_ipv6(serve, describe):
    # Held in both families, or another server could be given the same port on 127.0.0.1.
    with socket.socket(socket.AF_INET6) as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        reserved.bind(("::", 0))
        port = reserved.getsockname()[1]
        serve(OWNER, f"[::1]:{port}")
        assert describe(OWNER, f"localhost:{port}") == "ok\n"


def test_root_is_trusted_but_does_not_trust(serve, describe, master):
    owned, _, _ = serve(OWNER)
    assert "it belongs to another user" in describe(0, owned)
    assert describe(0, owned, INSECURE) == "ok\n"
    assert "it takes calls only from its own user (uid 0)" in describe(STRANGER, master.address)


@pytest.mark.parametrize("env", [INSECURE, {"TENSORFERRY_TOKEN": "t"}])
def test_a_token_or_insecure_lets_users_work_together(serve, describe, env):
    master, _, _ = serve(OWNER, env=env)
    assert describe(STRANGER, master, env) == "ok\n"


def test_a_worker_refuses_every_service_but_health(serve, programs):
    _, worker, metrics = serve(OWNER)
    codes = programs.run(
        """
        with grpc.insecure_channel(sys.argv[2], [("grpc.enable_http_proxy", 0)]) as channel:
            for method in sys.argv[3:]:
                try:
                    list(channel.stream_stream(method)(iter([b""]), timeout=60))
                    print("OK")
                except grpc.RpcError as error:
                    print(error.code().name)
        """,
        str(STRANGER),
        worker,
        "/grpc.health.v1.Health/Check",
        "/tensorferry.v1.WorkerService/DescribeWorker",
        "/tensorferry.v1.WorkerService/Link",
        "/tensorferry.v1.ProfilerService/Record",
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        preamble=PREAMBLE,
        quiet=False,
    )
    assert codes.split() == ["OK"] + ["UNAUTHENTICATED"] * 4
    fetch = """
        connection = http.client.HTTPConnection(sys.argv[2])
        connection.request("GET", "/metrics")
        print(connection.getresponse().status)
        """
    imports = "import http.client, encodings.idna\n"  # Another user may not read them.
    assert programs.run(fetch, str(STRANGER), metrics, preamble=imports + PREAMBLE) == "200\n"


def test_a_worker_does_not_follow_its_masters_port_to_another_user(serve, caplog, free_port):
    master = ferry.Master(f"127.0.0.1:{free_port}", heartbeat_interval=0.4)
    with ferry.Worker("mine/0", master.address) as worker:
        master.close()
        serve(STRANGER, master.address, INSECURE)
        eventually(lambda: f"it belongs to another user (uid {STRANGER})" in caplog.text)
        with ferry.Client(master.address, insecure=True) as client:
            assert worker.name not in [each.name for each in client.describe().workers]


@pytest.mark.parametrize("open_end", ["master", "worker"])
@pytest.mark.parametrize("confined", [False, True])
def test_insecure_file_tasks_need_data_dirs(tmp_path, open_end, confined):
    np.save(tmp_path / "a.npy", np.arange(3))
    options = {"insecure": open_end == "worker", "data_dirs": [tmp_path] if confined else []}
    with (
        ferry.Master("127.0.0.1:0", insecure=open_end == "master") as master,
        ferry.Worker("w/0", master.address, run_tasks=True, **options),
        ferry.Client(master.address) as client,
    ):
        client.create_dataset("in", tmp_path / "a.npy")
        job = client.submit_job("in", output=ferry.Output("out", tmp_path / "out"))
        if confined:
            client.wait_job(job)
        else:
            with pytest.raises(ferry.Error, match="need the worker's --data-dirs"):
                client.wait_job(job)
    assert bool(list(tmp_path.glob("out/*.safetensors"))) == confined

"""gRPC reflection and health, as grpcurl sees them."""

import base64
import json
import os
import signal
import subprocess
from dataclasses import dataclass, field, replace

import grpc
import pytest
from certificates import make_certificates, tls
from conftest import LONG_WAIT, Cluster, eventually, finish, freeze
from tools import needs

pytestmark = needs("grpcurl")

TOKEN = "hunter2-hunter2"
ENV = {"TENSORFERRY_TOKEN": TOKEN}
HEALTH = "grpc.health.v1.Health"
MASTER, WORKER = "tensorferry.v1.MasterService", "tensorferry.v1.WorkerService"
PROFILER = "tensorferry.v1.ProfilerService"
REFLECTION = [f"grpc.reflection.{version}.ServerReflection" for version in ("v1", "v1alpha")]


def header(token):
    return ["-H", f"ferry-token-bin: {base64.b64encode(token.encode()).decode()}"]


def token_authority(commands, folder):
    """The flags with which grpcurl checks a token's servers."""
    (folder / "authority.pem").write_text(commands.run("authority", env=ENV).stdout)
    return ["-cacert", folder / "authority.pem", "-authority", "tensorferry"]


@dataclass
class Grpcurl:
    commands: object
    address: str
    flags: list = field(default_factory=lambda: ["-plaintext"])

    def start(self, *words, flags=()):
        line = ["grpcurl", "-connect-timeout=60", *self.flags, *flags, self.address, *words]
        pipe = subprocess.PIPE
        self.commands.processes.append(subprocess.Popen(line, stdout=pipe, stderr=pipe, text=True))
        return self.commands.processes[-1]

    def output(self, *words, flags=()):
        result = finish(self.start(*words, flags=flags))
        assert result.returncode == 0, result.stderr
        return result.stdout

    def refusal(self, *words, flags=()):
        result = finish(self.start(*words, flags=flags))
        assert result.returncode != 0, result.stdout
        return result.stderr

    def call(self, method, **request):
        return json.loads(self.output(method, flags=["-d", json.dumps(request)]))

    def health(self, service=""):
        return self.call(f"{HEALTH}/Check", service=service)["status"]

    def watch(self, service=""):
        """The statuses, as they come."""
        watcher = self.start(f"{HEALTH}/Watch", flags=["-d", json.dumps({"service": service})])
        return (line.split('"')[3] for line in watcher.stdout if '"status"' in line)


def list_services(address, reflection, authority=None):
    """By one version of reflection; grpcurl would take whichever answers."""
    options = [("grpc.enable_http_proxy", 0)]
    if authority is None:
        channel = grpc.insecure_channel(address, options)
    else:
        options.append(("grpc.ssl_target_name_override", "tensorferry"))
        credentials = grpc.ssl_channel_credentials(authority.read_bytes())
        channel = grpc.secure_channel(address, credentials, options)
    with channel:
        call = channel.stream_stream(f"/{reflection}/ServerReflectionInfo")
        question = bytes([7 << 3 | 2, 0])  # Field 7, list_services, is empty text.
        return b"".join(call(iter([question]), timeout=LONG_WAIT))


def start_servers(commands, own_flags=(), grpcurl_flags=("-plaintext",), env=None):
    """A grpcurl for a master and one for its worker, by the service that each has."""
    cluster = Cluster(commands, "127.0.0.1:0", *own_flags, heartbeat_misses=100, env=env)
    worker = cluster.start("worker", "w/0", "--json", *own_flags, env=env)
    addresses = {MASTER: cluster.address, WORKER: json.loads(worker.stdout.readline())["address"]}
    return {name: Grpcurl(commands, at, list(grpcurl_flags)) for name, at in addresses.items()}


@pytest.fixture(params=["clear", "tls", "token"])
def servers(request, commands, tmp_path):
    if request.param == "tls":
        pem = make_certificates(tmp_path)
        return start_servers(commands, tls(pem, "node"), ["-cacert", pem / "ca.crt"])
    if request.param == "token":
        flags = *token_authority(commands, tmp_path), *header(TOKEN)
        return start_servers(commands, (), flags, ENV)
    return start_servers(commands)


def test_services_are_listed_described_and_called(servers):
    for service, server in servers.items():
        assert {service, HEALTH, PROFILER} == set(server.output("list").split())
        assert "rpc Record" in server.output("describe", PROFILER)
        assert "rpc Watch" in server.output("describe", HEALTH)
        assert server.health() == server.health(service) == next(server.watch()) == "SERVING"
    master, worker = servers[MASTER], servers[WORKER]
    assert f"{MASTER}.Heartbeat" in master.output("list", MASTER).split()
    assert "rpc Link ( stream" in worker.output("describe", WORKER)
    assert "repeated string devices" in master.output(
        "describe", "tensorferry.v1.ListDevicesResponse"
    )
    assert "/job:w/replica:0/task:0/device:CPU:0" in master.call(f"{MASTER}/ListDevices")["devices"]
    assert worker.call(f"{WORKER}/DescribeWorker").get("links", []) == []


def test_both_versions_of_reflection_answer(commands):
    for service, server in start_servers(commands).items():
        for reflection in REFLECTION:
            assert service.encode() in list_services(server.address, reflection)


def test_unknown_names_are_not_found(commands):
    for server in start_servers(commands).values():
        request = ["-d", '{"service": "no.Such"}']
        assert "Code: NotFound" in server.refusal(f"{HEALTH}/Check", flags=request)
        assert next(server.watch("no.Such")) == "SERVICE_UNKNOWN"
        assert "not found" in server.refusal("describe", "no.Such")


def test_reflection_needs_the_token_and_health_does_not(commands, tmp_path):
    flags = token_authority(commands, tmp_path)
    for server in start_servers(commands, (), flags, ENV).values():
        assert "needs a token" in server.refusal("list")
        assert "the token is wrong" in server.refusal("list", flags=header("wrong"))
        # Without reflection, grpcurl needs the messages from a file.
        saved = tmp_path / "services.protoset"
        server.output("describe", flags=[*header(TOKEN), "-protoset-out", saved])
        stranger = replace(server, flags=[*flags, "-protoset", saved])
        assert stranger.health() == next(stranger.watch()) == "SERVING"
        for reflection in REFLECTION:
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                list_services(server.address, reflection, tmp_path / "authority.pem")


def test_link_needs_the_token(commands, tmp_path):
    flags = token_authority(commands, tmp_path)
    worker = start_servers(commands, (), flags, ENV)[WORKER]
    with_reflection = ["-d", "", "-reflect-header", header(TOKEN)[1]]
    assert "needs a token" in worker.refusal(f"{WORKER}/Link", flags=with_reflection)


def test_worker_serves_from_registering_until_it_is_a_lame_duck(commands):
    cluster = Cluster(commands, heartbeat_misses=100)
    freeze(cluster.master)
    # It prints its address only once registered, so it gets a loopback address to itself.
    address = f"127.74.{os.getpid() >> 7 & 255}.{os.getpid() % 128 + 1}:7430"
    flags = f"--bind={address}", "--shutdown-mode=wait-for-coordinator", "--coordinator-timeout=inf"
    process = cluster.start("worker", "w/0", *flags)
    worker = Grpcurl(commands, address)
    eventually(lambda: finish(worker.start("list")).returncode == 0)
    statuses = worker.watch()
    assert next(statuses) == worker.health() == "NOT_SERVING"

    cluster.master.send_signal(signal.SIGCONT)
    assert next(statuses) == worker.health() == "SERVING"

    process.terminate()
    assert next(statuses) == worker.health() == "NOT_SERVING"
    assert Grpcurl(commands, cluster.address).health() == "SERVING"


def test_watcher_does_not_hold_up_a_stopping_master(commands):
    cluster = Cluster(commands)
    statuses = Grpcurl(commands, cluster.address).watch()
    assert next(statuses) == "SERVING"
    cluster.master.terminate()
    assert finish(cluster.master).returncode == 0
    assert "SERVING" not in list(statuses)

"""The manifests in deploy/kubernetes: a real API server takes them, and their containers run."""

import functools
import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from conftest import COMMAND, LONG_WAIT, ROOT, eventually, finish
from network import Network, needs_namespaces
from pods import DOCKERFILE, Pod, write_hosts
from tools import needs

pytestmark = [needs_namespaces, needs("kubectl", "setpriv", "prlimit")]

MANIFESTS = ROOT / "deploy/kubernetes"
VARIANTS = "tcp", "bench-tcp", "rdma", "bench-rdma"
SECRETS = {"tensorferry": {"token": "hunter2-hunter2\n"}}
BRIEFLY = {"TENSORFERRY_SECONDS": "0.02", "TENSORFERRY_REPEATS": "1", "TENSORFERRY_JSON": "1"}


@functools.cache
def render(variant):
    """Its one Service, and then its workloads in the order of their names."""
    line = ["kubectl", "kustomize", MANIFESTS / variant]
    objects = yaml.safe_load_all(subprocess.check_output(line, timeout=LONG_WAIT))
    return sorted(objects, key=lambda each: (each["kind"] != "Service", each["metadata"]["name"]))


@pytest.fixture(scope="module")
def network():
    with Network(hosts=5) as network:
        yield network


@pytest.fixture
def kubectl(commands, tmp_path):
    """Calls an API server that has no nodes, on a host that has only loopback."""
    key, tokens = tmp_path / "accounts.key", tmp_path / "tokens.csv"
    subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
    tokens.write_text("secret,admin,admin,system:masters\n")
    etcd = "etcd", f"--data-dir={tmp_path}/etcd", "--listen-client-urls=http://127.0.0.1:2379"
    etcd += ("--advertise-client-urls=http://127.0.0.1:2379",)
    server = (
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--service-account-issuer=test",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        f"--token-auth-file={tokens}",
        f"--cert-dir={tmp_path}",
    )
    client = (
        "kubectl",
        "--kubeconfig=/dev/null",
        "--server=https://127.0.0.1:6443",
        "--token=secret",
        f"--certificate-authority={tmp_path}/apiserver.crt",
        f"--cache-dir={tmp_path}/cache",
    )
    with Network(hosts=1, rails=0) as network, (tmp_path / "log").open("w") as log:
        servers = [
            subprocess.Popen([*network.on(0)["prefix"], *line], stdout=log, stderr=log)
            for line in (etcd, server)
        ]
        commands.processes += servers
        call = functools.partial(network.run, 0, *client)

        def is_ready():
            assert [each.poll() for each in servers] == [None] * 2, Path(log.name).read_text()
            return call("get", "--raw=/readyz").returncode == 0

        eventually(is_ready)
        yield call


@needs("kube-apiserver", "etcd")
def test_api_server_takes_every_variant(kubectl):
    policy = {"pod-security.kubernetes.io/warn": "restricted"}
    for namespace, labels in ("tcp", policy), ("rdma", {}):
        metadata = {"name": namespace, "labels": labels}
        manifest = json.dumps({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        assert kubectl("create", "-f", "-", input=manifest).returncode == 0
        for variant in namespace, f"bench-{namespace}":
            applied = kubectl(
                "apply", "-n", namespace, "--validate=strict", "-k", MANIFESTS / variant
            )
            assert (applied.returncode, applied.stderr) == (0, ""), variant

    # The same checks do refuse a misspelt field, and do warn of a privileged pod.
    misspelt = json.dumps(render("tcp")[-1]).replace("readinessProbe", "readynessProbe")
    assert "unknown field" in kubectl("apply", "-n", "tcp", "-f", "-", input=misspelt).stderr
    assert "IPC_LOCK" in kubectl("apply", "-n", "tcp", "-k", MANIFESTS / "rdma").stderr


@pytest.mark.parametrize("variant", VARIANTS)
def test_variables_are_ones_that_the_command_reads(commands, network, variant):
    for workload in render(variant)[1:]:
        pod = Pod(workload, 0, 0, network)
        usage = commands.run(pod.container["args"][0], "--help").stdout
        ours = {name for name in pod.environment(SECRETS) if name.startswith("TENSORFERRY_")}
        assert ours <= set(re.findall(r"TENSORFERRY_\w+", usage))


def test_pods_run_as_the_images_user(network):
    user = Pod(render("tcp")[1], 0, 0, network).spec["securityContext"]
    assert f"\nUSER {user['runAsUser']}:{user['runAsGroup']}\n" in DOCKERFILE


@pytest.fixture
def start(commands, network, tmp_path):
    prefix = Pod(render("tcp")[1], 0, 0, network).as_its_user()
    if commands.run("--version", prefix=prefix).returncode:
        pytest.skip(f"needs the right to change user, and a {COMMAND} that any user may run")
    return lambda pod, *words, **env: pod.start(commands, tmp_path, SECRETS, words, **env)


def test_master_and_workers_get_ready_and_outlive_a_restart(network, start, tmp_path):
    service, master_set, worker_set = render("tcp")
    master = Pod(master_set, 0, 0, network)
    workers = [Pod(worker_set, i, i + 1, network) for i in range(worker_set["spec"]["replicas"])]
    write_hosts(tmp_path, service, [master, *workers])

    def ask(*words, **env):
        result = finish(start(workers[0], *words, "--master=tensorferry-master", **env))
        assert result.returncode == 0, result.stderr
        return result.stdout

    processes = [start(pod) for pod in workers]
    assert eventually(lambda: workers[0].probe() - {None}) == {503}
    first_master = start(master, TENSORFERRY_HEARTBEAT_MISSES="100")
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 4
    assert [pod.probe() for pod in (master, *workers)] == [{200}] * 5

    listed = json.loads(network.get(1, f"{master.address}:{master.port('metrics')}", "/targets")[1])
    assert {group["labels"]["worker"]: group["targets"] for group in listed} == {
        f"/job:worker/replica:0/task:{pod.index}": [f"{pod.address}:{pod.port('metrics')}"]
        for pod in workers
    }
    rows = json.loads(ask("bench", "--pattern=fan-out", **BRIEFLY))["results"]
    assert [(row["transport"], row["verified"]) for row in rows] == [("tcp", True)] * 3

    ask("dataset", "create", "kept", "--source=any", "--range=10", "--task-size=5")
    first_master.terminate()
    assert finish(first_master).returncode == 0
    assert start(master, TENSORFERRY_HEARTBEAT_MISSES="100").stdout.readline()
    assert "kept" in ask("dataset", "list")
    eventually(lambda: [pod.probe() for pod in (master, *workers)] == [{200}] * 5)

    for process in processes:
        process.terminate()
    assert [finish(process).returncode for process in processes] == [0] * 4


def ranks_of(variant, network, folder):
    service, job = render(variant)
    assert job["spec"]["parallelism"] == job["spec"]["completions"]
    pods = [Pod(job, i, i, network) for i in range(job["spec"]["completions"])]
    write_hosts(folder, service, pods)
    return pods


def test_job_measures_every_link(network, start, tmp_path):
    ranks = [start(pod, **BRIEFLY) for pod in ranks_of("bench-tcp", network, tmp_path)]
    results = [finish(rank) for rank in ranks]
    assert [result.returncode for result in results] == [0] * 4, results
    rows = json.loads(results[0].stdout)["results"]
    assert [(row["transport"], row["verified"]) for row in rows] == [("tcp", True)] * 12


@pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="this host has RDMA")
def test_rdma_pods_fail_without_rdma(network, start, tmp_path):
    ranks = [start(pod, **BRIEFLY) for pod in ranks_of("bench-rdma", network, tmp_path)]
    first = finish(ranks[0])
    print(first)
    assert first.returncode == 1

    service, master_set, worker_set = render("rdma")
    worker = Pod(worker_set, 0, 1, network)
    write_hosts(tmp_path, service, [Pod(master_set, 0, 0, network), worker])
    refused = finish(start(worker))
    assert (refused.returncode, "no RDMA device" in refused.stderr) == (1, True), refused


@pytest.mark.parametrize(("variant", "limit"), [("tcp", "64 KiB"), ("rdma", "unlimited")])
def test_only_rdma_pods_may_lock_memory(network, start, tmp_path, variant, limit):
    service, _, worker_set = render(variant)
    worker = Pod(worker_set, 0, 0, network)
    write_hosts(tmp_path, service, [worker])
    findings = json.loads(finish(start(worker, "doctor", "--json")).stdout)["findings"]
    assert {each["topic"]: each["fact"] for each in findings}["Locked memory"] == limit

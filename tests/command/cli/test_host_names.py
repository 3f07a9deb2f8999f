"""Host names that only an NSS module knows, as with Slurm's nss_slurm."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from certificates import make_certificates, tls
from conftest import Cluster, eventually, finish
from network import Network, needs_namespaces

pytestmark = needs_namespaces


@pytest.fixture(scope="module")
def nss(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nss")
    source = Path(__file__).with_name("nss_folder.c")
    library = folder / "libnss_folder.so.2"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    (folder / "nsswitch.conf").write_text("hosts: files folder\n")
    return folder


class Host:
    """A host with only loopback. `inside` has the options that start a command there."""

    def __init__(self, commands, network, nss, names):
        self.commands = commands
        self.names = names
        mount = f'mount --bind {nss}/nsswitch.conf /etc/nsswitch.conf && exec "$@"'
        libraries = f"{nss}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
        self.inside = {
            "prefix": [*network.on(0)["prefix"], "sh", "-c", mount, "sh"],
            "env": {"LD_LIBRARY_PATH": libraries, "HOSTS_FOLDER": str(names)},
        }

    def name(self, name, *addresses):
        (self.names / "next").write_text("\n".join(addresses))
        (self.names / "next").replace(self.names / name)

    def master(self, listen, *flags):
        """Its other commands dial it as "ferry"."""
        cluster = Cluster(self.commands, f"{listen}:7420", *flags, **self.inside)
        cluster.address = "ferry:7420"
        return cluster

    def status(self, master, *flags):
        return self.commands.run("status", "--json", "--master", master, *flags, **self.inside)


@pytest.fixture
def host(commands, nss, tmp_path):
    (tmp_path / "names").mkdir()
    with Network(1, rails=0) as network:
        yield Host(commands, network, nss, tmp_path / "names")


@pytest.fixture(params=["user", "insecure", "tls"])
def trust(request, tmp_path):
    """The flags for each way in which a caller may check a server."""
    if request.param == "tls":
        return [*tls(make_certificates(tmp_path), "named"), "--tls-mutual"]
    return ["--insecure"] if request.param == "insecure" else []


def thread_names(process):
    names = []
    for path in Path(f"/proc/{process.pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # The thread has ended.
            names.append(path.read_text().strip())
    return names


def test_workers_reach_the_master_and_each_other(host, trust, tmp_path):
    host.name("ferry", "127.0.0.1")
    cluster = host.master("127.0.0.1", *trust)
    np.save(tmp_path / "in.npy", np.arange(100))
    flags = *trust, "--advertise=ferry:%port%", "--timeout=30"
    ends = [
        cluster.send(tmp_path / "in.npy", *flags, **host.inside),
        cluster.recv(tmp_path / "out.npy", *flags, **host.inside),
    ]
    results = [finish(end) for end in ends]
    assert [result.returncode for result in results] == [0, 0], results
    assert (tmp_path / "out.npy").read_bytes() == (tmp_path / "in.npy").read_bytes()


def test_worker_follows_a_master_that_moves(host, trust):
    host.name("ferry", "127.0.0.2")
    cluster = host.master("127.0.0.2", *trust)
    worker = cluster.start("worker", "a/0", "--timeout=30", *trust, **host.inside)
    assert worker.stdout.readline(), finish(worker)
    cluster.master.kill()
    finish(cluster.master)
    host.name("ferry", "127.0.0.3")
    host.master("127.0.0.3", *trust)
    eventually(lambda: "/job:a/" in host.status("ferry", *trust).stdout)


def test_last_address_is_kept_while_the_name_service_is_stuck(host):
    host.name("ferry", "127.0.0.1")
    cluster = host.master("127.0.0.1")
    worker = cluster.start("worker", "a/0", **host.inside)
    assert worker.stdout.readline(), finish(worker)
    os.mkfifo(host.names / "stuck")  # Opening it blocks.
    (host.names / "stuck").replace(host.names / "ferry")
    cluster.master.kill()
    finish(cluster.master)
    eventually(lambda: "ferry-resolve" in thread_names(worker))
    host.master("127.0.0.1")
    eventually(lambda: "/job:a/" in host.status("127.0.0.1").stdout)


@pytest.mark.parametrize("listen", ["127.0.0.3", "[::1]"])
def test_each_address_of_a_name_is_tried(host, listen):
    host.name("ferry", "127.0.0.2", "::1", "127.0.0.3")
    host.master(listen, "--insecure")
    result = host.status("ferry", "--insecure")
    assert result.returncode == 0, result


def test_certificate_must_have_the_name_and_not_its_address(host, tmp_path):
    pem = make_certificates(tmp_path)
    host.name("ferry", "127.0.0.1")
    host.master("127.0.0.1", *tls(pem, "node"))
    assert host.status("127.0.0.1", *tls(pem)).returncode == 0
    assert 'not for "ferry"' in host.status("ferry", *tls(pem)).stderr


@pytest.mark.parametrize("stuck", [False, True])
def test_name_without_an_answer_ends_at_the_timeout(host, stuck):
    if stuck:
        os.mkfifo(host.names / "ferry")
    result = host.status("ferry", "--timeout=1")
    assert (result.returncode, 'resolve the host "ferry"' in result.stderr) == (1, True), result


def test_status_asks_other_workers_while_one_name_is_stuck(host):
    host.name("ferry", "127.0.0.1")
    cluster = host.master("127.0.0.1")
    for task, name in enumerate(["stuck", "ferry"]):
        flag = f"--advertise={name}:%port%"
        worker = cluster.start("worker", f"a/{task}", flag, **host.inside)
        assert worker.stdout.readline(), finish(worker)
    os.mkfifo(host.names / "stuck")
    stuck, other = json.loads(host.status("ferry").stdout)["workers"]
    assert 'cannot resolve the host "stuck"' in stuck["error"]
    assert not other.get("error")


@pytest.mark.parametrize("stuck", [False, True])
def test_send_to_a_name_without_an_answer_ends(host, tmp_path, stuck):
    host.name("ferry", "127.0.0.1")
    if stuck:
        os.mkfifo(host.names / "other")
    cluster = host.master("127.0.0.1")
    np.save(tmp_path / "in.npy", np.arange(100))
    flag = "--advertise=other:%port%"
    cluster.recv(tmp_path / "out.npy", flag, **host.inside)
    eventually(lambda: "/job:b/" in host.status("ferry").stdout)
    result = finish(cluster.send(tmp_path / "in.npy", flag, "--timeout=5", **host.inside))
    assert result.returncode == 1, result
    assert ("timed out" if stuck else 'cannot resolve the host "other"') in result.stderr

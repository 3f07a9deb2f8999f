"""deploy/systemd: systemd checks the units, and their commands run as it would start them."""

import functools
import json
import shlex
import shutil
import signal
import string
import subprocess

import pytest
from conftest import COMMAND, finish
from machines import DEPLOY
from network import Network, needs_namespaces
from tools import needs

UNITS = DEPLOY / "systemd"
MASTER, WORKER = "tensorferry-master.service", "tensorferry-worker@.service"
INSTALLED_COMMAND = "/usr/bin/tensorferry"


def assignments(path):
    lines = path.read_text().replace("\\\n", " ").splitlines()
    return [tuple(line.split("=", 1)) for line in lines if "=" in line and line[0] != "#"]


class Host:
    """Has the example's files in a folder of its own, and starts units from them."""

    def __init__(self, commands, root, network, index):
        self.commands, self.root, self.place = commands, root, network.on(index)
        self.get = functools.partial(network.get, index)
        self.settings = root / "etc/tensorferry"
        self.settings.mkdir(parents=True)
        shutil.copy(UNITS / "tensorferry.env", self.settings)
        (self.settings / "token").write_text("secret\n")

    def edit(self, old, new):
        path = self.settings / "tensorferry.env"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def start(self, unit, instance=""):
        """Returns the process once it has said that it serves."""
        variables = {}
        for key, written in assignments(UNITS / unit):
            value = written.replace("%i", instance).replace("%I", instance.replace("-", "/"))
            if key == "EnvironmentFile":
                path = self.root / value.lstrip("-/")
                variables |= assignments(path) if path.exists() or value[0] != "-" else {}
            elif key == "LoadCredential":
                name, source = value.split(":/")
                variables["CREDENTIALS_DIRECTORY"] = folder = self._folder(f"run/{unit}{instance}")
                shutil.copy(self.root / source, f"{folder}/{name}")
            elif key == "StateDirectory":
                variables["STATE_DIRECTORY"] = self._folder(f"var/lib/{value}")
            elif key == "ExecStart":
                program, *words = shlex.split(value)
        assert program == INSTALLED_COMMAND
        arguments = [string.Template(word).substitute(variables) for word in words]
        process = self.commands.start(*arguments, env=variables, **self.place)
        assert process.stdout.readline().startswith(("listening on ", "ready")), finish(process)
        return process

    def ask(self, *arguments):
        """Runs a subcommand as an operator would, with the host's settings."""
        env = {"TENSORFERRY_MASTER": self.master, "TENSORFERRY_TOKEN_FILE": self.settings / "token"}
        result = self.commands.run(*arguments, "--json", env=env, **self.place)
        assert result.returncode == 0, result
        return json.loads(result.stdout)

    @property
    def master(self):
        return dict(assignments(self.settings / "tensorferry.env"))["TENSORFERRY_MASTER"]

    def _folder(self, name):
        (self.root / name).mkdir(parents=True, exist_ok=True)
        return str(self.root / name)


@pytest.fixture
def hosts(commands, tmp_path):
    with Network(hosts=2) as network:
        yield [Host(commands, tmp_path / str(index), network, index) for index in (0, 1)]


@needs("systemd-analyze")
def test_systemd_finds_no_fault(tmp_path):
    for unit in MASTER, WORKER:  # It wants the command to exist.
        text = (UNITS / unit).read_text()
        (tmp_path / unit).write_text(text.replace(INSTALLED_COMMAND, str(COMMAND)))
    units = tmp_path / MASTER, tmp_path / WORKER.replace("@", "@store-0")
    result = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    # A setting that it ignores is only a warning, and the host's own units may have some too.
    ours = [line for line in result.stderr.splitlines() if "tensorferry-" in line]
    assert (result.returncode, ours) == (0, []), result.stderr


@needs_namespaces
def test_the_example_settings_serve_one_host(hosts):
    host = hosts[0]
    (host.settings / "worker-store-1.env").write_text("TENSORFERRY_PORTS=7500-7509\n")
    master = host.start(MASTER)
    workers = [host.start(WORKER, f"store-{task}") for task in (0, 1)]

    listed = {w["name"]: int(w["address"].split(":")[1]) for w in host.ask("status")["workers"]}
    assert listed["/job:store/replica:0/task:0"] in range(7430, 7470)
    assert listed["/job:store/replica:0/task:1"] in range(7500, 7510)
    (row,) = host.ask("bench", "--op=send", "--sizes=1M", "--seconds=0.05")["results"]
    assert (row["transport"], row["verified"]) == ("shm", True)

    for process in *workers, master:
        process.terminate()
        assert finish(process).returncode == 0  # Or systemd would call the unit failed.


@needs_namespaces
def test_the_edits_that_the_example_names_serve_two_hosts(hosts):
    for host in hosts:
        host.edit("TENSORFERRY_MASTER=127.0.0.1", "TENSORFERRY_MASTER=10.89.0.1")
        host.edit("TENSORFERRY_METRICS=127.0.0.1", "TENSORFERRY_METRICS=0.0.0.0")
    hosts[0].start(MASTER)
    for task, host in enumerate(hosts):
        host.start(WORKER, f"store-{task}")

    (row,) = hosts[1].ask("bench", "--op=send", "--sizes=1M", "--seconds=0.05")["results"]
    assert (row["transport"], row["verified"]) == ("tcp", True)
    groups = json.loads(hosts[1].get("10.89.0.1:7421", "/targets")[1])
    targets = sorted(target for group in groups for target in group["targets"])
    assert [target.split(":")[0] for target in targets] == ["10.89.0.1", "10.89.0.2"]
    assert [hosts[1].get(target, "/metrics")[0] for target in targets] == [200, 200]


@needs_namespaces
def test_units_that_are_killed_can_be_restarted(hosts):
    host = hosts[0]
    master, worker = host.start(MASTER), host.start(WORKER, "store-0")
    host.ask("dataset", "create", "kept", "--source=any", "--range=4", "--task-size=2")
    for process in worker, master:
        process.kill()
        assert finish(process).returncode == -signal.SIGKILL

    host.start(MASTER)
    host.start(WORKER, "store-0")
    assert [dataset["name"] for dataset in host.ask("dataset", "list")["datasets"]] == ["kept"]
    assert [worker["error"] for worker in host.ask("status")["workers"]] == [None]

"""A TENSORFERRY_* variable means the same in a program as in the command."""

import re
import subprocess
import sys

import pytest

import tensorferry as ferry

# Credentials have tests of their own, RDMA's devices need a card, and the rest is the command's.
NOT_OPTIONS = re.compile(r"TENSORFERRY_(TOKEN.*|TLS_.*|RDMA_DEVICES|JSON|NO_BENCH)")
# For variables that take any text, what is wrong with it shows only later.
BAD_VALUES = {
    "TENSORFERRY_DATA_DIRS": "the data folder",
    "TENSORFERRY_DATA_INTERFACE": "the data interface",
    "TENSORFERRY_ADVERTISE": "is not an address",
    "TENSORFERRY_PLUGINS": "/dev/null/x",
    "TENSORFERRY_STATE_DIR": "/dev/null/x",
}


def variables_of(subcommand):
    usage = subprocess.check_output([sys.executable, "-m", "tensorferry", subcommand, "--help"])
    names = set(re.findall(r"TENSORFERRY_\w+", usage.decode()))
    return sorted(name for name in names if not NOT_OPTIONS.fullmatch(name))


@pytest.mark.parametrize(
    ("subcommand", "start"), [("master", ferry.Master), ("worker", ferry.Worker)]
)
def test_programs_read_every_variable_of_the_command(master, monkeypatch, subcommand, start):
    monkeypatch.setenv("TENSORFERRY_LISTEN", "127.0.0.1:0")
    monkeypatch.setenv("TENSORFERRY_MASTER", master.address)
    monkeypatch.setenv("TENSORFERRY_NAME", "a/0")
    start().close()
    names = variables_of(subcommand)
    assert len(names) >= 9
    for name in names:
        with monkeypatch.context() as changed:
            changed.setenv(name, "/dev/null/x")
            with pytest.raises(ferry.Error, match=BAD_VALUES.get(name, f"{name}: ")):
                start()


def test_an_argument_beats_its_variable(master, monkeypatch):
    def path_of(**options):
        with ferry.Worker("a/0", master.address, **options) as worker:
            return worker.join("s").path_to("peer/0").transport, worker.metrics_address is not None

    with ferry.Worker("peer/0", master.address) as peer, peer.join("s"):
        monkeypatch.setenv("TENSORFERRY_TRANSPORT", "tcp")
        monkeypatch.setenv("TENSORFERRY_METRICS", "127.0.0.1")
        assert path_of() == ("tcp", True)
        assert path_of(transport="auto", metrics="") == ("shm", False)
        monkeypatch.setenv("TENSORFERRY_TRANSPORT", "pigeon")
        assert path_of(transport="tcp") == ("tcp", True)


def test_insecure_false_beats_its_variable(monkeypatch):
    monkeypatch.setenv("TENSORFERRY_INSECURE", "1")
    with pytest.raises(ferry.Error, match="would let anyone on that network in"):
        ferry.Master("0.0.0.0:0", insecure=False)


def test_the_timeout_reaches_later_calls(master, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_TIMEOUT", "2s")
    monkeypatch.setenv("TENSORFERRY_MASTER", "127.0.0.1:1")
    with ferry.Worker("a/0", master.address) as worker, pytest.raises(ferry.DeadlineExceeded):
        worker.consume("absent")
    with ferry.Client() as client, pytest.raises(ferry.DeadlineExceeded, match=r"127\.0\.0\.1:1 "):
        client.describe()


LINK = """
master = ferry.Master("127.0.0.1:0")
a, b = (ferry.Worker(name, master.address).join("s") for name in ("a/0", "b/0"))
a.path_to("b/0")
"""


@pytest.mark.parametrize(
    ("level", "set_up", "lines"),
    [
        ("INFO", "", "tensorferry: info: "),
        ("info", "logging.basicConfig(format='own %(message)s')", "own "),
        ("info", "logging.getLogger('tensorferry').setLevel('WARNING')", None),
        ("", "", None),
    ],
)
def test_log_level(programs, level, set_up, lines):
    program = programs.start(
        f"import logging\n{set_up}\n{LINK}", env={"TENSORFERRY_LOG_LEVEL": level}
    )
    _, stderr = program.communicate(timeout=180)
    linked = [line for line in stderr.splitlines() if "linked" in line]
    assert program.returncode == 0
    assert bool(linked) == (lines is not None)
    assert all(line.startswith(lines) for line in linked)
    assert len(set(linked)) == len(linked)

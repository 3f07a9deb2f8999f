"""deploy/ray on real Ray, on a machine that has only loopback."""

import pytest
from machines import DEPLOY, Machines, needs_package
from network import needs_namespaces
from tools import needs

pytestmark = [needs_namespaces, needs_package, needs("ray")]


@pytest.fixture
def machine(tmp_path):
    # Without this file in its home, Ray asks the clouds' metadata addresses which one it runs in,
    # even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with Machines(tmp_path, 1, rails=0) as machines:
        machines.env |= {
            "RAY_ADDRESS": "local",
            "RAY_USAGE_STATS_ENABLED": "0",
            # On Linux too, it then takes loopback, and looks for no route to a public address.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": "/dev/shm",  # Its sockets need a short path.
        }
        yield machines


def test_actors_sync_weights(machine):
    output = machine.output(0, "python3", DEPLOY / "ray/actors.py", "--versions=2")
    assert [line for line in output.splitlines() if line.startswith("rollout/")] == [
        f"rollout/{task} fetched version {version} by shm: mean {version}"
        for version in (1, 2)
        for task in (0, 1)
    ]

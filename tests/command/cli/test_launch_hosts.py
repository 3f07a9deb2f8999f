"""A launch across hosts whose rank 0 is told that the master is `localhost`."""

import json

import pytest
from conftest import finish
from network import Network, needs_namespaces

BRIEFLY = ["bench", "--json", "--sizes=8", "--seconds=0.02", "--repeats=1", "--timeout=60"]


@needs_namespaces
@pytest.mark.parametrize("hint", [{"LOCAL_WORLD_SIZE": "1"}, {"KUBERNETES_SERVICE_HOST": "api"}])
def test_other_hosts_reach_rank_zero(commands, hint):
    shared = {"WORLD_SIZE": "2", "TENSORFERRY_TOKEN": "t"} | hint
    with Network(2) as network:
        ranks = [
            commands.start(
                *BRIEFLY, env=shared | {"RANK": str(rank), "MASTER_ADDR": head}, **network.on(rank)
            )
            for rank, head in enumerate(["localhost", network.address(0)])
        ]
        results = [finish(rank) for rank in ranks]
    assert [result.returncode for result in results] == [0, 0], results
    assert "tcp" in json.dumps(json.loads(results[0].stdout))

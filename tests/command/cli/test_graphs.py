from pathlib import Path

from conftest import COMMAND, eventually, finish

BIN = Path(COMMAND).parent


def test_worker_runs_a_plugin_and_status_shows_ops_and_steps(cluster, monkeypatch):
    worker = cluster.start("worker", "stage/0", "--plugins", "libscale_plugin.so", cwd=BIN)
    assert worker.stdout.readline() == "ready\n"
    monkeypatch.syspath_prepend(BIN.parent / "python")
    import tensorferry as ferry

    graph = ferry.Graph.from_text("""
        node { name: "x" op: "constant" value { dtype: "float32" shape: 2 reals: [1, 2.5] } }
        node { name: "y" op: "scale" input: "x" attr { name: "factor" real: 4 } }
    """)
    with ferry.Worker("driver/0", cluster.address) as driver:
        session = driver.join("s", filters="/job:stage")
        session.extend(graph)
        assert session.run("y").tolist() == [4, 10]
        eventually(lambda: cluster.status()["sessions"][0]["steps"] == 1)
        status = cluster.status()
        text = cluster.commands.run("status", "--master", cluster.address).stdout
    assert status["sessions"][0]["step_p99_us"] > 0
    assert [op["name"] for op in status["ops"] if op["workers"]] == [
        "count",
        "scale",
        "tensorferry_bench",
    ]
    assert "nodes 2  steps 1 (0 failed)  p50 " in text
    assert "scale(float32) -> (float32)  CPU  /job:stage/replica:0/task:0" in text


def test_what_is_no_plugin_is_named(cluster):
    result = finish(cluster.start("worker", "stage/0", "--plugins", __file__))
    assert result.returncode != 0
    assert "cannot load the plug-in" in result.stderr

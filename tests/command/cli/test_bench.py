"""`bench` on one host: with its own processes, under launchers, and against running workers."""

import csv
import json
import os
import signal
from html.parser import HTMLParser
from pathlib import Path

import pytest
from conftest import eventually, finish

QUICK = ("--seconds=0.02", "--repeats=2")


def measure(commands, *flags, status=0, **options):
    result = commands.run("bench", "--json", *QUICK, *flags, **options)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def links(report):
    """Such as "01 10": the last digit of each row's source and destination."""
    return " ".join(sorted(r["source"][-1] + r["destination"][-1] for r in report["results"]))


def orphaned_segments():
    """Those of processes that are still running may be anybody's."""
    rows = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[6] == "0" and not Path(f"/proc/{row[4]}").exists()}


@pytest.mark.parametrize(("asked", "used"), [("auto", "shm"), ("tcp", "tcp")])
def test_bench_rows(commands, asked, used):
    before = orphaned_segments()
    result = commands.run(
        "bench",
        "--sizes=8,1M",
        "--seconds=0.02",
        env={"TENSORFERRY_JSON": "1", "TENSORFERRY_TRANSPORT": asked},
    )
    assert (result.returncode, result.stderr) == (0, "")
    rows = json.loads(result.stdout)["results"]
    assert [(r["op"], r["bytes"]) for r in rows] == [
        (op, n) for op in ("send", "pingpong") for n in (8, 1 << 20)
    ]
    for row in rows:
        assert (row["transport"], row["device"], row["verified"]) == (used, "cpu", True)
        assert bool(row["fallback_reason"]) == (used == "tcp")
        assert row["source"] != row["destination"]
        assert row["gib_per_s"] == pytest.approx(row["messages_per_s"] * row["bytes"] / 2**30)
        assert row["gib_per_s_min"] <= row["gib_per_s"] <= row["gib_per_s_max"]
        assert 0 < row["p50_us"] <= row["p99_us"] <= row["p999_us"]
        assert row["cpu_s_per_gib"] > 0
    assert orphaned_segments() <= before


def test_bench_prints_no_figure_for_a_transport_that_is_not_there(commands):
    result = commands.run(
        "bench", "--transport=rdma", "--op=send", "--sizes=8", "--json", env={"UCX_TLS": "^ib"}
    )
    assert result.returncode == 1
    (row,) = json.loads(result.stdout)["results"]
    assert (row["gib_per_s"], row["transport"], row["verified"]) == (None, None, False)
    assert "cannot use the transport rdma" in row["error"]


def test_bench_goes_on_after_a_dead_pair(commands):
    bench = commands.start("bench", "--op=send", "--sizes=8,16", "--seconds=2")
    children = eventually(Path(f"/proc/{bench.pid}/task/{bench.pid}/children").read_text)
    os.kill(int(children.split()[0]), signal.SIGKILL)
    result = finish(bench)
    assert result.returncode == 1
    _, dead, alive = result.stdout.splitlines()
    assert "killed by signal 9" in dead
    assert alive.endswith("yes")


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_bench_every_op_both_ways(commands, transport):
    ops = ["send", "pingpong", "read", "write", "kv", "weights"]
    flags = "--op", ",".join(ops), "--sizes=0,1.5M", "--both-ways", "--transport", transport
    report = measure(commands, *flags)
    assert [(r["op"], r["verified"]) for r in report["results"]] == [
        (op, True) for op in ops for _ in range(4)
    ]
    assert links(report) == " ".join(["01"] * 12 + ["10"] * 12)
    assert [total["links"] for total in report["totals"]] == [2] * 12


@pytest.mark.parametrize(
    ("pattern", "expected", "totals"),
    [
        ("fan-out", "01 02", [2]),
        ("fan-in", "10 20", [2]),
        ("All_To_All", "01 02 10 12 20 21", [6]),
    ],
)
def test_bench_patterns(commands, pattern, expected, totals):
    flags = "--pattern", pattern, "--processes=3", "--sizes=100K"
    for op in "send", "write", "kv", "weights":
        report = measure(commands, *flags, "--op", op)
        assert (links(report), [total["links"] for total in report["totals"]]) == (expected, totals)


def test_bench_sweeps_a_range_beside_a_background_stream(commands):
    rows = measure(commands, "--op=pingpong", "--sizes=8..20", "--background=1M")["results"]
    assert [r["bytes"] for r in rows if not r["is_background"]] == [8, 16, 20]
    assert [(r["op"], r["bytes"]) for r in rows if r["is_background"]] == [("send", 1 << 20)] * 3


def test_bench_names_what_it_cannot_do(commands):
    for flags, cause in [
        ("900T", "would not fit"),
        ("8 --nic=mlx9", 'NIC to match "mlx9"'),
        ("8 --data-interface=eth9", '"eth9" is not up'),
    ]:
        (row,) = measure(commands, "--op=send", "--sizes", *flags.split(), status=1)["results"]
        assert cause in row["error"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))


def test_bench_files_agree(commands, tmp_path):
    files = "--csv", tmp_path / "new/rows.csv", "--html", tmp_path / "report.html"
    flags = "--pattern=all-pairs", "--processes=3", "--sizes=1K,64K"
    rows = measure(commands, *flags, *files)["results"]
    with (tmp_path / "new/rows.csv").open(newline="") as file:
        assert [
            (r["source"], float(r["gib_per_s"]), r["fallback_reason"]) for r in csv.DictReader(file)
        ] == [(r["source"], r["gib_per_s"], r["fallback_reason"]) for r in rows]
    tags = Page(tmp_path / "report.html").tags
    assert [tag for tag, _ in tags].count("svg") == 2
    assert sum(tag == "td" and "style" in attrs for tag, attrs in tags) == len(rows) == 12
    assert not [tag for tag, attrs in tags if tag == "script" or {"src", "href"} & set(attrs)]


def test_bench_baseline(commands, tmp_path):
    flags = "--sizes=64K", "--transport=tcp"
    first = measure(commands, *flags)["results"]

    def against(speed, status, **changes):
        rows = [
            row
            | {name: row[name] * speed for name in ("gib_per_s", "messages_per_s")}
            | {"p50_us": row["p50_us"] / speed}
            | changes
            for row in first
        ]
        (tmp_path / "old.json").write_text(json.dumps({"results": rows}))
        return measure(commands, *flags, "--baseline", tmp_path / "old.json", status=status)

    assert against(1e-4, 0)["regressions"] == []
    assert [line.split()[-1] for line in against(1e4, 1)["regressions"]] == ["GiB/s", "us"]
    assert "uses tcp rather than shm" in against(1e-4, 1, transport="shm")["regressions"][0]
    assert len(against(1, 1, bytes=3)["results"]) == 2  # Nothing to compare, and nothing lost.


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("op,bytes", "is not what `bench --json` prints"),
        ("[1]", "no list of results"),
        ('{"results": [{"op": "send", "bytes": 8, "gib_per_s": null}]}', "no figures"),
    ],
)
def test_bench_refuses_a_bad_baseline_before_it_measures(commands, tmp_path, content, cause):
    if content:
        (tmp_path / "old.json").write_text(content)
    result = commands.run("bench", "--baseline", tmp_path / "old.json")
    assert (result.returncode, result.stdout, cause in result.stderr) == (1, "", True)


def test_bench_interrupted_keeps_what_it_has(commands, tmp_path):
    flags = "--op=send", "--sizes=8..1G", "--seconds=0.5", "--csv", tmp_path / "rows.csv"
    bench = commands.start("bench", *flags)
    assert [bench.stdout.readline().split()[0] for _ in range(2)] == ["op", "send"]
    bench.send_signal(signal.SIGINT)
    result = finish(bench)
    assert (result.returncode, result.stderr) == (1, "tensorferry: error: interrupted\n")
    assert (tmp_path / "rows.csv").read_text().splitlines()[1].startswith("send,8,")


def start_workers(cluster, *flags_of_each):
    workers = [cluster.start("worker", f"w/{i}", *flags) for i, flags in enumerate(flags_of_each)]
    assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * len(workers)
    return workers


def test_bench_of_running_workers_points_out_a_fallback(commands, cluster):
    master = "--master", cluster.address
    assert "needs two workers" in measure(commands, *master, status=1)["error"]
    start_workers(cluster, [], [], ["--transport=tcp"], ["--no-bench"])
    report = measure(commands, *master, "--pattern=all-pairs", "--sizes=64K")
    assert links(report) == "01 02 10 12 20 21"
    assert links({"results": [r for r in report["results"] if r["on_fallback"]]}) == "02 12 20 21"
    assert any(
        "w/0 -> w/2 is on a fallback, tcp: shm: on /job:w/replica:0/task:2, " in finding
        for finding in report["findings"]
    )
    chosen = measure(commands, *master, "--workers=w/1,w/0", "--op=send", "--sizes=8")
    assert links(chosen) == "10"
    assert 'matches "w/3"' in measure(commands, *master, "--workers=w/0,w/3", status=1)["error"]
    eventually(lambda: (len(cluster.status()["workers"]), cluster.status()["sessions"]) == (4, []))


def in_trial(cluster):
    return [worker for worker in cluster.status()["workers"] if "trial" in worker["name"]]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_bench_goes_on_without_a_lost_worker(commands, cluster, fault):
    workers = start_workers(cluster, [], [], [])
    flags = "--pattern=fan-out", "--sizes=8..1M", "--seconds=0.3"
    bench = commands.start("bench", "--master", cluster.address, *flags)
    assert [bench.stdout.readline().split()[0] for _ in range(2)] == ["op", "send"]
    workers[2].send_signal(fault)
    result = finish(bench)
    alive, lost = [line for line in result.stdout.splitlines() if " -> " in line][-2:]
    assert (result.returncode, alive.split()[-1]) == (1, "yes")
    assert "/job:w/replica:0/task:2" in lost.partition("failed: ")[2]


def test_workers_end_a_killed_bench(commands, cluster):
    start_workers(cluster, [], [])
    bench = commands.start("bench", "--master", cluster.address, "--seconds=1000")
    eventually(lambda: len(in_trial(cluster)) == 2)
    bench.kill()
    eventually(lambda: not in_trial(cluster))

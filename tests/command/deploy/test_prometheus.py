"""A real Prometheus, with the configuration in deploy/, scrapes a master and its workers."""

import json
import os
import re
import shutil
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml
from conftest import LONG_WAIT, ROOT, Commands, eventually
from machines import PACKAGE_FOLDER, needs_package
from tools import needs

pytestmark = needs("prometheus", "promtool")

HERE = Path(__file__).parent
CONFIGURATION = ROOT / "deploy/prometheus"
SESSION = 'a "quoted" \\n back\\slash\nand} 1\n# HELP żółć 张量 🚢\\'
SENDER, NEAR, FAR, IDLE = (
    f"/job:{job}/replica:0/task:0" for job in ("sender", "near", "far", "idle")
)


def get(address, path):
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(f"http://{address}{path}", timeout=LONG_WAIT) as response:
        return response.read().decode()


def promtool(*words, **options):
    line = ["promtool", *words]
    result = subprocess.run(line, capture_output=True, text=True, timeout=LONG_WAIT, **options)
    assert result.returncode == 0, result.stdout + result.stderr


class Prometheus:
    def __init__(self, commands, folder, master_metrics):
        shutil.copy(CONFIGURATION / "alerts.yml", folder)
        text = (CONFIGURATION / "prometheus.yml").read_text()
        text = re.sub(r"(_interval: )\w+", r"\g<1>1s", text)
        (folder / "prometheus.yml").write_text(text.replace("localhost:7421", master_metrics))
        log = folder / "log"
        with log.open("w") as file:
            line = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
            line += ["--web.listen-address=127.0.0.1:0"]
            commands.processes.append(subprocess.Popen(line, cwd=folder, stderr=file))

        def logged(pattern):
            assert commands.processes[-1].poll() is None, log.read_text()
            return re.search(pattern, log.read_text())

        self.address = eventually(lambda: logged(r'Listening on".* address=(\S+)\s'))[1]
        eventually(lambda: logged("ready to receive web requests"))

    def ask(self, topic, **parameters):
        path = f"/api/v1/{topic}?{urllib.parse.urlencode(parameters)}"
        return json.loads(get(self.address, path))["data"]

    def values(self, query, *labels):
        """Those that are not zero, by these labels."""
        return {
            tuple(each["metric"][label] for label in labels): float(each["value"][1])
            for each in self.ask("query", query=f"({query}) != 0")["result"]
        }


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """Once it has scraped everything after metered_program.py's transfers and a worker's death."""
    commands = Commands()
    try:
        flags = "--metrics=127.0.0.1:0", "--heartbeat-misses=100", "--json"
        master = json.loads(
            commands.start("master", "--listen=127.0.0.1:0", *flags).stdout.readline()
        )
        worker = "worker", "--master", master["listening"]
        workers = [
            commands.start(*worker, "--name=idle/0", "--metrics=127.0.0.1"),
            commands.start(*worker, "--name=unmetered/0"),
            commands.start(*worker, "--name=doomed/0", "--metrics=127.0.0.1"),
        ]
        assert [each.stdout.readline() for each in workers] == ["ready\n"] * 3
        program = subprocess.Popen(
            [sys.executable, HERE / "metered_program.py", master["listening"], SESSION],
            env=os.environ | {"PYTHONPATH": str(PACKAGE_FOLDER)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        commands.processes.append(program)
        assert program.stdout.readline() == b"done\n"
        workers[-1].kill()
        eventually(lambda: "doomed" not in get(master["metrics"], "/targets"))

        server = Prometheus(commands, tmp_path_factory.mktemp("prometheus"), master["metrics"])
        eventually(lambda: server.values("sum(up)") == {(): 5})
        yield server
    finally:
        for process in reversed(commands.processes):  # The master last, so that it keeps its port.
            with process:
                process.kill()


def test_configuration_is_valid_and_alerts_fire_when_they_should():
    promtool("check", "config", CONFIGURATION / "prometheus.yml")
    promtool("test", "rules", HERE / "alert_cases.yml")


@needs_package
class TestScraped:
    def test_workers_are_found_through_the_master(self, prometheus):
        everyone = {(name,): 1 for name in (SENDER, NEAR, FAR, IDLE)}
        assert prometheus.values('up{job="tensorferry-workers"}', "worker") == everyone
        assert prometheus.values("tensorferry_worker_info", "worker") == everyone
        assert prometheus.values("tensorferry_master_workers") == {(): 5}
        assert prometheus.values("tensorferry_master_lost_workers_total") == {(): 1}

    def test_bytes(self, prometheus):
        labels = "worker", "transport", "direction"
        assert prometheus.values("tensorferry_transferred_bytes_total", *labels) == {
            (SENDER, "shm", "sent"): 3 << 20,
            (NEAR, "shm", "received"): 3 << 20,
            (SENDER, "tcp", "sent"): 5000,
            (FAR, "tcp", "received"): 5000,
        }

    def test_latencies(self, prometheus):
        labels = "worker", "transport", "operation"
        counts = {
            (SENDER, "shm", "send"): 3,
            (NEAR, "shm", "receive"): 3,
            (SENDER, "tcp", "send"): 5,
            (FAR, "tcp", "receive"): 5,
        }
        histogram = "tensorferry_transfer_seconds"
        assert prometheus.values(f"{histogram}_count", *labels) == counts
        assert prometheus.values(f'{histogram}_bucket{{le="+Inf"}}', *labels) == counts
        means = prometheus.values(f"{histogram}_sum / {histogram}_count", *labels)
        bounds = prometheus.values(f"histogram_quantile(1, {histogram}_bucket)", *labels)
        # The slowest is in the last bucket that has any, whose lower bound is half its upper.
        for key, count in counts.items():
            assert bounds[key] / 2 / count <= means[key] <= bounds[key] < LONG_WAIT

    def test_failures(self, prometheus):
        labels = "worker", "transport", "operation", "code"
        assert prometheus.values("tensorferry_transfer_failures_total", *labels) == {
            (FAR, "tcp", "receive", "DEADLINE_EXCEEDED"): 2
        }
        firing = 'ALERTS{alertname="TensorferryTransfersFailing", alertstate="firing"}'
        assert eventually(lambda: prometheus.values(firing, "worker")) == {(FAR,): 1}

    def test_links_and_fallbacks(self, prometheus):
        assert prometheus.values("tensorferry_links", "worker", "transport") == {
            (SENDER, "shm"): 1,
            (NEAR, "shm"): 1,
            (SENDER, "tcp"): 1,
            (FAR, "tcp"): 1,
        }
        fallbacks = prometheus.values("tensorferry_fallbacks_total", "worker", "transport", "kind")
        assert fallbacks == {(SENDER, "tcp", "path"): 1, (FAR, "tcp", "path"): 1}

    def test_sessions_and_a_name_that_stays_as_it_is(self, prometheus):
        assert prometheus.values("tensorferry_master_sessions") == {(): 1}
        assert prometheus.values("tensorferry_master_session_members", "session") == {(SESSION,): 3}
        members = {(name,): 1 for name in (SENDER, NEAR, FAR)}
        assert prometheus.values("tensorferry_sessions", "worker") == members

    def test_promtool_finds_no_fault_in_any_page(self, prometheus):
        pages = [get(address, "/metrics") for (address,) in prometheus.values("up", "instance")]
        assert len(pages) == 5
        for page in pages:
            promtool("check", "metrics", input=page)

    def test_alerts_select_series_that_exist(self, prometheus):
        (group,) = yaml.safe_load((CONFIGURATION / "alerts.yml").read_text())["groups"]
        for rule in group["rules"]:
            selectors = re.findall(r"\b(?:up|tensorferry_\w+)(?:\{.*?\})?", rule["expr"])
            assert selectors
            for selector in selectors:
                assert prometheus.ask("query", query=selector)["result"], selector

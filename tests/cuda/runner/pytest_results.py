"""A pytest plug-in that chooses tests by name, and records each result as jobs.sh does.

Results are written as they come, so those before a hang or a crash are kept.
"""

import os
import re
import sys
from pathlib import Path

import pytest


def pytest_addoption(parser):
    for name in "--results", "--filter", "--exclude":
        parser.addoption(name)


def pytest_configure(config):
    config.pluginmanager.register(Recorder(config.option))


class Recorder:
    def __init__(self, options):
        self.options = options
        self.log = Path(os.environ["GPU_TEST_LOG"])  # This process's output.
        self.outputs = 0
        self.output_start = 0
        self.reports = []

    def pytest_collection_modifyitems(self, items):
        only, exclude = self.options.filter, self.options.exclude
        items[:] = [
            item
            for item in items
            if re.search(only, item.nodeid) and not (exclude and re.search(exclude, item.nodeid))
        ]

    def pytest_collectreport(self, report):
        if not report.passed:
            self.record(report.nodeid, [report])

    def pytest_runtest_logstart(self):
        self.output_start = self.log.stat().st_size
        self.reports = []

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def pytest_runtest_logfinish(self, nodeid):
        self.record(nodeid, self.reports)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self):
        Path(f"{self.log}.finished").touch()

    def record(self, name, reports):
        failed = [report for report in reports if report.failed]
        skipped = [report for report in reports if report.skipped]
        if failed:
            fields = "failed", name, f"It failed in the {failed[0].when} step", self.save(failed)
        elif skipped:
            fields = "skipped", name, skip_reason(skipped[0]), "-"
        else:
            fields = "passed", name, "-", "-"
        with open(self.options.results, "a") as results:
            results.write("\t".join(re.sub(r"[\t\n]", " ", field) for field in fields) + "\n")

    def save(self, failed):
        sys.stdout.flush()
        output = self.log.read_bytes()[self.output_start :].decode(errors="replace")
        self.outputs += 1
        path = Path(f"{self.log}.{self.outputs}")
        path.write_text("\n".join([*(report.longreprtext for report in failed), "", output]))
        return str(path)


def skip_reason(report):
    if hasattr(report, "wasxfail"):
        return f"it is expected to fail: {report.wasxfail}"
    return report.longrepr[2].removeprefix("Skipped: ") or "-"

"""How tests/cuda/run judges and reports, with stand-ins for the tests that it runs."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT, eventually, finish

CUDA_TESTS = r"""#!/bin/sh
case $* in
  *list_tests*=DriverRules*) printf 'DriverRules.\n  Holds\n' ;;
  *list_tests*) echo Over/OnGpu.; printf '  %s  # shm\n' Passes Skips Fails Crashes Hangs ;;
  *Skips) printf 'a.cc:1: Skipped\nit needs two GPUs\n[  SKIPPED ] Skips\n' ;;
  *Fails) echo wrong bytes; exit 1 ;;
  *Crashes) kill -SEGV $$ ;;
  *Hangs) echo waiting; (trap '' ABRT; exec sleep 600) & echo $! >"$0.peer"; wait ;;
esac
"""
PYTHON_TESTS = """
import os, pytest
def test_passes(): print("not of interest")
def test_skips(): pytest.skip("no CuPy")
def test_fails(): os.write(2, b"from the library"); assert 1 == 2
def test_crashes(): os.abort()
"""


class Runner:
    def __init__(self, root):
        self.root = root
        shutil.copytree(ROOT / "tests/cuda/runner", root / "tests/cuda/runner")
        shutil.copy(ROOT / "tests/cuda/run", root / "tests/cuda")
        self.write("bin/cuda_tests", CUDA_TESTS)
        self.write("bin/tensorferry", "#!/bin/sh\necho tensorferry 9.9")
        self.write("tests/gpu/test_a.py", PYTHON_TESTS)
        self.write("tests/python/gpu_program.py", "")
        self.write("perf/gpu/benchmarks.py", "print('| Work | Ratio |')")

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def start(self, *arguments, **env):
        command = [self.root / "tests/cuda/run", self.root / "bin", "--python", sys.executable]
        env = os.environ | {"PYTHONPATH": str(self.root / "site")} | env
        pipe = subprocess.PIPE
        return subprocess.Popen(
            [*command, *arguments], env=env, stdout=pipe, stderr=pipe, text=True
        )

    def run(self, *arguments, **env):
        result = finish(self.start(*arguments, **env))
        return result.returncode, result.stdout

    def peer(self):
        path = self.root / "bin/cuda_tests.peer"
        return int(eventually(lambda: path.exists() and path.read_text()))


@pytest.fixture
def runner(tmp_path):
    return Runner(tmp_path / "some where")


def has_ended(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def section(report, heading):
    return report.split(f"### {heading}\n")[1].split("\n##")[0]


def test_passing_parts_and_their_skips(runner, tmp_path):
    report = tmp_path / "report.md"
    status, summary = runner.run("--exclude=[fF]ails|[cC]rashes|Hangs", "--report", report)
    assert (status, "**passed**" in summary) == (0, True)
    for expected in (
        "- Version: tensorferry 9.9",
        "| conformance | 1 | 0 | 0 | 1 |",
        "| driver | 1 | 0 | 0 | 0 |",
        "| python | 2 | 0 | 0 | 1 |",
        "| benchmarks | 1 | 0 | 0 | 0 |",
        "- it needs two GPUs\n  - `Over/OnGpu.Skips`",
        "- no CuPy\n  - `tests/gpu/test_a.py::test_skips`",
        "## Benchmarks\n\n| Work | Ratio |",
    ):
        assert expected in report.read_text()


def test_failures_come_with_their_output(runner):
    runner.write("tests/gpu/test_b.py", "import absent")
    runner.write("perf/gpu/benchmarks.py", "raise SystemExit('out of memory')")
    status, report = runner.run("--exclude", "Hangs")
    assert (status, "**failed**" in report) == (1, True)
    assert "wrong bytes" in section(report, "Failed: Over/OnGpu.Fails")
    assert "signal 11" in section(report, "Failed: Over/OnGpu.Crashes")
    failure = section(report, "Failed: tests/gpu/test_a.py::test_fails")
    assert "assert 1 == 2" in failure
    assert "from the library" in failure
    assert "not of interest" not in failure
    assert "in test_crashes" in section(report, "Failed: tests/gpu/test_a.py")
    assert "No module named 'absent'" in section(report, "Failed: tests/gpu/test_b.py")
    assert "out of memory" in section(report, "Failed: perf/gpu/benchmarks.py")


def test_hung_test_is_killed_with_its_peers(runner):
    status, report = runner.run("conformance", "--filter=Hangs", "--limit=3")
    assert (status, "waiting" in section(report, "Hung: Over/OnGpu.Hangs")) == (1, True)
    eventually(lambda: has_ended(runner.peer()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_still_reports(runner, number):
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip("a shell cannot catch a signal that was ignored when it started")
    process = runner.start("conformance", "driver", "--filter=Hangs")
    peer = runner.peer()
    process.send_signal(number)
    result = finish(process)
    assert (result.returncode, "**interrupted**" in result.stdout) == (1, True)
    assert "waiting" in section(result.stdout, "Failed: Over/OnGpu.Hangs")
    eventually(lambda: has_ended(peer))


def test_what_python_lacks_is_a_skip(runner):
    parts = "python", "benchmarks"
    status, report = runner.run(*parts, "--python=absent")
    assert (status, report.count("- there is no absent\n")) == (0, 2)
    status, report = runner.run(*parts, oldest_python="3.99")
    assert (status, report.count("- it needs Python 3.99 or later")) == (0, 2)
    runner.write("site/sitecustomize.py", "import sys; sys.modules['numpy'] = None")
    status, report = runner.run(*parts)
    assert (status, "lacks numpy\n  - `tests/gpu/test_a.py`" in report) == (0, True)


def test_benchmarks_that_cannot_run_say_why(runner):
    runner.write("perf/gpu/benchmarks.py", "print('no GPU'); raise SystemExit(77)")
    status, report = runner.run("benchmarks")
    assert (status, "- no GPU\n  - `perf/gpu/benchmarks.py`" in report) == (0, True)


def test_texts_reach_the_benchmarks(runner):
    runner.write("perf/gpu/benchmarks.py", "import sys; print(sys.argv[1:])")
    status, report = runner.run("benchmarks", "--", "4 KiB", "TCP")
    assert (status, "['4 KiB', 'TCP']" in report) == (0, True)


def test_real_gpus_are_named(runner):
    runner.write("smi/nvidia-smi", "#!/bin/sh\necho '0, NVIDIA H100, 81559 MiB, 580.1'")
    status, report = runner.run("driver", PATH=f"{runner.root}/smi:{os.environ['PATH']}")
    assert (status, "on the real driver" in report) == (0, True)
    assert "- GPU 0: NVIDIA H100, 81559 MiB, driver 580.1\n" in report


def test_filter_that_matches_nothing_fails(runner):
    status, report = runner.run("conformance", "--filter=Misspelt")
    assert (status, "no test was chosen" in report) == (1, True)


@pytest.mark.parametrize(
    "argument", ["confromance", "--jobs=0", "--limit=soon", "--filter=(", "--report", "--report=/"]
)
def test_bad_arguments_are_refused(runner, argument):
    assert runner.run(argument) == (2, "")

"""The archive of scripts/bundle, extracted outside the checkout, with a bare environment."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import COMMAND, ROOT, finish
from machines import Machines
from network import needs_namespaces

PYTHON = sys.executable if sys.version_info >= (3, 12) else ROOT / "build/python-3.12/bin/python3"
BARE = {"PATH": os.defpath}
TRANSFER = """
import tensorferry as ferry
master = ferry.Master("127.0.0.1:0")
a, b = (ferry.Worker(name, master.address).join("s") for name in ("a/0", "b/0"))
a.isend("x", b"z" * 100_000, to="b/0")
assert b.recv("x", source="a/0").memoryview() == b"z" * 100_000
print(open("/proc/self/maps").read())
"""
CARRIED = """
import pytest, tensorferry
def test_places():
    assert "some where" in pytest.__file__ and "some where" in tensorferry.__file__
"""


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    if not (Path(COMMAND).parents[1] / "simulated-gpu").exists():
        pytest.skip("this build has no CUDA support")
    if sys.version_info < (3, 12) and not any(map(shutil.which, ("micromamba", "mamba", "conda"))):
        pytest.skip("the wheel needs Python 3.12, or micromamba or conda to get it")
    folder = tmp_path_factory.getbasetemp()
    # The processes of a parallel run share one archive.
    path = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "bundle.tar.gz"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            subprocess.run([ROOT / "scripts/bundle", path], check=True)
    return path


@pytest.fixture
def top(archive, tmp_path):
    (tmp_path / "some where").mkdir()
    subprocess.run(["tar", "-xf", archive, "-C", tmp_path / "some where"], check=True)
    return tmp_path / "some where/tensorferry"


def run(*command, **env):
    result = subprocess.run(command, env=BARE | env, cwd="/", text=True, capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def counts(report, part):
    """The tests that passed, and those that were skipped."""
    passed, skipped = re.search(rf"\| {part} \| (\d+) \| 0 \| 0 \| (\d+) \|", report).groups()
    return int(passed), int(skipped)


def test_programs_load_only_the_c_library_from_the_host(top):
    bench = "bench", "--device=cuda:1", "--op=send", "--sizes=3M", "--seconds=0.05"
    assert "cuda_ipc" in run(top / "bin/tensorferry", *bench, LD_LIBRARY_PATH=top / "simulated-gpu")

    (package,) = top.glob("unpacked/*/tensorferry")
    programs = package / "bin/tensorferry", *top.glob("libexec/*test*"), *package.glob("lib/ucx/*")
    libraries = f"{package}/lib:{top}/lib:{top}/simulated-gpu"
    needed = run("ldd", *programs, LD_LIBRARY_PATH=libraries)
    assert "not found" not in needed
    outside = {
        line.split()[0] for line in needed.splitlines() if "=>" in line and str(top) not in line
    }
    assert {name.split(".")[0] for name in outside} <= {
        "libc", "libm", "libdl", "librt", "libpthread", "libresolv"
    }  # fmt: skip


def test_pip_installs_the_wheel(top, tmp_path):
    (wheel,) = top.glob("wheel/tensorferry-*-cp312-abi3-linux_*.whl")
    venv = tmp_path / "venv"
    run(PYTHON, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv, "install", "--no-index", wheel)
    loaded = re.findall(
        r"/\S+/(?:lib(?:uc[mpst]\.|grpc|absl)\S+|_core\.abi3\.so)",
        run(venv / "bin/python", "-c", TRANSFER),
    )
    assert any(path.endswith("abi3.so") for path in loaded)
    assert [path for path in loaded if not path.startswith(str(venv))] == []
    assert run(venv / "bin/tensorferry", "--version").startswith("tensorferry ")


def test_some_of_each_part_runs(top, tmp_path):
    rules = run(top / "bin/cuda_tests", "--gtest_list_tests", "--gtest_filter=DriverRules.*")
    first_rule = "".join(rules.split()[:2])
    few = f"^{first_rule}$|SizesAroundEveryThreshold|gpu_program|benchmarks"
    run(top / "bin/test-gpu", "--python", PYTHON, "--filter", few, "--report", tmp_path / "report")
    report = (tmp_path / "report").read_text()
    assert counts(report, "conformance") == (4, 0)  # shm, and TCP in three ways.
    assert sum(counts(report, "driver")) == 1
    assert counts(report, "python")[0] == 1
    assert sum(counts(report, "benchmarks")) == 1


@needs_namespaces
def test_cluster_test_runs_between_two_hosts(top, tmp_path):
    line = top / "bin/test-cluster", "--first=node0", "bench", "--sizes=64K", "--seconds=0.05"
    with Machines(tmp_path, 2) as machines:
        machines.env = {"PATH": f"{os.defpath}:/usr/sbin", "TENSORFERRY_TOKEN": "t"}
        first, second = map(finish, [machines.start(index, *line) for index in range(2)])
    assert second.returncode == 0, second.stderr
    assert re.search(r"\| auto \| host \| read 64 KiB \| \S+ \| \d", first.stdout), first
    assert first.stdout.count("tcp works") == 2


def test_python_tests_run_on_the_carried_pytest_and_wheel(top):
    shutil.rmtree(top / "tests/gpu")
    (top / "tests/gpu").mkdir()
    (top / "tests/gpu/test_carried.py").write_text(CARRIED)
    only = "python", "--python", PYTHON, "--filter=test_carried"
    assert counts(run(top / "bin/test-gpu", *only), "python") == (1, 0)

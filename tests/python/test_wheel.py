"""The package as users install it: outside the checkout, in an empty environment."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CLEAN = {
    name: value
    for name, value in os.environ.items()
    if name not in ("PYTHONPATH", "LD_LIBRARY_PATH")
}
PROGRAM = """
import tensorferry as ferry
master = ferry.Master("127.0.0.1:0")
a, b = (ferry.Worker(name, master.address).join("s") for name in ("a/0", "b/0"))
a.isend("x", b"z" * 100_000, to="b/0")
assert b.recv("x", source="a/0").memoryview() == b"z" * 100_000
print(open("/proc/self/maps").read())
"""


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    # With the folder depth, options, compiler name and nanobind of build/release, ccache has most
    # of its objects. An isolated build would put nanobind's headers in a new folder each time.
    cache = (ROOT / "build/release/CMakeCache.txt").read_text()
    options = {"CMAKE_UNITY_BUILD": "OFF", "TENSORFERRY_WERROR": "OFF"}
    options |= re.findall(rf"(?m)^({'|'.join(options)}):\w+=(.+)", cache)
    build = [sys.executable, "-m", "pip", "wheel", "-q", ROOT, "-w", folder]
    build += ["--no-build-isolation", "--check-build-dependencies", "-Cbuild-dir=build/wheel"]
    build += [f"-Ccmake.define.{name}={value}" for name, value in options.items()]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # For patchelf.
    subprocess.run(build, env={"CXX": "c++"} | CLEAN | {"PATH": path}, check=True)
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], env=CLEAN, check=True)
    install = [folder / "venv/bin/pip", "install", "-q", "--no-index", *folder.glob("*.whl")]
    subprocess.run(install, env=CLEAN, check=True)
    shutil.rmtree(ROOT / "build/wheel")
    return folder / "venv"


def loaded_by_a_transfer(venv, **env):
    maps = subprocess.check_output(
        [venv / "bin/python", "-c", PROGRAM], env=CLEAN | env, cwd="/", text=True
    )
    return set(re.findall(r"/\S+/lib(?:uc[mpst]|grpc|protobuf|absl)\S+", maps))


def test_it_runs_on_the_libraries_that_it_carries(venv):
    loaded = loaded_by_a_transfer(venv)
    assert any("libucp" in path for path in loaded)
    assert [path for path in loaded if not path.startswith(str(venv))] == []
    (package,) = venv.glob("lib/*/site-packages/tensorferry")
    assert (package / "py.typed").exists()
    assert "class Session" in (package / "_core.pyi").read_text()


def test_it_brings_the_command(venv):
    command = [venv / "bin/tensorferry", "bench", "--json", "--sizes=1M", "--seconds=0.05"]
    rows = json.loads(subprocess.check_output(command, env=CLEAN, cwd="/"))["results"]
    assert [row["verified"] for row in rows] == [True, True]


@pytest.mark.parametrize("group", ["verl.plugins", "vllm.general_plugins"])
def test_it_has_the_modules_of_its_entry_points(venv, group):
    program = f"""
import importlib.metadata, importlib.util
(entry,) = importlib.metadata.entry_points(group={group!r})
assert importlib.util.find_spec(entry.module)
"""
    subprocess.run([venv / "bin/python", "-c", program], env=CLEAN, cwd="/", check=True)


def test_it_takes_a_clusters_own_ucx(venv):
    own = next(ROOT.glob("build/ucx-*/only-ucx"), None)
    if own is None:
        pytest.skip("there is no second UCX; `scripts/test` installs one if it finds conda")
    ucx = {
        path for path in loaded_by_a_transfer(venv, LD_LIBRARY_PATH=str(own)) if "/libuc" in path
    }
    assert {path.startswith(str(own.parent)) for path in ucx} == {True}


def test_its_grpc_shares_no_singleton_with_another_version(venv):
    (library,) = venv.glob("lib/*/site-packages/tensorferry/lib/libgrpc-ferry.so*")
    symbols = subprocess.check_output(["readelf", "--dyn-syms", "--wide", library], text=True)
    singletons = [line for line in symbols.splitlines() if " _ZN9grpc_core" in line]
    assert singletons
    assert [line for line in singletons if " UNIQUE " in line] == []

"""What users install, used with the checkout out of reach."""

import json
import os
import shlex
import shutil
import subprocess
import tarfile

import numpy as np
import pytest
from conftest import LONG_WAIT, ROOT
from tools import needs

BUILD = ROOT / "build/release"
UNSHARE = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
UNSHARE += ["--map-root-user"] if os.geteuid() else []
CLEAN = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}

pytestmark = pytest.mark.skipif(
    subprocess.run([*UNSHARE, "true"], capture_output=True, check=False).returncode != 0,
    reason="needs the right to make namespaces, in which the checkout is hidden",
)


def outside(folder, script):
    """Runs it on a host with only loopback, where an empty folder covers the checkout."""
    hide = f"mount -t tmpfs none {shlex.quote(str(ROOT))}; PATH=$PATH:/usr/sbin; ip link set lo up"
    command = [*UNSHARE, "bash", "-ec", f"{hide}\n{script}"]
    done = subprocess.run(
        command, cwd=folder, env=CLEAN, capture_output=True, text=True, timeout=2 * LONG_WAIT
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_command(folder, command, setup=""):
    np.save(folder / "in.npy", np.arange(100_000))
    output = outside(
        folder,
        f"""{setup}
        {command} master >/dev/null &
        {command} send in.npy --master 127.0.0.1 --name a/0 --to b/0 >/dev/null &
        {command} recv out.npy --master 127.0.0.1 --name b/0 --from a/0 >/dev/null
        {command} bench --json --sizes=1M --seconds=0.05""",
    )
    assert (folder / "out.npy").read_bytes() == (folder / "in.npy").read_bytes()
    assert [row["verified"] for row in json.loads(output)["results"]] == [True, True]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    subprocess.run(["cmake", "--install", BUILD, "--prefix", folder / "first"], check=True)
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def project(prefix, tmp_path):
    shutil.copy(ROOT / "tests/command/deploy/outside/CMakeLists.txt", tmp_path)
    shutil.copy(prefix / "share/tensorferry/examples/send_receive.cc", tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    for generator in ["TGZ", *(["DEB"] if shutil.which("dpkg-shlibdeps") else [])]:
        cpack = ["cpack", "--config", BUILD / "CPackConfig.cmake", "-G", generator, "-B", folder]
        subprocess.run(cpack, env=CLEAN, check=True)
    return folder


def test_outside_program_with_find_package(prefix, project):
    build = f"cmake -G Ninja -B b -DCMAKE_PREFIX_PATH={prefix} && cmake --build b"
    assert "received 24 bytes" in outside(project, f"{build} && b/send_receive")


def test_outside_program_with_pkg_config(prefix, project):
    (description,) = prefix.glob("**/tensorferry.pc")
    script = f"""
        export PKG_CONFIG_PATH={description.parent}:$PKG_CONFIG_PATH
        c++ -std=c++20 send_receive.cc $(pkg-config --cflags --libs tensorferry)
        LD_LIBRARY_PATH=$(pkg-config --variable=libdir tensorferry) ./a.out"""
    assert "received 24 bytes" in outside(project, script)


def test_tarball_runs_from_any_folder(packages, tmp_path):
    (archive,) = packages.glob("*.tar.gz")
    with tarfile.open(archive) as tar:
        (top,) = {name.split("/")[0] for name in tar.getnames()}
    check_command(tmp_path, f"{top}/bin/tensorferry", f"tar -xf {archive}")


@needs("dpkg-shlibdeps")
@pytest.mark.skipif(os.geteuid() != 0, reason="dpkg needs root")
def test_deb_installs_and_purges(packages, tmp_path):
    (deb,) = packages.glob("*.deb")
    depends = subprocess.check_output(["dpkg-deb", "--field", deb, "Depends"], text=True)
    assert {"libucx0", "libsqlite3-0"} <= set(depends.replace(",", " ").split())
    # What dpkg changes goes to memory, and ends with the namespace.
    install = f"""
        mkdir -p changes && mount -t tmpfs none changes
        for top in usr etc var; do
          mkdir changes/$top changes/$top.work
          layers=lowerdir=/$top,upperdir=changes/$top,workdir=changes/$top.work
          mount -t overlay -o $layers none /$top
        done
        dpkg --install {deb} >&2"""
    check_command(tmp_path, "/usr/bin/tensorferry", install)
    purge = "test -f /usr/lib/systemd/system/tensorferry-master.service; dpkg --purge tensorferry"
    outside(tmp_path, f"{install}\n{purge}\ntest ! -e /usr/bin/tensorferry")

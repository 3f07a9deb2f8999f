"""A process with both our wheel's UCX and NIXL's. `scripts/test nixl` installs what this needs."""

import compileall
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/release"
PEERS = ROOT / "build/peers"
PROGRAM = Path(__file__).with_name("program.py")
ORDERS = "nixl", "tensorferry"
CURRENT_UCX = next(ROOT.glob("build/ucx-*/only-ucx"), None)
needs_current_ucx = pytest.mark.skipif(not CURRENT_UCX, reason="conda has brought no second UCX")
UCXS = "built", pytest.param("current", marks=needs_current_ucx)
# NIXL listens on every interface.
ISOLATED = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
ISOLATED += ["sh", "-c", 'PATH=$PATH:/usr/sbin ip link set lo up && exec "$@"', "sh"]


def pack(folder, ucx):
    """Lays the package out as its wheel does. Returns a folder for LD_LIBRARY_PATH."""
    package = shutil.copytree(ROOT / "python/tensorferry", folder / "tensorferry")
    (module,) = BUILD.glob("python/tensorferry/_core.*.so")
    carry = [sys.executable, ROOT / "python/carry_libraries.py", "patchelf", module]
    env = {"LD_LIBRARY_PATH": str(CURRENT_UCX)} if ucx == "current" else {}
    subprocess.run([*carry, BUILD / "bin/tensorferry", package], env=os.environ | env, check=True)
    compileall.compile_dir(package, quiet=1)  # The guest is slow at it.
    libraries = folder / "libraries"
    libraries.mkdir()
    if ucx == "current":  # It needs a newer rdma-core than Debian's.
        for name in "libibverbs.so.1", "libmlx5.so.1", "librdmacm.so.1":
            (libraries / name).symlink_to(CURRENT_UCX.parent / "lib" / name)
    return libraries


def soft_roce_for_nixl(folder):
    """Returns a value for RDMAV_DRIVERS: NIXL's own libibverbs comes only with cards' drivers."""
    (verbs,) = PEERS.glob("nixl_cu12.libs/libibverbs-*")
    (original,) = Path("/usr/lib").glob("*/libibverbs/librxe-rdmav*.so")
    driver = shutil.copy(original, folder / original.name.replace("rxe", "rxe-nixl"))
    for edit in ["--replace-needed", "libibverbs.so.1", verbs], ["--set-soname", driver.name]:
        subprocess.run(["patchelf", *edit, driver], check=True)
    return folder / "librxe-nixl"


def run(launcher, folder, first, transport, **variables):
    variables |= {"PYTHONPATH": f"{folder}:{PEERS}", "NIXL_LOG_LEVEL": "ERROR"}
    command = [*launcher, "env", *(f"{name}={value}" for name, value in variables.items())]
    command += [sys.executable, PROGRAM, first, transport]
    return subprocess.check_output(command, cwd=ROOT, text=True, timeout=600)


@pytest.mark.parametrize("first", ORDERS)
@pytest.mark.parametrize("ucx", UCXS)
def test_rdma(tmp_path, ucx, first):
    variables = {"LD_LIBRARY_PATH": pack(tmp_path, ucx), "UCX_TLS": "rc"}
    launcher = []
    if os.environ.get("TENSORFERRY_TEST_RDMA") != "card":
        variables["RDMAV_DRIVERS"] = soft_roce_for_nixl(tmp_path)
        launcher = ["scripts/softroce-run", "-c1", "-n1", f"-r{tmp_path}", f"-r{sys.base_prefix}"]
    assert "over rdma" in run(launcher, tmp_path, first, "rdma", **variables)


@pytest.mark.parametrize("first", ORDERS)
@pytest.mark.parametrize(("asked", "used"), [("auto", "shm"), ("tcp", "tcp")])
def test_on_one_host(tmp_path, first, asked, used):
    pack(tmp_path, "built")
    assert f"over {used}" in run(ISOLATED, tmp_path, first, asked)


@needs_current_ucx
def test_a_clusters_own_ucx_leaves_nixls_modules_alone(tmp_path):
    pack(tmp_path, "built")
    said = run(ISOLATED, tmp_path, "nixl", "auto", LD_LIBRARY_PATH=CURRENT_UCX)
    assert "over tcp" in said
    assert "would get the modules of another UCX" in said
    assert "over shm" in run(ISOLATED, tmp_path, "tensorferry", "auto", LD_LIBRARY_PATH=CURRENT_UCX)


@needs_current_ucx
def test_a_global_ucx_leaves_only_tcp(tmp_path):
    pack(tmp_path, "current")
    (theirs,) = PEERS.glob("nixl_cu12.libs/libucp-*")
    # Such a UCX hangs in NIXL's transfers, and crashes at exit.
    program = "from program import *; ours = Tensorferry('auto')\n"
    program += "print(ours.a.path_to('b/0'), flush=True); os._exit(0)"
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{PROGRAM.parent}", "LD_PRELOAD": str(theirs)}
    said = subprocess.check_output([sys.executable, "-c", program], env=env, text=True, timeout=600)
    assert "transport='tcp'" in said
    assert "symbols are global" in said

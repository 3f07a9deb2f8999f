"""Runs one measurement in a fresh Soft-RoCE guest."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..errors import Unavailable, WrongBytes
from ..libraries.measurement import environment_for
from ..libraries.plan import WRONG_BYTES_STATUS

ROOT = Path(__file__).parents[3]
BUILD = ROOT / "build/release"
PROBE = BUILD / "lib/libverbs_probe.so"
INSTRUCTION_COUNTER = BUILD / "lib/libinstruction_counter.so"
SYSTEM_LIBRARIES = "/usr/lib/x86_64-linux-gnu"
SETTINGS = {"UCX_NET_DEVICES": "rxe0:1", "UCX_KEEPALIVE_INTERVAL": "inf"}


def _our_verbs() -> Path:
    """The libibverbs beside the UCX that we load."""
    folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep), SYSTEM_LIBRARIES]
    ucx = next(path for folder in folders if (path := Path(folder, "libucp.so.0")).exists())
    beside = ucx.resolve().with_name("libibverbs.so.1")
    return beside if beside.exists() else Path(SYSTEM_LIBRARIES, beside.name)


def _lend_our_verbs(folder: str) -> None:
    """NIXL's wheel has a renamed libibverbs, and no rxe driver. So both use the same of each."""
    if not (nixl := importlib.util.find_spec("nixl_cu12")) or not nixl.origin:
        raise Unavailable("it is not installed")
    for renamed in Path(nixl.origin).parents[1].glob("nixl_cu12.libs/libibverbs-*"):
        Path(folder, renamed.name).symlink_to(_our_verbs())


def _shares() -> list[str]:
    """The checkout, Python, and whatever lies elsewhere behind a link in build/."""
    linked = [path for path in (ROOT / "build").iterdir() if path.is_symlink() and path.is_dir()]
    return [f"-r{path}" for path in (ROOT, sys.prefix, sys.base_prefix, *linked)]


def measure(library: str, measurement: str, *numbers: int, counts_to: Path | None = None) -> Any:
    """The result of that function of `measurements`. `counts_to` is for instructions."""
    with tempfile.TemporaryDirectory() as folder:
        env = environment_for(library) | SETTINGS
        if library == "nixl":
            _lend_our_verbs(folder)
            env["LD_LIBRARY_PATH"] = os.pathsep.join(
                filter(None, [folder, env.get("LD_LIBRARY_PATH")])
            )
        result = Path(folder, "result")
        command = [str(ROOT / "scripts/softroce-run"), "-c1", "-n1", "-t300", f"-w{folder}"]
        command += [f"-p{INSTRUCTION_COUNTER},out={counts_to}"] if counts_to else []
        command += [*_shares(), "--", "env", f"LD_PRELOAD={PROBE}"]
        command += [f"{name}={env[name]}" for name in ("PYTHONPATH", "OPENBLAS_NUM_THREADS")]
        command += [sys.executable, "-m", f"{__package__}.guest_main", str(result)]
        command += [library, measurement, *map(str, numbers)]
        done = subprocess.run(
            command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        if done.returncode == 0:
            return json.loads(result.read_text())
    print(done.stdout, file=sys.stderr)
    failure = WrongBytes if done.returncode == WRONG_BYTES_STATUS else Unavailable
    raise failure(f"{library}, {measurement}: the guest ended with status {done.returncode}")

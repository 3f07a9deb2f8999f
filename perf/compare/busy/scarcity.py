"""Busy loops, and a cgroup with a CPU quota."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..errors import Unavailable
from ..processes import await_condition, first_line, running

CGROUPS = Path("/sys/fs/cgroup")
PERIOD_US = 100_000
# The alarm ends a loop whose parent was killed.
LOOP = "import signal\nsignal.alarm(60)\nprint(flush=True)\nwhile True: pass"


@contextmanager
def busy_loops() -> Iterator[None]:
    """Twice as many as there are cores."""
    with ExitStack() as stack:
        count = 2 * len(os.sched_getaffinity(0))
        loops = [stack.enter_context(running([sys.executable, "-c", LOOP])) for _ in range(count)]
        for loop in loops:
            first_line(loop)
        yield


@contextmanager
def mounted(folder: Path, *how: str) -> Iterator[None]:
    folder.mkdir(exist_ok=True)
    subprocess.run(["mount", *how, "none", folder], check=True, capture_output=True)
    try:
        yield
    finally:
        subprocess.run(["umount", folder], check=True)


def own_cgroup(stack: ExitStack) -> Path:
    """scripts/compare has a /sys of its own, in which no cgroups are mounted yet."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    paths = {controllers: path for _, controllers, path in (line.split(":", 2) for line in lines)}
    version_1 = next((each for each in paths if "cpu" in each.split(",")), "")
    root = CGROUPS / "cpu" if version_1 else CGROUPS
    if not any(CGROUPS.iterdir()):
        stack.enter_context(mounted(CGROUPS, "-t", "tmpfs" if version_1 else "cgroup2"))
        if version_1:
            stack.enter_context(mounted(root, "-t", "cgroup", "-o", version_1))
    return root / paths[version_1].lstrip("/")


@contextmanager
def cpu_quota(cores: float) -> Iterator[list[str]]:
    """Gives the prefix for a command that is to run under it, in a cgroup below this process's."""
    with ExitStack() as stack:
        try:
            group = own_cgroup(stack) / f"tensorferry-compare-{os.getpid()}"
            group.mkdir()
            stack.callback(group.rmdir)
            quota = round(cores * PERIOD_US)
            if (group / "cpu.max").exists():
                (group / "cpu.max").write_text(f"{quota} {PERIOD_US}")
            elif (group / "cpu.cfs_quota_us").exists():
                (group / "cpu.cfs_period_us").write_text(str(PERIOD_US))
                (group / "cpu.cfs_quota_us").write_text(str(quota))
            else:
                raise Unavailable("this cgroup does not hand the cpu controller down")
        except (OSError, KeyError, subprocess.CalledProcessError) as error:
            raise Unavailable(f"it cannot make a cgroup: {error}") from error
        members = group / "cgroup.procs"
        stack.callback(await_condition, lambda: not members.read_text(), f"{group} is still in use")
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(members)]

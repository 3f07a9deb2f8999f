"""Says what this Python has, without importing it. Any Python 3 must be able to parse this file.

Usage: probe_python.py lacks OLDEST_VERSION [MODULE...]
       probe_python.py versions
"""

import importlib.util
import platform
import re
import sys

OF_INTEREST = r"torch|numpy|jax|cupy(-.*)?|pytest|nvidia-nccl-.*"


def print_lacks(oldest, *modules):
    if sys.version_info < tuple(map(int, oldest.split("."))):
        print("it needs Python", oldest, "or later, and this is", platform.python_version())
        return
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing:
        print(sys.executable, "lacks", " and ".join(missing))


def print_versions():
    from importlib.metadata import distributions

    versions = {}
    for package in distributions():
        name = package.metadata.get("Name", "").lower().replace("_", "-")
        if re.fullmatch(OF_INTEREST, name):
            versions.setdefault(name, package.version)
    print("Python", platform.python_version(), "at", sys.executable, end="")
    for name in sorted(versions):
        print(",", name, versions[name], end="")


if __name__ == "__main__":
    {"lacks": print_lacks, "versions": print_versions}[sys.argv[1]](*sys.argv[2:])

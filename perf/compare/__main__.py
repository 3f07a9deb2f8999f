"""Measures Tensorferry and its baselines in turn, and fails if a target is missed."""

import argparse
import subprocess
import sys
from pathlib import Path

from .errors import Unavailable
from .libraries import version_of
from .suites import (
    broadcast,
    conversions,
    cost,
    delta_speeds,
    deltas,
    encrypted,
    ethernet,
    graphs,
    jobs,
    mapped,
    networks,
    payloads,
    peers,
    python,
    rdma,
    recording,
    scaling,
    sharing,
    transfers,
    vllm_kv,
    waiting,
)

SUITES = {
    "transfers": transfers.targets,
    "peers": peers.targets,
    "ethernet": ethernet.targets,
    "networks": networks.targets,
    "encrypted": encrypted.targets,
    "scaling": scaling.targets,
    "waiting": waiting.targets,
    "mapped": mapped.targets,
    "conversions": conversions.targets,
    "python": python.targets,
    "payloads": payloads.targets,
    "cost": cost.targets,
    "recording": recording.targets,
    "sharing": sharing.targets,
    "broadcast": broadcast.targets,
    "deltas": deltas.targets,
    "delta-speeds": delta_speeds.targets,
    "graphs": graphs.targets,
    "jobs": jobs.targets,
    "rdma": rdma.targets,
    "vllm": vllm_kv.targets,
}
DEFAULT = ["transfers", "peers", "ethernet", "networks", "encrypted", "scaling"]


def print_versions(with_peers: bool) -> None:
    print(
        "UCX:", subprocess.check_output(["ucx_info", "-v"], text=True).splitlines()[0].strip("# ")
    )
    for library, name in peers.NAMES.items() if with_peers else ():
        try:
            print(f"{name}: {version_of(library)}")
        except Unavailable as reason:
            print(f"{name} cannot run: {reason}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/compare [--current-ucx]", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)} (the first six)")
    parser.add_argument("--rounds", type=int, default=5, help="measurements of each (5)")
    parser.add_argument("--only", default="", help="only the targets whose name contains this")
    parser.add_argument("--plot", type=Path, metavar="SVG", help="where to draw delta-speeds")
    arguments = parser.parse_args()
    suites = arguments.suites or DEFAULT
    if unknown := [name for name in suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if arguments.plot and (suites != ["delta-speeds"] or arguments.only):
        parser.error("--plot needs all of the suite delta-speeds, and no other")
    wanted = arguments.only.lower()
    chosen = [[t for t in SUITES[name]() if wanted in t.name.lower()] for name in suites]
    if not any(chosen) or arguments.rounds < 1:
        parser.error("that leaves nothing to measure")
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        parser.error("the baselines listen on every interface; use scripts/compare")

    print_versions(with_peers="peers" in suites)
    print("Under each figure: a baseline, its figure, ours over it (the range), and the target.")
    all_met = True
    for targets in chosen:
        for _ in range(arguments.rounds):
            for target in targets:
                target.take_samples()
        for target in targets:
            all_met &= target.report()
    if arguments.plot:
        delta_speeds.plot(chosen[0], arguments.plot)
    return 0 if all_met else 1


sys.exit(main())

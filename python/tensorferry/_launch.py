"""What a launcher's environment says about this process."""

import ipaddress
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from . import _core
from ._errors import InvalidArgument

LOOPBACK = "127.0.0.1"

# Rank, local rank and world size. The innermost launcher comes first: torchrun may run under the
# others, and mpirun under Slurm.
_LAUNCHERS = (
    ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS"),
    ("JOB_COMPLETION_INDEX", "LOCAL_RANK", "WORLD_SIZE"),
)
_LOCAL_SIZES = {"RANK": "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_LOCAL_SIZE"}


def _number(env: Mapping[str, str], name: str) -> int | None:
    value = env.get(name, "").strip()
    if value and not value.isdecimal():
        raise InvalidArgument(f"{name}={value!r} is not a whole number")
    return int(value) if value else None


def _first_node(nodes: str) -> str:
    """Slurm's `gpu[03-05,9]-ib,login` starts with gpu03-ib."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


@dataclass(frozen=True)
class Launch:
    env: Mapping[str, str]
    rank_variable: str
    rank: int
    local_rank: int
    world_size: int | None

    @classmethod
    def read(cls, env: Mapping[str, str]) -> "Launch":
        for rank, local_rank, world_size in _LAUNCHERS:
            if (number := _number(env, rank)) is not None:
                return cls(
                    env, rank, number, _number(env, local_rank) or 0, _number(env, world_size)
                )
        raise InvalidArgument(
            "this process was not started by torchrun, mpirun, Slurm or an indexed Job: none of "
            f"{', '.join(launcher[0] for launcher in _LAUNCHERS)} is set"
        )

    def on_one_host(self) -> bool:
        if self.rank_variable == "SLURM_PROCID":
            return self.env.get("SLURM_STEP_NUM_NODES", self.env.get("SLURM_NNODES")) == "1"
        local_size = _number(self.env, _LOCAL_SIZES.get(self.rank_variable, ""))
        return self.world_size is not None and self.world_size == (local_size or 1)

    def first_host(self) -> str:
        """Where rank 0 runs."""
        if self.on_one_host() or self.env.get("MASTER_ADDR") in ("localhost", LOOPBACK):
            return LOOPBACK
        if host := self.env.get("MASTER_ADDR"):
            return host
        # Under mpirun, the step is that of its daemons, and leaves out its own host.
        in_step = self.rank_variable == "SLURM_PROCID" and self.env.get("SLURM_STEP_NODELIST")
        if nodes := in_step or self.env.get("SLURM_JOB_NODELIST"):
            return _first_node(nodes)
        if self.rank_variable == "JOB_COMPLETION_INDEX":
            # Pods are called JOB-INDEX, under the subdomain of the Job's headless Service.
            host, found = re.subn(rf"^([^.]*)-{self.rank}(?=\.)", r"\1-0", socket.getfqdn())
            if found:
                return host
            raise InvalidArgument(
                "the pods have no subdomain; give them a headless Service, or pass master="
            )
        raise InvalidArgument(
            "the launcher does not name the host of rank 0; set MASTER_ADDR to it, or pass master="
        )

    def port(self) -> int:
        if port := _number(self.env, "TENSORFERRY_PORT"):
            return port
        taken = self.env.get("MASTER_PORT") == str(_core.DEFAULT_PORT)
        return _core.DEFAULT_PORT + taken


def as_others_reach(host: str) -> str:
    """On that host, its name often resolves to 127.0.1.1, which its workers would advertise."""
    try:
        if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
            return host
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect(("192.0.2.1", 9))  # It sends nothing, and only picks the default route.
            return str(probe.getsockname()[0])
    except OSError:
        return host

"""Two processes whose workers share a session, over shared memory."""

import json
import multiprocessing
from collections.abc import Callable
from typing import Any

import tensorferry as ferry

from ..results import Figures

LEADER, FOLLOWER = "leader/0", "follower/0"

TIMEOUT = 60


def _as_worker(name: str, master: str, work: Callable[..., Any], *arguments: Any) -> Any:
    with ferry.Worker(name, master, transport="shm", timeout=TIMEOUT) as worker:
        session = worker.join("compare", wait_for={"leader": 1, "follower": 1})
        result = work(session, *arguments)
        session.barrier("done")
        return result


def measure(lead: Callable[..., Figures], follow: Callable[..., None], *arguments: Any) -> None:
    """Calls each with its own session and `arguments`, and prints the leader's figures."""
    with ferry.Master("127.0.0.1:0") as master:
        given = FOLLOWER, master.address, follow, *arguments
        follower = multiprocessing.get_context("spawn").Process(
            target=_as_worker, args=given, daemon=True
        )
        follower.start()
        figures = _as_worker(LEADER, master.address, lead, *arguments)
        follower.join(TIMEOUT)
    print(json.dumps({"results": [figures]}))

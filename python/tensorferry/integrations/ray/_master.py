"""The master that a Ray cluster's processes share when the user has given them none."""

import concurrent.futures
import contextlib
import secrets
import threading
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..._cluster.master import Master
from ..._errors import Error, Unavailable

_NAMESPACE = "tensorferry"
_NAME = "master"
_IDLE = 60  # Seconds for which the master outlasts its last worker.
_START = 60  # Seconds for Ray to start the actor's process.


class TensorferryMaster:
    """A detached actor, so that it depends on no process that uses it. It ends when it is idle."""

    def __init__(self, needs_token: bool, idle: float) -> None:
        self._token = secrets.token_hex(32) if needs_token else None
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        listen = f"[{host}]:0" if ":" in host else f"{host}:0"
        self._master = Master(listen, token=self._token, watchdog=idle)
        actor = ray.get_runtime_context().current_actor
        threading.Thread(target=self._end_with_master, args=[actor], daemon=True).start()

    def locate(self) -> tuple[str, str | None]:
        return self._master.address, self._token

    def _end_with_master(self, actor: Any) -> None:
        with contextlib.suppress(Error):
            self._master.wait()
        ray.kill(actor)


def find_master(needs_token: bool) -> tuple[str, str | None]:
    """The master's address, and the token if it made one. The first caller starts it."""
    # The caller's node is sure to have Tensorferry installed.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    actor_class: Any = ray.remote(TensorferryMaster)
    try:
        actor = actor_class.options(
            name=_NAME,
            namespace=_NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            scheduling_strategy=here,
        ).remote(needs_token, _IDLE)
        # Unlike ray.get, a future gives no warning in an async actor.
        address, token = actor.locate.remote().future().result(_START)
    except (RayError, concurrent.futures.TimeoutError) as error:
        raise Unavailable(
            f"Tensorferry's master, the Ray actor {_NAME!r} in the namespace {_NAMESPACE!r}, "
            f"does not answer: {str(error) or f'it has been silent for {_START} s'}"
        ) from None
    return address, token if needs_token else None

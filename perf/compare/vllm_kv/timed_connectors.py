"""Both connectors for one server, under vLLM's MultiConnector. A request's `via` chooses one."""

import time
from collections.abc import Callable
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlPullConnector

from tensorferry.integrations.vllm.connector import TensorferryConnector

from .clocks import CONNECTORS, HAND_OVER, IN_CALLS, LONGEST_CALL, ROLES, open_clocks

# What each answers for the other's requests.
_OF_A_REQUEST = {
    "on_new_request": None,
    "get_num_new_matched_tokens": (0, False),
    "update_state_after_alloc": None,
    "request_finished_all_groups": (False, None),
}
_OF_A_STEP = (
    "build_connector_meta",
    "bind_connector_metadata",
    "start_load_kv",
    "wait_for_save",
    "get_transfer_results",
    "get_block_ids_with_load_errors",
    "get_kv_connector_stats",
    "update_connector_output",
)


def _via(request: Any) -> Any:
    """None for the request by which vLLM reports a failed one."""
    return request.sampling_params.extra_args.get("via")


class _Timer:
    """Replaces a connector's methods with timed ones."""

    def __init__(self, connector: Any, via: str, role: str) -> None:
        self._via = via
        self._clocks = open_clocks()[CONNECTORS.index(via), ROLES.index(role)]
        self._allocated = 0.0
        for name in *_OF_A_REQUEST, *_OF_A_STEP:
            setattr(connector, name, self._timed(name, getattr(connector, name)))

    def _timed(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            if name in _OF_A_REQUEST and _via(arguments[0]) != self._via:
                return _OF_A_REQUEST[name]
            start = time.perf_counter()
            result = method(*arguments, **options)
            seconds = time.perf_counter() - start
            self._clocks[IN_CALLS] += seconds
            self._clocks[LONGEST_CALL] = max(self._clocks[LONGEST_CALL], seconds)
            if name == "update_state_after_alloc" and arguments[2]:
                self._allocated = start
            elif name == "update_connector_output" and arguments[0].finished_recving:
                self._clocks[HAND_OVER] = start - self._allocated
            return result

        return call


class TimedTensorferry(TensorferryConnector):
    def __init__(self, config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(config, role, kv_cache_config)
        _Timer(self, "tensorferry", config.kv_transfer_config.kv_role)


class TimedNixl(NixlPullConnector):
    def __init__(self, config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(config, role, kv_cache_config)
        _Timer(self, "nixl", config.kv_transfer_config.kv_role)


# MultiConnector looks up the metrics of each by the name of its class.
TimedTensorferry.__name__ = TensorferryConnector.__name__
TimedNixl.__name__ = NixlPullConnector.__name__

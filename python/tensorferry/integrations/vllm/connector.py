"""`TensorferryConnector`: disaggregated prefill, in which decode reads prefill's blocks."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import torch
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from ..._errors import InvalidArgument
from ..._sessions.pool import DEFAULT_TTL
from .._settings import Settings
from .kv_format import describe_format
from .kv_messages import Identity, Orders
from .kv_metrics import TransferMetrics, TransferStats
from .kv_scheduler import KvScheduler
from .kv_worker import KvWorker

_OWN_SETTINGS = "embed_master", "kv_lease_duration", "model_id"


class TensorferryConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM makes one in its scheduler and one in each worker, and calls each one's half."""

    _cache_hit_source = CacheHitSource.P2P
    supports_transfer_polling = True

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._given = self._kv_transfer_config.kv_connector_extra_config
        self._settings = Settings.read(self._given, _OWN_SETTINGS)
        if self._settings.master is None:
            raise InvalidArgument(
                "TensorferryConnector needs the master's address: set TENSORFERRY_MASTER, or "
                '"master" in kv_connector_extra_config'
            )
        ttl = self._lease_ttl = self._given.get("kv_lease_duration", DEFAULT_TTL)
        if not isinstance(ttl, int | float) or not 0 < ttl < math.inf:
            raise InvalidArgument(f"kv_lease_duration must be seconds above 0, not {ttl!r}")
        if not isinstance(embeds := self._given.get("embed_master", False), bool):
            raise InvalidArgument(f"embed_master must be true or false, not {embeds!r}")
        parallel = vllm_config.parallel_config
        if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
            raise InvalidArgument("TensorferryConnector does not support context parallelism")
        self._scheduler = KvScheduler(vllm_config, kv_cache_config, ttl)
        self._worker: KvWorker | None = None
        self._started = contextlib.ExitStack()

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        # vLLM's extensible cache is virtual memory, which costs one more copy on RDMA.
        return KVCacheAccess.REGISTERS | KVCacheAccess.LEGACY_IPC

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """With heads outermost, a rank's share of a block is one run of bytes."""
        model = vllm_config.model_config
        return None if model is None or model.use_mla else "LBHNC"

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> TransferStats:
        return TransferStats(data=data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> TransferMetrics:
        return TransferMetrics(*arguments)

    def shutdown(self) -> None:
        self._started.close()

    # The scheduler's half

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: Mapping[tuple[int, int], Identity]
    ) -> None:
        self._scheduler.set_workers(metadata)

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._scheduler.null_block = gpu_block_pool.null_block.block_id

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add_request(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        count = self._scheduler.count_tokens(request, num_computed_tokens)
        return count, count > 0

    def get_loaded_kv_cache_group_ids(self, request: Any) -> Any:
        return self._kv_cache_config.transfer_group_ids

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.start_load(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self._scheduler.take_orders()

    def has_pending_push_work(self) -> bool:
        return not self._scheduler.orders.is_empty()

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.end_loads(connector_output.finished_recving or ())

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self._scheduler.finish_request(request, block_ids)
        return params is not None, params

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    # The workers' half

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        stage, ranks = get_pp_group().rank_in_group, get_tp_group()
        replica = self._vllm_config.parallel_config.data_parallel_index
        if self._given.get("embed_master") and replica == stage == ranks.rank_in_group == 0:
            assert self._settings.master
            self._started.enter_context(self._settings.start_master(self._settings.master))
        self._worker = KvWorker(
            self._settings,
            kv_caches,
            self._kv_cache_config,
            role=self._kv_transfer_config.kv_role,
            stage=stage,
            rank=ranks.rank_in_group,
            size=ranks.world_size,
            lease_ttl=self._lease_ttl,
        )
        self._started.callback(self._worker.close)

    def get_handshake_metadata(self) -> Identity:
        assert self._worker
        model_id = self._given.get("model_id")
        cache_format = describe_format(self._vllm_config, self._kv_cache_config, model_id)
        backends = [each.get_name() for each in get_current_attn_backends(self._vllm_config)]
        return Identity(self._worker.name, cache_format, backends)

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        """Leases are made and released here, before the forward pass, since a peer waits."""
        super().bind_connector_metadata(connector_metadata)
        assert self._worker
        self._worker.update_leases(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        assert self._worker
        self._worker.load(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        assert self._worker
        return self._worker.take_results()

    def get_kv_connector_stats(self) -> TransferStats | None:
        if self._worker is None or self._worker.stats.is_empty():
            return None
        stats, self._worker.stats = self._worker.stats, TransferStats()
        return stats

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all its layers are loaded."""

    def save_kv_layer(self, *arguments: Any, **kwargs: Any) -> None:
        """Decode reads the blocks where they lie."""

    def wait_for_save(self) -> None:
        """Nothing is saved."""

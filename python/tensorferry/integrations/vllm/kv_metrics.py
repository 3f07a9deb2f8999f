"""The connector's figures in vLLM's log and in its /metrics."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)
from vllm.v1.metrics.utils import create_metric_per_engine

_COUNTERS = {
    "read_bytes": "Bytes of cache that were read from prefill servers.",
    "failed_reads": "Reads of a request's cache that failed or were refused, on each rank.",
    "abandoned_leases": "Leases of a request's cache that no decode server released, on each rank.",
}
_BUCKETS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10


class TransferStats(KVConnectorStats):
    """`data` has a list of observations for each metric."""

    def record(self, name: str, *values: float) -> None:
        self.data.setdefault(name, []).extend(values)

    def reset(self) -> None:
        self.data: dict[str, list[float]] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "TransferStats") -> "TransferStats":
        for name, values in other.data.items():
            self.record(name, *values)
        return self

    def reduce(self) -> dict[str, float]:
        seconds = self.data.get("read_seconds", [])
        return {
            "reads": len(seconds),
            "mean_read_ms": round(1e3 * sum(seconds) / max(len(seconds), 1), 2),
            **{name: sum(self.data.get(name, [])) for name in _COUNTERS},
        }


class TransferMetrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)

        def make(kind: Any, name: str, documentation: str, **options: Any) -> Any:
            metric = kind(
                name=f"vllm:tensorferry_{name}",
                documentation=documentation,
                labelnames=self._labelnames,
                **options,
            )
            return create_metric_per_engine(metric, self.per_engine_labelvalues)

        self._seconds = make(
            self._histogram_cls,
            "read_seconds",
            "How long a rank took to read a request's cache.",
            buckets=_BUCKETS,
        )
        self._counters = {
            name: make(self._counter_cls, name, documentation)
            for name, documentation in _COUNTERS.items()
        }

    def observe(self, data: dict[str, list[float]], engine_idx: int = 0) -> None:
        for seconds in data.get("read_seconds", []):
            self._seconds[engine_idx].observe(seconds)
        for name, counter in self._counters.items():
            counter[engine_idx].inc(sum(data.get(name, [])))

"""What the connector's parts tell each other: prefill to decode, and a scheduler to its workers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)

from ..._errors import InvalidArgument

PROTOCOL = 1

Owners = tuple[tuple[str, ...], ...]
"""The names of a server's workers, by pipeline stage and tensor-parallel rank."""


@dataclass
class Identity(KVConnectorHandshakeMetadata):
    """What a worker tells its scheduler at the start."""

    name: str
    cache_format: dict[str, str]
    backends: list[str]
    """Its attention back ends, which differ between pipeline stages."""


@dataclass(frozen=True)
class Loan:
    """A request's blocks, which every worker of the prefill server lends under one ticket."""

    ticket: str
    owners: Owners


@dataclass
class BlockRun:
    """The part of one cache group's block table that holds state. It may have gaps."""

    start: int
    ids: list[int | None]


@dataclass
class Handoff:
    """What prefill answers in `kv_transfer_params`. The router passes it on to decode."""

    protocol: int
    loan: Loan
    cache_format: dict[str, str]
    token_count: int
    prompt_digest: str
    blocks: list[BlockRun]

    def to_params(self) -> dict[str, Any]:
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "tensorferry": msgspec.to_builtins(self),
        }

    @staticmethod
    def from_params(params: Mapping[str, Any]) -> "Handoff":
        """They come in a request, so they may be anything."""
        given = params.get("tensorferry")
        if not isinstance(given, dict):
            raise InvalidArgument("its kv_transfer_params are not from a TensorferryConnector")
        if given.get("protocol") != PROTOCOL:
            raise InvalidArgument("the prefill server has another release of Tensorferry")
        try:
            # Some routers turn whole numbers into floats.
            handoff: Handoff = msgspec.convert(given, Handoff, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidArgument(f"its kv_transfer_params are malformed: {error}") from None
        if not handoff.loan.owners or not all(handoff.loan.owners):
            raise InvalidArgument("its kv_transfer_params name no worker")
        return handoff


@dataclass
class Read:
    """For each cache group: the blocks of prefill's to read, and where they go."""

    loan: Loan
    index: list[list[int]]
    out_index: list[list[int]]


@dataclass
class Orders(KVConnectorMetadata):
    """What the workers begin in one step. The dicts' keys are request ids."""

    lend: dict[str, tuple[str, list[int]]] = field(default_factory=dict)
    """A ticket, and the blocks to lend under it."""
    claim: list[Loan] = field(default_factory=list)
    read: dict[str, Read] = field(default_factory=dict)
    fail: list[str] = field(default_factory=list)
    """Loads that the scheduler has refused. vLLM hears of failures only from workers."""
    release: list[Loan] = field(default_factory=list)

    def is_empty(self) -> bool:
        return not (self.lend or self.claim or self.read or self.fail or self.release)

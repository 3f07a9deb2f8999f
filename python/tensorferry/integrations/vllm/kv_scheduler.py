"""The connector's half in vLLM's scheduler. It decides what moves, and talks to no peer."""

import collections
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from vllm.distributed.kv_transfer.kv_connector.utils import clip_ssm_state_blocks
from vllm.logger import init_logger
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.request import RequestStatus

from ..._errors import InvalidArgument
from ..._sessions.pool import make_ticket
from .kv_format import check_format
from .kv_messages import PROTOCOL, BlockRun, Handoff, Identity, Loan, Orders, Owners, Read

logger = init_logger("vllm.tensorferry")

_RELEASES_REMEMBERED = 10_000


@dataclass
class _Load:
    """A request that prefill has computed, from its arrival until its read has ended."""

    handoff: Handoff | None = None
    refusal: InvalidArgument | None = None
    computed: int = 0
    """Tokens from this server's own prefix cache."""
    started: bool = False


class KvScheduler:
    def __init__(self, config: Any, cache_config: Any, lease_ttl: float) -> None:
        self._config = config
        self._cache_config = cache_config
        self._lease_ttl = lease_ttl
        self._is_producer = config.kv_transfer_config.is_kv_producer
        self._is_consumer = config.kv_transfer_config.is_kv_consumer
        # Windows and recurrent states serve only the token that follows them.
        self._has_history = all(
            issubclass(group.manager_cls, FullAttentionManager)
            for group in cache_config.transfer_groups
        )
        # Decode computes these last tokens of the prompt itself, so prefill stops before them.
        self._tail = max(0 if self._has_history else 1, config.num_reprefillable_tokens)
        self._owners: Owners = ()
        self._format: dict[str, str] = {}
        self._loads: dict[str, _Load] = {}
        self._readers: collections.Counter[Loan] = collections.Counter()
        self._released: collections.OrderedDict[Loan, None] = collections.OrderedDict()
        self.null_block = 0
        self.orders = Orders()

    def set_workers(self, workers: Mapping[tuple[int, int], Identity]) -> None:
        """The keys are pipeline stages and tensor-parallel ranks."""
        stages = collections.defaultdict(list)
        for stage, rank in sorted(workers):
            stages[stage].append(workers[stage, rank].name)
        self._owners = tuple(map(tuple, stages.values()))
        backends = sorted({name for worker in workers.values() for name in worker.backends})
        self._format = workers[0, 0].cache_format | {"attention back end": ", ".join(backends)}

    def take_orders(self) -> Orders:
        orders, self.orders = self.orders, Orders()
        return orders

    def add_request(self, request: Any) -> None:
        if self._lends(request):
            self._cut_tail(request)
        elif self._is_consumer and (request.kv_transfer_params or {}).get("do_remote_prefill"):
            self._expect_load(request)

    def finish_request(self, request: Any, block_ids: Sequence[list[int]]) -> dict[str, Any] | None:
        """Returns the parameters for decode if the request's blocks are lent."""
        load = self._loads.get(request.request_id)
        if load and not load.started:
            self.end_loads([request.request_id])
        completed = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED
        if self._lends(request) and request.status in completed:
            return self._lend(request, block_ids).to_params()
        return None

    # Prefill

    def _lends(self, request: Any) -> bool:
        params = request.kv_transfer_params or {}
        return bool(self._is_producer and params.get("do_remote_decode"))

    def _cut_tail(self, request: Any) -> None:
        # A request for the prompt's log probabilities needs all of it, and decode loads none.
        if not 0 < self._tail < request.num_prompt_tokens or request.skip_reading_external_kv:
            return
        kept = request.num_prompt_tokens = request.num_prompt_tokens - self._tail
        if request.prompt_token_ids is not None:
            request.prompt_token_ids = request.prompt_token_ids[:kept]
        if request.prompt_embeds is not None:
            request.prompt_embeds = request.prompt_embeds[:kept]
        del request._all_token_ids[kept:]
        request.max_tokens = 1
        request.truncate_block_hashes(
            self._cache_config.hash_block_size, self._config.num_hash_lookahead_tokens
        )

    def _lend(self, request: Any, block_ids: Sequence[list[int]]) -> Handoff:
        runs, lent = [], []
        for table in self._state_tables(block_ids):
            held = [block for block in table if block != self.null_block]
            start = table.index(held[0]) if held else len(table)
            ids = [None if block == self.null_block else block for block in table[start:]]
            runs.append(BlockRun(start, ids))
            lent += held
        loan = Loan(make_ticket(self._lease_ttl), self._owners)
        self.orders.lend[request.request_id] = loan.ticket, lent
        count = request.num_prompt_tokens if self._has_history else request.num_computed_tokens
        return Handoff(PROTOCOL, loan, self._format, count, _digest(request, count), runs)

    def _state_tables(self, tables: Sequence[Any]) -> list[list[Any]]:
        """The block table of each group that moves. Of a recurrent one, only the last state."""
        return [
            clip_ssm_state_blocks(list(table), params.num_speculative_blocks)
            if isinstance(params := group.manager_config.params, MambaManager.Params)
            else table
            for group, table in zip(
                self._cache_config.transfer_groups,
                self._cache_config.select_transfer_block_ids(tables),
                strict=True,
            )
        ]

    # Decode

    def _expect_load(self, request: Any) -> None:
        load = _Load()
        try:
            load.handoff = Handoff.from_params(request.kv_transfer_params)
            check_format(load.handoff.cache_format, self._format)
        except InvalidArgument as refusal:
            load.refusal = refusal
        if handoff := load.handoff:
            if not load.refusal and self._is_for_another(request, handoff):
                return
            if not self._readers[handoff.loan]:
                # The claim keeps the lease alive however long the request waits for its turn.
                self.orders.claim.append(handoff.loan)
            self._readers[handoff.loan] += 1
        self._loads[request.request_id] = load

    def _is_for_another(self, request: Any, handoff: Handoff) -> bool:
        """All the samples and prompts of one API call get the parameters of one of them."""
        if handoff.loan in self._released:  # A late sample finds the prompt in the prefix cache.
            return True
        # vLLM reports a call that it has rejected as a request with a made-up prompt.
        if request.abort_immediately or handoff.prompt_digest == _digest(
            request, handoff.token_count
        ):
            return False
        logger.warning(
            "Request %s is computed here, since prefill had another prompt or adapter",
            request.request_id,
        )
        return True

    def count_tokens(self, request: Any, computed: int) -> int:
        """How many tokens to load after the `computed` ones."""
        load = self._loads.get(request.request_id)
        if load is None or load.started:
            return 0
        load.computed = computed
        end: int = request.num_prompt_tokens - self._tail
        if load.handoff and not load.refusal:
            end = min(end, load.handoff.token_count)
        return max(0, end - computed)

    def start_load(self, request: Any, blocks: Any, count: int) -> None:
        load = self._loads.get(request.request_id)
        if load is None or load.started:
            return
        if not count:
            return self.end_loads([request.request_id])
        load.started = True
        try:
            self.orders.read[request.request_id] = self._match_blocks(load, blocks, count)
        except InvalidArgument as refusal:
            logger.error("Cannot load the cache of request %s: %s", request.request_id, refusal)
            self.orders.fail.append(request.request_id)

    def _match_blocks(self, load: _Load, blocks: Any, count: int) -> Read:
        if load.refusal:
            raise load.refusal
        assert load.handoff
        handoff, end = load.handoff, load.computed + count
        if end != handoff.token_count and not self._has_history:
            raise InvalidArgument(
                f"prefill's state is of {handoff.token_count} tokens, and this server needs that "
                f"of {end}; do both have the same speculative decoding?"
            )
        groups = self._cache_config.transfer_groups
        if len(handoff.blocks) != len(groups):
            raise InvalidArgument(f"prefill gave the blocks of {len(handoff.blocks)} cache groups")
        read = Read(handoff.loan, [], [])
        tables = self._state_tables(blocks.blocks)
        for group, table, theirs in zip(groups, tables, handoff.blocks, strict=True):
            # A block with a hash is from the prefix cache, and other requests may be using it.
            wanted = {
                place: block.block_id
                for place, block in enumerate(table[: -(-end // group.block_size)])
                if block.block_hash is None and not block.is_null
            }
            offered = dict(enumerate(theirs.ids, theirs.start))
            index = [block for place in wanted if (block := offered.get(place)) is not None]
            if len(index) != len(wanted):
                raise InvalidArgument("prefill has not kept all the blocks that this server needs")
            read.index.append(index)
            read.out_index.append(list(wanted.values()))
        return read

    def end_loads(self, request_ids: Iterable[str]) -> None:
        """No worker reads for these any more, so prefill can have its blocks back."""
        for request_id in request_ids:
            load = self._loads.pop(request_id, None)
            if load is None or load.handoff is None:
                continue
            loan = load.handoff.loan
            self._readers[loan] -= 1
            if not self._readers[loan]:
                del self._readers[loan]
                self.orders.release.append(loan)
                self._released[loan] = None
                if len(self._released) > _RELEASES_REMEMBERED:
                    self._released.popitem(last=False)


def _digest(request: Any, count: int) -> str:
    adapter = request.lora_request.lora_name if request.lora_request else None
    digest = hashlib.sha256(msgspec.msgpack.encode((adapter, request.all_token_ids[:count])))
    if request.prompt_embeds is not None:  # Its token ids are zeros.
        digest.update(request.prompt_embeds[:count].contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()

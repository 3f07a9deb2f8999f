"""A prefill worker's part: it lends a request's blocks until decode has them."""

import time
from collections.abc import Mapping
from typing import Any

from vllm.logger import init_logger

from ..._errors import Error
from ..._sessions.pool import Pool
from ..._sessions.session import Session
from .kv_layout import Part
from .kv_tasks import Task

logger = init_logger("vllm.tensorferry")

POOL = "kv"


class Lender:
    def __init__(self, parts: Mapping[str, Part], ttl: float, stream: Any) -> None:
        self._layers = {name: part.view for name, part in parts.items()}
        self._ttl = ttl
        self._stream = stream
        self._pool: Pool | None = None

    def expose(self, session: Session) -> None:
        self._pool = session.expose(POOL, self._layers, require_lease=True, stream=self._stream)

    def lend(self, ticket: str, blocks: list[int]) -> Task[bool]:
        """Ends once no peer uses the blocks, and says whether decode released them."""
        deadline = time.monotonic() + self._ttl
        while (left := deadline - time.monotonic()) > 0:
            pool = self._pool
            assert pool
            try:
                lease = pool.lease(blocks, ticket=ticket, ttl=left, stream=self._stream)
                yield [returned := lease.returned]
                if (end := returned.wait()) != "revoked":
                    return end == "released"
            except Error as error:
                logger.warning("Cannot lend a request's cache for now: %s", error)
            # The pool has ended with its session. The blocks are intact, so the next lends them.
            while self._pool is pool and time.monotonic() < deadline:
                yield []
        return False

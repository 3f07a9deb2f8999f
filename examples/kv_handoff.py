"""Hands requests' KV caches from a prefill process to a decode process.

One request is served, one is aborted while it queues, and one loses its decode process, which is
replaced. The prefill side learns each time when its blocks are its own again.

    python examples/kv_handoff.py
"""

import multiprocessing
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import tensorferry as ferry

LAYERS = 4
SHAPE = 2, 128, 16, 8, 64  # Keys and values, blocks, tokens in a block, heads, head size.


def keys_and_values(request: int, layer: int, blocks: int) -> Any:
    """Stands in for the model."""
    random = np.random.default_rng([request, layer])
    return random.standard_normal((SHAPE[0], blocks, *SHAPE[2:])).astype(np.float16)


def decode(master: str, router: Connection) -> None:
    cache = [np.zeros(SHAPE, np.float16) for _ in range(LAYERS)]
    with ferry.Worker("decode/0", master) as worker, worker.join("serving") as session:
        prefill = session.open("kv", owner="prefill/0")
        while order := router.recv():
            request, ticket, blocks = order
            prefill.claim(ticket)  # The lease now lasts however long the request queues.
            router.send("queued")
            router.recv()
            own_blocks = list(range(10, 10 + blocks))
            try:
                prefill.read(ticket=ticket, out=cache, out_index=own_blocks)
            except ferry.Aborted as error:
                router.send(f"dropped ({error})")
                continue
            intact = all(
                np.array_equal(cache[layer][:, own_blocks], keys_and_values(request, layer, blocks))
                for layer in range(LAYERS)
            )
            router.send("decoding" if intact else "WRONG")


class Decoder:
    """The decode process, as a router sees it."""

    def __init__(self, master: str) -> None:
        self.line, other_end = multiprocessing.Pipe()
        spawn = multiprocessing.get_context("spawn")
        self.process = spawn.Process(target=decode, args=(master, other_end), daemon=True)
        self.process.start()
        other_end.close()

    def ask(self, order: object) -> Any:
        self.line.send(order)
        return self.line.recv()


def main() -> None:
    cache = [np.zeros(SHAPE, np.float16) for _ in range(LAYERS)]
    with (
        ferry.Master("127.0.0.1:0") as master,
        ferry.Worker("prefill/0", master.address) as worker,
        worker.join("serving") as session,
        session.expose("kv", cache, block_dim=1, require_lease=True) as pool,
    ):

        def prefill(request: int, blocks: list[int], decoder: Decoder) -> ferry.Lease:
            for layer in range(LAYERS):
                cache[layer][:, blocks] = keys_and_values(request, layer, len(blocks))
            lease = pool.lease(blocks, ttl=30)
            decoder.ask((request, lease.ticket, len(blocks)))
            return lease

        decoder = Decoder(master.address)
        lease = prefill(1, [90, 4, 17], decoder)
        print("request 1:", decoder.ask("run"), "- blocks", lease.returned.wait())

        lease = prefill(2, [5, 6], decoder)
        lease.revoke()  # Its client hung up.
        print("request 2: blocks", lease.returned.wait(), "-", decoder.ask("run"))

        lease = prefill(3, [5, 6, 127], decoder)
        decoder.process.kill()
        print("request 3: blocks", lease.returned.wait())
        decoder = Decoder(master.address)
        lease = prefill(3, [5, 6, 127], decoder)
        print("request 3 again:", decoder.ask("run"), "- blocks", lease.returned.wait())

        decoder.line.send(None)
        decoder.process.join()


if __name__ == "__main__":
    main()

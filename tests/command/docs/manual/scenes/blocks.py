import asyncio

import numpy as np
from manual import stage

stage.master()
owner, reader = stage.sessions("prefill/2", "decode/0")
layers = [np.arange(800).reshape(2, 100, 4) + layer for layer in range(3)]
my_layers = [np.zeros((2, 5, 4), int) for _ in layers]


def route(ticket):
    stage.python("session.open", session=reader, ticket=ticket, my_layers=my_layers)


exposed = stage.python("session.expose", session=owner, layers=layers, route=route)
assert exposed.lease.returned.wait() == "released"
assert np.array_equal(np.stack(my_layers)[:, :, :3], np.stack(layers)[:, :, [90, 4, 17]])

remote = reader.open("kv", "prefill/2")
early = stage.python("make_ticket", pool=exposed.pool, remote=remote, my_layers=my_layers)
assert early.lease.returned.wait() == "released"
assert np.array_equal(np.stack(my_layers)[:, :, :2], np.stack(layers)[:, :, [7, 8]])

lease = exposed.pool.lease([20, 30])
asyncio.run(stage.python("async def take", my_layers=my_layers).take(reader, lease.ticket))
assert lease.returned.wait() == "released"
assert np.array_equal(np.stack(my_layers)[:, :, 3:], np.stack(layers)[:, :, [20, 30]])

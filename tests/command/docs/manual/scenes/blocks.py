import numpy as np
from manual import stage

stage.master()
owner, reader = stage.sessions("prefill/2", "decode/0")
layers = [np.arange(800).reshape(2, 100, 4) + layer for layer in range(3)]
my_layers = [np.zeros((2, 5, 4), int) for _ in layers]


def route(ticket):
    stage.python("session.open", session=reader, ticket=ticket, my_layers=my_layers)


lease = stage.python("session.expose", session=owner, layers=layers, route=route).lease
assert lease.returned.wait() == "released"
assert np.array_equal(np.stack(my_layers)[:, :, :3], np.stack(layers)[:, :, [90, 4, 17]])

"""The ways in which the role `owner` can give a dict of tensors to the role `reader`."""

import numpy as np

WAYS = "send", "snapshot", "gpu_snapshot", "borrowed", "pool"
_PUBLISH_OPTIONS = {"snapshot": {}, "gpu_snapshot": {"device": "cuda"}, "borrowed": {"copy": False}}


def offer(session, way, tensors, name="x"):
    """Returns at once, with a function that ends the offer. Call that after the reader's `take`."""
    if way == "send":
        return session.isend(name, tensors, to="reader/0").wait
    if way == "pool":
        return session.expose(name, tensors).close
    return session.publish(name, tensors, **_PUBLISH_OPTIONS[way]).retire


def take(session, way, out, name="x"):
    """Fills and returns `out`. A pool's rows are its blocks, and are read in a random order."""
    if way == "send":
        session.recv(name, source="owner/0", out=out)
    elif way == "pool":
        order = np.random.default_rng(0).permutation(len(next(iter(out.values()))))
        session.open(name, owner="owner/0").read(out, index=order, out_index=order)
    else:
        session.fetch(name, out=out)
    return out


def take_allocated(session, way, name="x"):
    if way == "send":
        return session.recv(name, source="owner/0", device="cuda")
    return session.fetch(name, device="cuda")

"""Makes the transfers that test_prometheus.py counts, and keeps its workers until stdin ends.

Usage: metered_program.py MASTER SESSION
"""

import contextlib
import sys

import numpy as np

import tensorferry as ferry

master, session_name = sys.argv[1:]

with contextlib.ExitStack() as stack:
    sender, near, far = (
        stack.enter_context(
            ferry.Worker(name, master, transport=transport, metrics="127.0.0.1", gpus=[])
        ).join(session_name)
        for name, transport in [("sender/0", "auto"), ("near/0", "auto"), ("far/0", "tcp")]
    )
    for receiver, name, count, size in (near, "near/0", 3, 1 << 20), (far, "far/0", 5, 1000):
        for _ in range(count):
            tensor = np.random.default_rng().integers(256, size=size, dtype=np.uint8)
            sent = sender.isend("x", tensor, to=name)
            assert np.array_equal(receiver.recv("x", source="sender/0"), tensor)
            sent.wait()
    for _ in range(2):
        with contextlib.suppress(ferry.DeadlineExceeded):
            far.recv("never sent", source="sender/0", timeout=0.05)
    print("done", flush=True)
    sys.stdin.read()

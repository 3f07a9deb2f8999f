"""Models that change a little from one version to the next."""

import numpy as np
import pytest

import tensorferry as ferry

BLOCK = 64 << 10
A_MOMENT = 0.03


def noise(random, shape, dtype):
    """Finite values that no coder can shrink, so that only a delta saves bytes."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(random.integers(0, 2, shape), dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.asarray(random.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    return np.asarray(random.standard_normal(shape)).astype(dtype)


def change(random, tensor, share=0.005):
    count = random.binomial(tensor.size, share)
    tensor.flat[random.choice(tensor.size, count, False)] = noise(random, count, tensor.dtype)


def same_bytes(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes()


def assert_not_fetched(publication):
    with pytest.raises(ferry.DeadlineExceeded):
        publication.wait_fetched(timeout=A_MOMENT)


class Trainer:
    """Publishes 4 MiB as "policy"."""

    def __init__(self, session, **options):
        self.session, self.options = session, options
        self.random = np.random.default_rng(0)
        self.model = {name: noise(self.random, (512, 1024), np.float32) for name in ("up", "down")}
        self.size = sum(tensor.nbytes for tensor in self.model.values())
        self.version = 0

    def step(self, share=0.005, **options):
        for tensor in self.model.values():
            change(self.random, tensor, share)
        self.version += 1
        options = {"version": self.version} | self.options | options
        return self.session.publish("policy", self.model, **options)

    def zeros(self, dtype=np.float32):
        return {name: np.zeros(tensor.shape, dtype) for name, tensor in self.model.items()}

    def copy(self):
        return {name: tensor.copy() for name, tensor in self.model.items()}

    def matches(self, out):
        return all(
            same_bytes(out[name], tensor.astype(out[name].dtype))
            for name, tensor in self.model.items()
        )

    def sent_delta(self, fetched):
        return 0 < fetched.bytes_received < self.size / 10

    def sent_whole(self, fetched):
        return self.size <= fetched.bytes_received < self.size * 1.01

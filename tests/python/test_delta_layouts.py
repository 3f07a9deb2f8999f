"""Deltas are exact for any dtypes, shapes, strides and shardings."""

import ml_dtypes
import numpy as np
import pytest
from sparse_changes import BLOCK, change, noise, same_bytes
from test_weights import in_random_layout, random_tiles, slices_of

import tensorferry as ferry

DTYPES = ["bool", "uint8", "int16", "int64", "float16", "float32", "float64", "complex128"]
DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
LONGEST_SIDE = {0: 1, 1: 100_000, 2: 400, 3: 50, 4: 16}


def random_model(random):
    model = {"large": noise(random, random.integers(300, 500, 2), np.float32)}
    for name in "abcd":
        rank = random.integers(0, 5)
        shape = random.integers(0 if name == "d" else 1, LONGEST_SIDE[rank] + 1, rank)
        model[name] = noise(random, shape, DTYPES[random.integers(len(DTYPES))])
    return model


def nonzero_bytes(tensor):
    return np.count_nonzero(np.frombuffer(tensor.tobytes(), np.uint8))


class Part:
    """A box of a tensor, in memory that has gaps."""

    def __init__(self, random, name, whole, offset, size, dtype):
        self.name, self.whole, self.place = name, whole, slices_of(offset, size)
        self.view, self.memory = in_random_layout(random, np.zeros(size, dtype))
        self.shard = ferry.Shard(self.view, offset, whole.shape)

    def values(self):
        values = self.whole[self.place]
        if values.dtype == self.view.dtype:
            return values
        return values.astype(np.float32).astype(self.view.dtype)  # As our casts round.

    def tamper(self, random):
        if self.view.size:
            self.view.flat[random.integers(self.view.size)] = 1


def shards_of(parts):
    shards = {}
    for part in parts:
        shards.setdefault(part.name, []).append(part.shard)
    return shards


def deal(random, model, count):
    hands = [[] for _ in range(count)]
    for name, whole in model.items():
        # A second tiling makes replicas that overlap the first in any way.
        for _ in range(random.choice([1, 1, 2])):
            for offset, size in random_tiles(random, whole.shape):
                part = Part(random, name, whole, offset, size, whole.dtype)
                hands[random.integers(count)].append(part)
    return hands


def choose(random, model):
    parts = []
    for name, whole in model.items():
        cast = whole.dtype.kind == "f" and random.integers(4) == 0
        dtype = random.choice(["float16", "float32", "float64"]) if cast else whole.dtype
        tiles = [tile for tile in random_tiles(random, whole.shape) if random.integers(4)]
        parts += [Part(random, name, whole, offset, size, dtype) for offset, size in tiles]
    return parts or choose(random, model)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_random_changes_arrive_bit_for_bit(join, monkeypatch, transport):
    monkeypatch.setenv("TENSORFERRY_TRANSPORT", transport)
    trainers = [join(f"trainer/{rank}") for rank in range(3)]
    readers = [join(f"rollout/{rank}") for rank in range(2)]
    deltas = 0
    for seed in range(24 if transport == "tcp" else 8):
        random = np.random.default_rng(seed)
        name, model = f"policy {seed}", random_model(random)
        hands = deal(random, model, random.integers(1, 4))
        wants = [choose(random, model) for _ in readers]
        options = {"publishers": len(hands), "keep": int(random.integers(1, 3))}
        # Whether only sparse changes have happened since the reader's last fetch.
        has_base = [False for _ in readers]

        for version in range(7):
            dense = random.integers(8) == 0
            for key, whole in model.items():
                change(random, whole, 1 if dense and key == "a" else random.choice([0, 0.004]))
            for trainer, parts in zip(trainers, hands, strict=False):
                for part in parts:
                    part.view[...] = part.values()
                trainer.publish(name, shards_of(parts), version=version, **options)

            for i, (reader, parts) in enumerate(zip(readers, wants, strict=True)):
                has_base[i] &= not dense
                if random.integers(4) == 0:
                    continue
                if random.integers(4) == 0:
                    parts[random.integers(len(parts))].tamper(random)
                    has_base[i] = False
                out, way = shards_of(parts), random.choice(["fetch", "serve", "prefetch"])
                if way == "prefetch":
                    got = reader.prefetch(name, out=out, cast=True).apply()
                else:
                    got = reader.fetch(name, out=out, cast=True, serve=way == "serve")

                case = seed, version, i, way
                assert got.version == version, case
                for part in parts:
                    assert same_bytes(part.view, part.values()), (*case, part.name)
                    assert nonzero_bytes(part.memory) == nonzero_bytes(part.view), case
                wanted = sum(part.view.size * part.whole.itemsize for part in parts)
                if transport == "tcp" and has_base[i] and wanted > 4 * BLOCK:
                    assert got.bytes_received < wanted / 4, case
                    deltas += 1
                has_base[i] = True
    assert transport == "shm" or deltas > 50

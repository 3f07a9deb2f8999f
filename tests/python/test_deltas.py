"""A fetch into the memory of an earlier one moves only what has changed."""

import asyncio

import numpy as np
import pytest
import torch
from sparse_changes import BLOCK, Trainer, change, noise, same_bytes

import tensorferry as ferry


@pytest.fixture(autouse=True)
def over_tcp(monkeypatch):
    monkeypatch.setenv("TENSORFERRY_TRANSPORT", "tcp")


@pytest.fixture
def trainer(pair):
    return Trainer(pair.a)


@pytest.fixture
def out(pair, trainer):
    """Memory into which `pair.b` has fetched the first version."""
    trainer.step()
    tensors = trainer.zeros()
    assert trainer.sent_whole(pair.b.fetch("policy", out=tensors))
    return tensors


def test_each_later_version_is_a_delta_that_both_ends_count(pair, trainer, out):
    for _ in range(3):
        published = trainer.step(meta={"loss": trainer.version})
        got = pair.b.fetch("policy", out=out)
        assert (got.version, got.meta) == (trainer.version, published.meta)
        assert trainer.matches(out)
        assert trainer.sent_delta(got)
        published.wait_fetched()
        published.retire()
        assert got.bytes_received / 2 < published.bytes_sent < got.bytes_received * 2


def test_awaited_fetch_of_a_version_to_come_is_a_delta(pair, trainer, out):
    async def sync():
        fetching = pair.b.ifetch("policy", version=2, out=out)
        trainer.step()
        return await fetching

    assert trainer.sent_delta(asyncio.run(sync()))
    assert trainer.matches(out)


def test_memory_that_a_fetch_allocated_takes_a_delta(pair, trainer):
    trainer.step()
    first = pair.b.fetch("policy")
    trainer.step()
    assert trainer.sent_delta(pair.b.fetch("policy", out=first))
    assert trainer.matches(first)


def test_module_takes_a_delta_of_a_cast_snapshot(pair):
    torch.manual_seed(0)
    source, rollout = torch.nn.Linear(512, 512), torch.nn.Linear(512, 512, dtype=torch.bfloat16)
    for version in range(2):
        # Every float32 changes, and few of them enough to change a bfloat16.
        source.weight.data *= 1 + 1e-5
        pair.a.publish("policy", source, version=version, dtype=torch.bfloat16)
        got = pair.b.fetch("policy", out=rollout)
    assert torch.equal(rollout.weight, source.weight.bfloat16())
    assert 0 < got.bytes_received < rollout.weight.nbytes / 10


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_reader_that_casts_takes_a_delta(pair, trainer, dtype):
    out = trainer.zeros(dtype)
    for _ in range(3):
        trainer.step()
        got = pair.b.fetch("policy", out=out, cast=True)
        assert trainer.matches(out)
    assert trainer.sent_delta(got)


def test_changes_are_of_bits_and_not_of_values(pair):
    bits = noise(np.random.default_rng(0), 1 << 18, np.uint32)
    bits[:3] = 0, 0x7FC00000, 0x7FC00001
    out = {"w": np.zeros(bits.shape, np.float32)}
    for version in range(2):
        pair.a.publish("policy", {"w": bits.view(np.float32)}, version=version)
        got = pair.b.fetch("policy", out=out)
        assert same_bytes(out["w"].view(np.uint32), bits)
        bits[:3] = 0x80000000, 0x7FC00002, 0x7FC00001  # Minus zero, another NaN, the same NaN.
    assert got.bytes_received < BLOCK


@pytest.mark.parametrize("tied_in_reader", [True, False])
def test_tied_weights_take_a_delta(pair, tied_in_reader):
    random = np.random.default_rng(0)
    table = noise(random, (1000, 256), np.float32)
    own = np.zeros_like(table)
    out = {"wte": own, "lm_head": own if tied_in_reader else own.copy()}
    for version in range(3):
        change(random, table)
        pair.a.publish("policy", {"wte": table, "lm_head": table}, version=version)
        got = pair.b.fetch("policy", out=out)
        assert all(same_bytes(tensor, table) for tensor in out.values())
    assert got.bytes_received < table.nbytes / 10


def test_two_models_of_one_reader_each_keep_their_own_base(pair, trainer, out):
    other = trainer.zeros()
    trainer.step()
    assert trainer.sent_whole(pair.b.fetch("policy", out=other))
    for tensors in out, other:
        trainer.step()
        assert trainer.sent_delta(pair.b.fetch("policy", out=tensors))
        assert trainer.matches(tensors)


def test_dense_tensor_goes_whole_by_itself(pair, trainer, out):
    change(trainer.random, trainer.model["up"], 1)
    trainer.step()
    got = pair.b.fetch("policy", out=out)
    assert trainer.matches(out)
    assert trainer.size / 2 <= got.bytes_received < trainer.size * 0.6
    trainer.step()
    assert trainer.sent_delta(pair.b.fetch("policy", out=out))
    assert trainer.matches(out)


@pytest.mark.parametrize("holding", ["keep=2", "keep=1", "retire"])
def test_history_outlasts_the_versions_that_a_reader_skips(pair, holding):
    trainer = Trainer(pair.a, keep=1 if holding == "keep=1" else 2)
    out, published = trainer.zeros(), trainer.step()
    pair.b.fetch("policy", out=out)
    for steps in 1, 5:
        for _ in range(steps):
            if holding == "retire":
                published.retire()
            published = trainer.step()
        assert trainer.sent_delta(pair.b.fetch("policy", out=out))
        assert trainer.matches(out)


@pytest.mark.parametrize(("steps", "share"), [(40, 0.001), (20, 0.02)], ids=["versions", "bytes"])
def test_reader_beyond_the_history_gets_the_whole_and_then_deltas(pair, trainer, out, steps, share):
    for _ in range(steps):
        trainer.step(share)
    assert trainer.sent_whole(pair.b.fetch("policy", out=out))
    assert trainer.matches(out)
    trainer.step()
    assert trainer.sent_delta(pair.b.fetch("policy", out=out))


def test_reader_may_go_back_a_version(pair, trainer, out):
    first = trainer.copy()
    trainer.step()
    for version, expected in (2, trainer.model), (1, first), (2, trainer.model):
        pair.b.fetch("policy", version=version, out=out)
        assert all(same_bytes(out[name], expected[name]) for name in out)


def test_same_version_again_moves_only_checksums(pair, trainer, out):
    assert pair.b.fetch("policy", out=out).bytes_received < trainer.size / 500
    assert trainer.matches(out)


@pytest.mark.parametrize("new_version", [False, True])
def test_only_the_blocks_that_someone_changed_are_fetched_again(pair, trainer, out, new_version):
    if new_version:
        trainer.step(0.0005)
    out["up"][0, 0] += 1
    out["down"][300, 7] += 1
    got = pair.b.fetch("policy", out=out)
    assert trainer.matches(out)
    assert 2 * BLOCK <= got.bytes_received < 3 * BLOCK


def test_memory_that_was_overwritten_is_put_right(pair, trainer, out):
    trainer.step()
    for tensor in out.values():
        tensor[...] = 0
    pair.b.fetch("policy", out=out)
    assert trainer.matches(out)


def test_reader_may_turn_deltas_off(pair, trainer, out):
    trainer.step()
    assert trainer.sent_whole(pair.b.fetch("policy", out=out, delta=False))
    trainer.step()
    assert trainer.sent_whole(pair.b.ifetch("policy", out=out, delta=False).wait())
    assert trainer.matches(out)


@pytest.mark.parametrize("options", [{"delta": False}, {"copy": False}], ids=str)
def test_publisher_without_history_sends_the_whole(pair, options):
    trainer = Trainer(pair.a, **options)
    out = trainer.zeros()
    for _ in range(3):
        with trainer.step():
            assert trainer.sent_whole(pair.b.fetch("policy", out=out))
        assert trainer.matches(out)


@pytest.mark.parametrize("source", ["shared memory", "its own worker"])
def test_link_that_is_as_quick_as_memory_carries_the_whole(join, monkeypatch, source):
    if source == "shared memory":
        monkeypatch.setenv("TENSORFERRY_TRANSPORT", "shm")
    trainer = Trainer(join("trainer/0"))
    reader = join("reader/0") if source == "shared memory" else trainer.session
    out = trainer.zeros()
    for _ in range(3):
        trainer.step()
        assert trainer.sent_whole(reader.fetch("policy", out=out))
    assert trainer.matches(out)


def test_small_model_goes_whole(pair):
    weight, out = np.arange(1000), {"w": np.zeros(1000, int)}
    for version in range(2):
        weight[version] = -1
        pair.a.publish("policy", {"w": weight}, version=version)
        assert pair.b.fetch("policy", out=out).bytes_received == weight.nbytes
    assert same_bytes(out["w"], weight)


def test_new_run_is_no_delta_of_the_old_one(master, join):
    reader = join("reader/0")
    with ferry.Worker("trainer/0", master.address, timeout=60) as worker:
        trainer = Trainer(worker.join("test"))
        out = trainer.zeros()
        trainer.step()
        old = reader.fetch("policy", out=out)
    trainer.session, trainer.version = join("trainer/0"), 0
    trainer.step()
    trainer.step()
    got = reader.fetch("policy", out=out)
    assert got.run > old.run
    assert trainer.sent_whole(got)
    assert trainer.matches(out)
    trainer.step()
    assert trainer.sent_delta(reader.fetch("policy", out=out))


def test_number_that_is_published_again_is_not_taken_for_the_base(pair, trainer):
    out = trainer.zeros()
    with trainer.step():
        pair.b.fetch("policy", out=out)
    trainer.step(version=1)
    trainer.step()
    pair.b.fetch("policy", out=out)
    assert trainer.matches(out)


def test_publishers_may_change_their_shards_and_names_between_versions(join):
    trainers, reader = [join(f"trainer/{rank}") for rank in range(2)], join("reader/0")
    random = np.random.default_rng(0)
    whole = noise(random, (600, 500), np.int16)
    out = {"w": np.zeros_like(whole)}
    for version, cut in enumerate([300, 300, 100, 100, 500, 500]):
        change(random, whole)
        shards = [
            ferry.Shard(whole[start:stop], (start, 0), whole.shape)
            for start, stop in ((0, cut), (cut, 600))
        ]
        for trainer, shard in zip(trainers, shards, strict=True):
            tensors = {f"extra {cut}": np.ones(cut), "w": shard}
            trainer.publish("policy", tensors, version=version, publishers=2)
        got = reader.fetch("policy", out=out)
        assert same_bytes(out["w"], whole), version
        assert version % 2 == 0 or got.bytes_received < whole.nbytes / 10, version

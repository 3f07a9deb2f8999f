"""`prefetch` receives a version in the background, and `apply` writes all of it or nothing."""

import asyncio
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from conftest import eventually
from sparse_changes import A_MOMENT, Trainer, assert_not_fetched, change, same_bytes

import tensorferry as ferry


@pytest.fixture(autouse=True)
def transport(request, monkeypatch):
    monkeypatch.setenv("TENSORFERRY_TRANSPORT", getattr(request, "param", "tcp"))


on_each_transport = pytest.mark.parametrize("transport", ["tcp", "shm"], indirect=True)


@pytest.fixture
def trainer(pair):
    return Trainer(pair.a)


@pytest.fixture
def out(pair, trainer):
    """Memory into which `pair.b` has fetched the first version."""
    trainer.step()
    tensors = trainer.zeros()
    pair.b.fetch("policy", out=tensors)
    return tensors


def are_same(tensors, expected):
    return all(same_bytes(tensors[name], expected[name]) for name in expected)


def assert_refused(call, words=None):
    with pytest.raises(ferry.Error, match=words) as refusal:
        call()
    assert refusal.value.code == "FAILED_PRECONDITION"


@on_each_transport
def test_delta_waits_outside_the_tensors_until_it_is_applied(pair, trainer, out):
    for _ in range(3):
        before, published = trainer.copy(), trainer.step(meta={"loss": trainer.version})
        update = pair.b.prefetch("policy", out=out)
        assert isinstance(update, ferry.Update)
        assert (update.wait(), update.done()) == (update, True)
        described = published.version, published.run, published.meta
        assert (update.version, update.run, update.meta) == described
        assert trainer.sent_delta(update)
        published.wait_fetched()
        assert are_same(out, before)

        got = update.apply()
        assert (got.version, got.run, got.meta) == described
        assert (got.bytes_received, got["up"] is out["up"]) == (update.bytes_received, True)
        assert trainer.matches(out)


@on_each_transport
def test_without_a_base_the_whole_is_staged(pair, trainer):
    trainer.step()
    out = trainer.zeros()
    update = pair.b.prefetch("policy", out=out)
    assert trainer.sent_whole(update)
    assert not any(tensor.any() for tensor in out.values())
    update.apply()
    assert trainer.matches(out)


@on_each_transport
def test_once_a_reader_has_prefetched_trainers_keep_history(pair, trainer):
    trainer.step(keep=1)
    out = trainer.zeros()
    pair.b.prefetch("policy", out=out).apply()
    for _ in range(4):
        trainer.step(keep=1)
    assert trainer.sent_delta(pair.b.prefetch("policy", out=out).apply())
    assert trainer.matches(out)


def test_fetch_after_apply_is_a_delta(pair, trainer, out):
    trainer.step()
    pair.b.prefetch("policy", out=out).apply()
    trainer.step()
    assert trainer.sent_delta(pair.b.fetch("policy", out=out))
    assert trainer.matches(out)


def test_dense_tensor_is_staged_beside_the_delta_of_the_others(pair, trainer, out):
    change(trainer.random, trainer.model["up"], 1)
    trainer.step()
    got = pair.b.prefetch("policy", out=out, staging_limit=trainer.size * 3 // 4).apply()
    assert trainer.matches(out)
    assert trainer.size / 2 <= got.bytes_received < trainer.size * 0.6


def test_more_than_the_staging_limit_needs_a_fetch(pair, trainer):
    published, out, limit = trainer.step(), trainer.zeros(), trainer.size // 4
    update = pair.b.prefetch("policy", out=out, staging_limit=limit)
    for call in update.wait, update.apply, lambda: update.version:
        with pytest.raises(ferry.ResourceExhausted, match=r"\bfetch\b"):
            call()
    assert not any(tensor.any() for tensor in out.values())
    assert_not_fetched(published)
    pair.b.fetch("policy", out=out)
    trainer.step()
    pair.b.prefetch("policy", out=out, staging_limit=limit).apply()
    assert trainer.matches(out)


def test_it_returns_at_once_and_may_be_awaited(pair, trainer, out):
    async def sync():
        update = pair.b.prefetch("policy", out=out, version=2)
        with pytest.raises(ferry.StillPending):
            update.wait(A_MOMENT)
        assert not update.done()
        trainer.step()
        assert await update is update
        return update.apply()

    assert asyncio.run(sync()).version == 2
    assert trainer.matches(out)


def test_failure_is_raised_by_wait(pair, trainer, out):
    with pytest.raises(ferry.DeadlineExceeded) as raised:
        pair.b.prefetch("policy", out=out, version=2, timeout=A_MOMENT).wait()
    assert not isinstance(raised.value, ferry.StillPending)
    update = pair.b.prefetch("policy", out={"up": np.zeros(3, np.float32)})
    eventually(update.done)
    with pytest.raises(ferry.InvalidArgument, match='"up"'):
        update.wait()
    assert trainer.matches(out)


def test_it_retires_what_the_tensors_served(pair, trainer):
    trainer.step()
    served = pair.b.fetch("policy", serve=True)
    trainer.step()
    update = pair.b.prefetch("policy", out=served.tensors).wait()
    assert served.retired
    assert trainer.sent_delta(update.apply())
    assert trainer.matches(served.tensors)


@on_each_transport
@pytest.mark.parametrize("has_base", [True, False])
def test_apply_needs_neither_trainers_nor_master(master, has_base):
    with ExitStack() as stack:
        a, b = (stack.enter_context(ferry.Worker(f"{job}/0", master.address)) for job in "ab")
        trainer, reader = Trainer(a.join("test")), b.join("test")
        trainer.step()
        out = reader.fetch("policy") if has_base else trainer.zeros()
        trainer.step()
        update = reader.prefetch("policy", out=out).wait()
        a.close()
        master.close()
        assert update.apply().version == 2
    assert trainer.matches(out)


def test_apply_writes_nothing_if_a_tensor_has_changed(pair, trainer, out):
    trainer.step()
    update = pair.b.prefetch("policy", out=out).wait()
    original = out["down"][400, 9]
    out["down"][400, 9] += 1
    changed = {name: tensor.copy() for name, tensor in out.items()}
    assert_refused(update.apply, '"down"')
    assert are_same(out, changed)
    out["down"][400, 9] = original
    update.apply()
    assert trainer.matches(out)


def test_change_before_the_prefetch_is_put_right(pair, trainer, out):
    trainer.step()
    out["up"][100, 3] += 1
    assert trainer.sent_delta(pair.b.prefetch("policy", out=out).apply())
    assert trainer.matches(out)


def test_update_does_not_apply_over_a_later_fetch(pair, trainer, out):
    trainer.step()
    update = pair.b.prefetch("policy", out=out).wait()
    trainer.step()
    pair.b.fetch("policy", out=out)
    assert_refused(update.apply)
    assert trainer.matches(out)


def test_update_applies_once(pair, trainer, out):
    trainer.step()
    with pair.b.prefetch("policy", out=out) as update:
        update.apply()
        assert_refused(update.apply)
    assert trainer.matches(out)


def test_discarded_update_leaves_the_base_as_it_was(pair, trainer, out):
    before = trainer.copy()
    trainer.step()
    with pair.b.prefetch("policy", out=out) as update:
        update.wait()
    assert_refused(update.apply)
    assert are_same(out, before)
    assert trainer.sent_delta(pair.b.fetch("policy", out=out))
    assert trainer.matches(out)


def test_discard_cancels_one_that_still_waits(pair, trainer, out):
    update = pair.b.prefetch("policy", out=out, version=2)
    update.discard()
    eventually(update.done)
    assert_not_fetched(trainer.step())
    assert_refused(update.apply)


def test_module_is_updated_with_a_cast(pair):
    torch.manual_seed(0)
    source, rollout = torch.nn.Linear(512, 512), torch.nn.Linear(512, 512, dtype=torch.bfloat16)
    for version in range(2):
        source.weight.data[::16, ::16] += 1
        pair.a.publish("policy", source, version=version)
        got = pair.b.prefetch("policy", out=rollout, cast=True).apply()
        assert torch.equal(rollout.weight, source.weight.bfloat16())
    assert got.bytes_received < source.weight.nbytes / 10


def test_values_that_are_no_tensors_are_left_out_on_request(pair, trainer, out):
    trainer.step()
    with pytest.raises(ferry.NotFound, match="'note'"):
        pair.b.prefetch("policy", out=out | {"note": "text"}).wait()
    pair.b.prefetch("policy", out=out | {"note": "text"}, skip_non_tensors=True).apply()
    assert trainer.matches(out)


def test_discarding_an_old_update_leaves_what_the_module_has_served_since(pair):
    model, rollout = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    pair.a.publish("policy", model, version=1)
    update = pair.b.prefetch("policy", out=rollout)
    eventually(update.done)
    pair.a.publish("policy", model, version=3)
    served = pair.b.fetch("policy", out=rollout, serve=True)
    update.discard()
    assert (served.version, served.retired) == (3, False)

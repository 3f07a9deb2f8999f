"""Publishing and fetching."""

import asyncio
import gc
import itertools
import sys
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorferry as ferry

EXAMPLES = Path(__file__).parents[2] / "examples"


def slices_of(offset, shape):
    return (*(slice(start, start + size) for start, size in zip(offset, shape, strict=True)), ...)


def random_tiles(random, shape):
    """Uneven boxes that cover `shape`, some of them empty."""
    cuts = [
        [0, *sorted(random.integers(0, size + 1, random.integers(0, 3))), size] for size in shape
    ]
    for spans in itertools.product(*map(itertools.pairwise, cuts)):
        yield [start for start, _ in spans], [stop - start for start, stop in spans]


def in_random_layout(random, values):
    """A copy of `values` with its axes in any order, with gaps, perhaps backwards."""
    order = random.permutation(values.ndim)
    steps = random.choice([1, 1, 2, -1], values.ndim)
    memory = np.zeros([values.shape[axis] * 2 for axis in order], values.dtype)
    view = memory.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]
    view = view[slices_of([0] * values.ndim, values.shape)]
    view[...] = values
    return view, memory


def test_random_layouts_match_numpy_slicing(join):
    trainers = [join(f"trainer/{rank}") for rank in range(3)]
    readers = [join(f"rollout/{rank}") for rank in range(2)]
    for seed in range(60):
        random = np.random.default_rng(seed)
        model, held = {}, [{} for _ in trainers]
        for name in "abcd":
            shape = random.integers(0 if seed % 7 == 0 else 1, 9, random.integers(0, 5))
            dtype = random.choice(["uint8", "int16", "float32", "float64"])
            model[name] = whole = np.asarray(random.integers(1, 200, shape)).astype(dtype)
            # A second tiling makes replicas that overlap the first in any way.
            for _ in range(random.integers(1, 3)):
                for offset, size in random_tiles(random, shape):
                    part, _ = in_random_layout(random, whole[slices_of(offset, size)])
                    shard = ferry.Shard(part, offset, shape)
                    held[random.integers(len(held))].setdefault(name, []).append(shard)
        published = [
            trainer.publish("policy", shards, version=seed, publishers=len(trainers))
            for trainer, shards in zip(trainers, held, strict=True)
        ]

        least = most = 0
        for reader in readers:
            out, expected = {}, {}
            for name, whole in model.items():
                tiles = list(random_tiles(random, whole.shape))
                offset, size = tiles[random.integers(len(tiles))]
                cast = whole.dtype.kind == "f" and random.integers(2)
                values = whole[slices_of(offset, size)].astype("float16" if cast else whole.dtype)
                view, memory = in_random_layout(random, np.zeros_like(values))
                out[name], expected[name] = ferry.Shard(view, offset, whole.shape), (values, memory)
                # What the first reader has cast reaches the second in the narrower dtype.
                least += values.size * min(values.itemsize, whole.itemsize)
                most += values.size * whole.itemsize
            # The second may then get some of its parts from the first.
            published.append(reader.fetch("policy", version=seed, out=out, cast=True, serve=True))
            for name, (values, memory) in expected.items():
                assert np.array_equal(out[name].tensor, values), (seed, name)
                assert np.count_nonzero(memory) == values.size, (seed, name)
        assert [each.retire() for each in published] == [0] * len(published)
        received = sum(each.bytes_received for each in published[len(trainers) :])
        assert least <= sum(each.bytes_sent for each in published) == received <= most, seed


def test_large_tensors_are_cut_resharded_and_cast(pair):
    whole = torch.randn(3, 1500, 2100)
    with pair.a.publish("policy", {"w": whole}):
        out = torch.empty(3, 1500, 2000, dtype=torch.bfloat16)
        pair.b.fetch("policy", out={"w": ferry.Shard(out, (0, 0, 50), whole.shape)}, cast=True)
    assert torch.equal(out, whole[:, :, 50:2050].bfloat16())


@pytest.mark.parametrize("short", [np.float16, ml_dtypes.bfloat16])
def test_casts_round_as_numpy_does(pair, short):
    every = np.arange(1 << 16, dtype=np.uint16).view(short)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        ties = (exact[:-1] / 2 + exact[1:] / 2).astype(np.float32)
        noise = np.random.default_rng(0).integers(0, 1 << 32, 1 << 18, np.uint32).view(np.float32)
        floats = np.concatenate([exact, ties, np.nextafter(ties, np.float32(0)), noise])
        expected = floats.astype(short).astype(np.float32)
    out = {"short": np.empty(every.shape, np.float32), "floats": np.empty(floats.shape, short)}
    with pair.a.publish("policy", {"short": every, "floats": floats}):
        with pytest.raises(ferry.InvalidArgument, match="without `cast`"):
            pair.b.fetch("policy", out=out)
        pair.b.fetch("policy", out=out, cast=True)
    assert np.array_equal(out["short"], exact, equal_nan=True)
    assert np.array_equal(out["floats"].astype(np.float32), expected, equal_nan=True)


def test_separate_projections_fill_a_fused_one(pair):
    weights = {name: torch.randn(8, 4) for name in "qkv"}
    qkv = torch.nn.Parameter(torch.zeros(12, 4))
    out = {
        name: ferry.Shard(qkv[4 * i : 4 * i + 4], offset=(4, 0), global_shape=(8, 4))
        for i, name in enumerate("qkv")
    }
    with pair.a.publish(
        "policy", weights | {"ignored": torch.ones(1)}, version=3, meta={"step": 9}
    ):
        fetched = pair.b.fetch("policy", out=out)
    assert (fetched.version, fetched.meta) == (3, {"step": 9})
    assert torch.equal(qkv, torch.cat([weights[name][4:] for name in "qkv"]))


def test_tied_weights_move_once_and_stay_tied(pair):
    table = torch.randn(50, 4)
    with pair.a.publish("policy", {"wte": table, "lm_head": table.detach()}) as published:
        fetched = pair.b.fetch("policy")
        own = torch.zeros(50, 4)
        pair.b.fetch("policy", out={"only_ours": own, "wte": own, "lm_head": own.detach()})
    assert list(fetched) == ["wte", "lm_head"]
    assert fetched["wte"].data_ptr() == fetched["lm_head"].data_ptr()
    assert torch.equal(fetched["wte"], table)
    assert torch.equal(own, table)
    assert published.bytes_sent == 2 * table.nbytes


def test_publishers_have_counted_the_bytes_of_a_fetch_that_has_returned(join):
    *trainers, reader = join("a/0"), join("a/1"), join("b/0")
    weights = {"w": np.ones(100)}
    for version in range(500):
        published = [each.publish("w", weights, version=version, publishers=2) for each in trainers]
        reader.fetch("w", version=version)
        assert sum(each.bytes_sent for each in published) == 800, version


def test_ties_on_one_side_alone_invent_no_values(pair):
    one, two, own = np.ones(2), np.full(2, 2.0), np.zeros(2)
    pair.a.publish("untied", {"wte": one, "lm_head": two})
    with pytest.raises(ValueError, match="their sources differ"):
        pair.b.fetch("untied", out={"wte": own, "lm_head": own})
    half = ferry.Shard(one, (0,), (4,))
    pair.a.publish("partly", {"a": [half, ferry.Shard(two, (2,), (4,))], "b": half})
    with pytest.raises(ferry.NotFound, match=r'cover "b"\[2:4\]'):
        pair.b.fetch("partly")


def test_reader_that_casts_everything_keeps_a_version_only_in_that_dtype(pair):
    with pair.a.publish("policy", {"w": np.ones(2)}):
        pair.b.fetch("policy", out={"w": np.zeros(2, np.float32)}, cast=True, serve=True)
    assert pair.a.wait_version("policy") == 0
    out = {"w": np.zeros(2, np.float32)}
    assert pair.a.fetch("policy", out=out, cast=True)["w"].tolist() == [1, 1]
    with pytest.raises(ferry.Aborted):
        pair.a.fetch("policy", version=0)


def test_dropped_publication_keeps_its_tensors_until_the_session_is_left(pair):
    tensor = np.arange(5)
    alive = weakref.ref(tensor)
    pair.a.publish("policy", {"w": tensor}, copy=False)
    del tensor
    gc.collect()
    assert pair.b.fetch("policy")["w"].tolist() == [0, 1, 2, 3, 4]
    pair.a.leave()
    assert alive() is None
    with pytest.raises(ferry.Error, match="left the session"):
        pair.b.fetch("policy", version=0)


def test_fetch_can_be_awaited_before_its_version_exists(pair):
    async def sync():
        fetching = pair.b.ifetch("policy", version=2, serve=True)
        pair.a.publish("policy", {"w": np.ones(3)}, version=2)
        return await fetching

    served = asyncio.run(sync())
    assert (served.version, served.tensors["w"].sum(), served.retired) == (2, 3, False)


@pytest.mark.parametrize(
    ("tensors", "error", "words"),
    [
        (np.ones(1), TypeError, "must be a dict"),
        ({"w": {"text"}}, TypeError, "'w': set is not a tensor"),
        ({"w": ferry.Shard(np.ones(2), (0.5,), (4,))}, TypeError, "'w': each of offset"),
        ({"w": ferry.Shard(np.ones(2), (3,), (4,))}, ValueError, "does not lie within"),
        ({"w": ferry.Shard(np.ones(2), (0, 0), (4,))}, ValueError, "its offset 2"),
    ],
)
def test_bad_shards_are_refused_by_name(pair, tensors, error, words):
    with pytest.raises(error, match=words):
        pair.a.publish("policy", tensors)


def test_dtensors_know_their_place(master, pair, programs):
    # PyTorch's fake process group lets one process be each rank in turn.
    programs.run(
        """
        import sys, torch, torch.distributed as dist
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
        from torch.distributed.tensor.placement_types import _StridedShard
        from torch.testing._internal.distributed.fake_pg import FakeStore

        whole = torch.arange(56.0).reshape(8, 7)

        def layouts(whole, mesh, row, column):
            def of(local, *placements, shape=whole.shape):
                return DTensor.from_local(
                    local.clone(), mesh, placements, shape=shape, stride=(7, 1)
                )

            return {
                "grid": of(whole.chunk(2)[row].chunk(2, 1)[column], Shard(0), Shard(1)),
                "nested": of(whole.chunk(2, 1)[row].chunk(2, 1)[column], Shard(1), Shard(1)),
                "replicated": of(whole.chunk(2, 1)[column], Replicate(), Shard(1)),
                "strided": of(
                    whole.chunk(2)[column].chunk(2)[row], _StridedShard(0, split_factor=2), Shard(0)
                ),
                "one_row": of(whole[: 1 - row], Shard(0), Replicate(), shape=(1, 7)),
            }

        sessions = []
        for rank in range(4):
            dist.init_process_group("fake", rank=rank, world_size=4, store=FakeStore())
            mesh = init_device_mesh("cpu", (2, 2))
            tensors = layouts(whole, mesh, *divmod(rank, 2))
            sessions.append(ferry.Worker(f"trainer/{rank}", sys.argv[1]).join("test"))
            sessions[-1].publish("policy", tensors, publishers=4)
            if rank < 3:
                dist.destroy_process_group()

        for name, tensor in sessions[0].fetch("policy").items():
            assert torch.equal(tensor, whole[: 1 if name == "one_row" else 8]), name
        out = layouts(torch.zeros(8, 7), mesh, 1, 1)
        sessions[0].fetch("policy", out=out)
        for name, tensor in tensors.items():
            assert torch.equal(out[name].to_local(), tensor.to_local()), name
        try:
            partial = DTensor.from_local(whole, mesh, [Partial(), Replicate()])
            sessions[0].publish("sums", {"w": partial})
        except ferry.InvalidArgument as error:
            assert "redistribute" in str(error)
        else:
            raise AssertionError("a partial sum was published")
        """,
        master.address,
    )


def test_example_trains_through_a_restart(programs):
    example = programs.launch(sys.executable, EXAMPLES / "training_loop.py")
    output = programs.finish(example, quiet=False)  # The master warns of the death.
    assert "the trainer was killed" in output
    assert output.endswith("the rollout saw 2 runs, and ended with the trainer's last weights\n")


def test_example_reshards_a_generated_model(programs):
    output = programs.finish(programs.launch(sys.executable, EXAMPLES / "weight_sync.py", "tiny"))
    assert output.endswith("28 tensors resharded; the logits are identical\n")

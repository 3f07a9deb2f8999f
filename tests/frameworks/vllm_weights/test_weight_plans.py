"""vLLM's own planner and reload, on a model with the traits of those that only GPUs run."""

from functools import cached_property
from types import SimpleNamespace

import pytest
import torch
from vllm.distributed.weight_transfer import ParamMeta, Replicate, Shard, WeightSource
from vllm.model_executor.layers.attention.attention import set_default_quant_scales
from vllm.model_executor.model_loader.reload.direct import (
    record_checkpoint_layout,
    track_loaded_params,
)
from vllm.model_executor.model_loader.weight_utils import (
    composed_weight_loader,
    default_weight_loader,
)

import tensorferry as ferry
from tensorferry.integrations.vllm.weight_plan import make_plan
from tensorferry.integrations.vllm.weight_protocol import PREFETCHED, WEIGHTS, Request
from tensorferry.integrations.vllm.weight_shards import shards_of
from tensorferry.integrations.vllm.weight_update import IncomingVersion

CONFIG = SimpleNamespace(
    dtype=torch.bfloat16,
    quantization=None,
    sleep_preserve_parameter_names=(),
    word_embeddings_untied_by_checkpoint=False,
)
SHAPES = {"plain": (64, 96), "packed": (64, 96), "padded": (60, 96), "decay": (8,), "wide": (8, 8)}


class Model(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        for name, shape in (SHAPES | {"padded": (64, 96)}).items():
            dtype = torch.float32 if name in ("decay", "wide") else torch.bfloat16
            setattr(self, name, torch.nn.Parameter(torch.zeros(shape, dtype=dtype), False))
        self.padded.fill_on_reload = True
        track_loaded_params(self)
        self.load_weights(weights.items())
        record_checkpoint_layout(self)
        self.process_weights_after_loading()

    def load_weights(self, weights):
        loaded = set()
        for name, tensor in weights:
            if name == "decay":  # As in Mamba's layers.
                composed_weight_loader(default_weight_loader, lambda x: -x.exp())(
                    self.decay, tensor
                )
            else:
                default_weight_loader(getattr(self, name)[: SHAPES[name][0]], tensor)
            loaded.add(name)
        return loaded

    def process_weights_after_loading(self):
        packed = self.packed.t().contiguous()
        self.packed.data = self.packed.data.view(packed.shape).copy_(packed)
        self.padded.copy_(self.padded.flip(0))


def random_weights():
    return {name: torch.randn(shape) for name, shape in SHAPES.items()}


def metadata_of(weights):
    return [ParamMeta(name, each.dtype, each.shape) for name, each in weights.items()]


def assert_same(model, weights):
    torch.testing.assert_close(model.state_dict(), Model(weights).state_dict(), rtol=0, atol=0)


def test_planning_changes_nothing():
    weights = random_weights()
    model = Model(weights)
    plan = make_plan(model, CONFIG, metadata_of(weights))
    assert_same(model, weights)
    assert (set(plan.live), set(plan.cleared)) == ({"plain", "packed", "wide"}, {"padded"})
    assert (set(plan.unplanned), plan.exact) == ({"decay"}, {"decay", "wide"})

    lacking = [meta for meta in metadata_of(weights) if meta.name != "packed"]
    with pytest.raises(ferry.InvalidArgument, match="no tensor for packed"):
        make_plan(model, CONFIG, lacking)
    assert_same(model, weights)


def test_without_a_plan_tensors_are_rounded_unless_the_model_has_a_wider_one():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False, dtype=torch.bfloat16))
    set_default_quant_scales(model[0], register_buffer=True)
    metadata = metadata_of({"0.weight": torch.zeros(2, 2)})
    assert make_plan(model, CONFIG, metadata).unplanned["0.weight"].dtype == torch.bfloat16
    model[0].register_buffer("router_bias", torch.zeros(2))
    assert make_plan(model, CONFIG, metadata).unplanned["0.weight"].dtype == torch.float32


@pytest.mark.parametrize("staging_limit", [0, 1 << 20])
def test_weights_that_are_processed_after_loading(staging_limit):
    weights = random_weights()
    model = Model(weights)
    plan = make_plan(model, CONFIG, metadata_of(weights))
    copies = {"decay": torch.empty(8)} if staging_limit else {}
    with (
        ferry.Master("127.0.0.1:0") as master,
        ferry.Worker("trainer/0", master.address) as trainer,
        ferry.Worker("vllm/0", master.address) as rank,
    ):
        publisher, reader = trainer.join("trainer"), rank.join("trainer")
        for version in 1, 2, 3:
            old = weights
            weights = {
                name: each + (torch.rand_like(each) < 0.2 / 4**version)
                for name, each in old.items()
            }
            request = Request("prefetch", master.address, "trainer", version, 60, staging_limit)
            incoming = IncomingVersion(reader, request, plan, copies)
            rounded = {
                name: each if name in plan.exact else each.bfloat16()
                for name, each in weights.items()
            }
            publisher.publish(WEIGHTS, rounded, version=version)
            assert publisher.recv(PREFETCHED, "vllm/0", step=version) == ""
            assert_same(model, old)
            incoming.check_available()
            incoming.write(model, CONFIG, torch.device("cpu"))
            assert_same(model, weights)


class MeshSource(WeightSource):
    """One of six ranks: two replicas of three uneven shards, of which the last may be empty."""

    WHOLE = {f"w{rows}": torch.randn(rows, 3) for rows in (2, 4, 7, 9)}  # noqa: RUF012

    def __init__(self, rank):
        self._rank = rank

    @cached_property
    def metadata(self):
        mesh = {"owners": range(6), "mesh_shape": (2, 3), "placements": (Replicate(), Shard(0))}
        return [
            ParamMeta(name, each.dtype, each.shape, **mesh) for name, each in self.WHOLE.items()
        ]

    def iter_local(self):
        for name, each in self.WHOLE.items():
            yield name, (*each.chunk(3), each[:0])[self._rank % 3]


def test_each_element_is_published_by_one_rank():
    sums = {name: torch.zeros_like(each) for name, each in MeshSource.WHOLE.items()}
    for rank in range(6):
        shards = shards_of(MeshSource(rank), rank, 6, dict.fromkeys(sums, torch.float32))
        assert shards
        for name, shard in shards.items():
            sums[name].narrow(0, shard.offset[0], len(shard.tensor)).add_(shard.tensor)
    torch.testing.assert_close(sums, MeshSource.WHOLE, rtol=0, atol=0)

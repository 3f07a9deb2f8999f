"""Caches that only GPUs use, laid out in host memory by vLLM's own specs, between real workers."""

import contextlib
import dataclasses

import pytest
import torch
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backends.flashinfer import NVFP4AttentionSpec
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_layout import KVCacheLayout
from waiting import eventually

import tensorferry as ferry
from tensorferry.integrations._settings import Settings
from tensorferry.integrations.vllm.kv_messages import Loan, Orders, Read
from tensorferry.integrations.vllm.kv_worker import KvWorker

BLOCKS, TOKENS, LAYERS, HEADS, WIDTH = 8, 16, 2, 4, 32
SIZES = [(1, 1), (1, 2), (2, 1), (2, 8), (8, 2), (8, 4)]  # With 8 ranks, each head has two copies.


class Attention:
    """A kind of layer. `fields` views its cache as [blocks, shards, ...], as its kernels do."""

    def __init__(self, kind=kv.AttentionSpec, dtype=torch.bfloat16, kernel_tokens=None, **options):
        self.kind, self.dtype, self.kernel_tokens, self.options = (
            kind,
            dtype,
            kernel_tokens,
            options,
        )

    def spec(self, size):
        sizes = {"block_size": TOKENS, "num_kv_heads": max(1, HEADS // size), "head_size": WIDTH}
        return self.kind(dtype=self.dtype, **sizes | self.options)

    def fields(self, spec, cache):
        """Each view, with the number of shards in the whole model."""
        return [(cache.unflatten(0, (BLOCKS, -1)).transpose(1, 2), HEADS)]


class Mla(Attention):
    def __init__(self, **options):
        super().__init__(kv.MLAAttentionSpec, num_kv_heads=1, head_size=576, **options)

    def fields(self, spec, cache):
        return [(cache, 1)]


class SlotsByHead(Attention):
    def spec(self, size):
        spec = super().spec(size)
        slots = {"num_head_slots": 2 * spec.num_kv_heads, "state_content_bytes": 2 * WIDTH}
        return dataclasses.replace(spec, kv_head_major_slots=True, **slots)

    def fields(self, spec, cache):
        return [(cache.unflatten(1, (-1, 2)), HEADS)]


class Planes(Attention):
    """All keys, and then all values. vLLM does not say where one head is."""

    def spec(self, size):
        spec = super().spec(size)
        width = 2 * WIDTH * spec.num_kv_heads
        return dataclasses.replace(spec, num_head_slots=2, state_content_bytes=width)

    def fields(self, spec, cache):
        return [(cache.unflatten(-1, (spec.num_kv_heads, -1)).movedim(3, 1), HEADS)]


class Nvfp4(Attention):
    def spec(self, size):
        heads = max(1, HEADS // size)
        return NVFP4AttentionSpec(
            block_size=TOKENS,
            num_kv_heads=heads,
            head_size=WIDTH,
            dtype=torch.uint8,
            num_head_slots=2 * heads,
            state_content_bytes=WIDTH // 2 + WIDTH // 16,
        )

    def fields(self, spec, cache):
        return [(view, HEADS) for view in spec.split(cache).values()]


class Mamba2:
    heads, groups, state, kernel_tokens = 8, 2, 8, None

    def spec(self, size):
        shapes = mamba_utils.MambaStateShapeCalculator.mamba2_state_shape(
            size, self.heads * WIDTH, self.groups, self.heads, WIDTH, self.state, conv_kernel=4
        )
        spec = kv.MambaSpec(TOKENS, shapes, (torch.bfloat16, torch.float32))
        return mamba_utils.create_conv_temporal_state_spec(spec, self.channels(shapes[1][0]))

    def channels(self, heads):
        shared = self.state * max(1, heads * self.groups // self.heads)
        return {"x": heads * WIDTH, "B": shared, "C": shared}

    def fields(self, spec, cache):
        conv, temporal = spec.split_states(cache)
        conv = conv if mamba_utils.is_conv_state_dim_first() else conv.transpose(1, 2)
        x, *shared = conv.split(list(self.channels(temporal.shape[1]).values()), 1)
        fields = [(x.unflatten(1, (-1, WIDTH)), self.heads), (temporal, self.heads)]
        return fields + [(each.unflatten(1, (-1, self.state)), self.groups) for each in shared]


class Rank:
    """The cache of one rank. As in vLLM, its groups overlay each other in one buffer."""

    def __init__(self, kinds, layout, rank, size):
        self.kinds, self.rank, self.size = kinds, rank, size
        specs = [kind.spec(size) for kind in kinds]
        page = max(spec.page_size_bytes for spec in specs)
        if len(specs) > 1:
            specs = [dataclasses.replace(spec, page_size_padded=page) for spec in specs]
        self.raw = torch.full((LAYERS * BLOCKS * page,), 7, dtype=torch.int8)
        self.caches, groups = {}, []
        manager = kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        for group, (kind, spec) in enumerate(zip(kinds, specs, strict=True)):
            names = [f"layers.{group}{layer}" for layer in range(LAYERS)]
            strides = kv.compute_layout_strides(spec, BLOCKS, LAYERS, KVCacheLayout[layout])
            placed = kv.KVCacheTensor(self.raw.numel(), names, *strides[:2])
            views = kv.create_kv_cache_views(
                self.raw, spec, BLOCKS, KVCacheLayout[layout], placed, kind.kernel_tokens
            )
            self.caches |= zip(names, views, strict=True)
            groups.append(kv.KVCacheGroup(dict.fromkeys(names, spec), manager, TOKENS))
        self.config = kv.KVCacheConfig(BLOCKS, [], groups, kv_cache_layout=layout)

    def fill(self, index):
        """Writes this rank's share of the whole model's state into each group's blocks."""
        random = torch.Generator().manual_seed(0)
        for kind, group, blocks in zip(self.kinds, self.config.kv_cache_groups, index, strict=True):
            for name, spec in group.kv_cache_specs.items():
                for view, shards in kind.fields(spec, self.caches[name]):
                    bits = view.view(getattr(torch, f"int{8 * view.element_size()}"))
                    shape = len(blocks), shards, *view.shape[2:]
                    whole = torch.randint(128, shape, generator=random, dtype=bits.dtype)
                    first = self.rank * shards // self.size
                    bits[blocks] = whole[:, first : first + view.shape[1]]
        return self


@pytest.fixture(scope="module")
def master():
    with ferry.Master("127.0.0.1:0", heartbeat_misses=100) as running:
        yield running


@pytest.fixture
def hand_over(master):
    def start(cache):
        worker = KvWorker(
            Settings.read({"master": master.address}),
            cache.caches,
            cache.config,
            role="kv_both",
            stage=0,
            rank=cache.rank,
            size=cache.size,
            lease_ttl=3600,
        )
        stack.callback(worker.close)
        return worker

    def run(kinds, layout, sizes, misled=False):
        """Returns whether every rank's read succeeded."""
        index = [[5, 1, 2], [7]][: len(kinds)]
        out_index = [[3, 7, 4], [1]][: len(kinds)]
        sources = [Rank(kinds, layout, rank, sizes[0]).fill(index) for rank in range(sizes[0])]
        targets = [Rank(kinds, layout, rank, sizes[1]) for rank in range(sizes[1])]
        lenders, readers = list(map(start, sources)), list(map(start, targets))
        loan = Loan(ferry.make_ticket(3600), (tuple(lender.name for lender in lenders),))
        for lender in lenders:
            lender.update_leases(Orders(lend={"r": (loan.ticket, [1, 2, 5, 7])}))
        failed = False
        for reader in readers:
            eventually(lambda r=reader: set(loan.owners[0]) <= set(r._membership.current.members()))
            if misled:
                wrong = Loan(ferry.make_ticket(1e-6), (loan.owners[0][:1],))
                reader.load(Orders(read={"wrong": Read(wrong, index, out_index)}))
                assert await_results(reader, "failed_recving")
            reader.update_leases(Orders(claim=[loan]))
            reader.load(Orders(read={"r": Read(loan, index, out_index)}))
            failed |= bool(await_results(reader, "finished_recving").failed_recving)
        assert not any(lender.take_results().finished_sending for lender in lenders)
        for reader in readers:
            reader.update_leases(Orders(release=[loan]))
        for lender in lenders:
            await_results(lender, "finished_sending", readers)
            assert lender.stats.is_empty()
        for target in targets:
            expected = Rank(kinds, layout, target.rank, target.size)
            assert torch.equal(target.raw, (expected if failed else expected.fill(out_index)).raw)
        return not failed

    with contextlib.ExitStack() as stack:
        yield run


def await_results(worker, kind, others=()):
    def poll():
        for other in others:
            other.take_results()
        results = worker.take_results()
        return getattr(results, kind) and results

    return eventually(poll)


@pytest.fixture(params=["DS", "SD"])
def conv_layout(request, monkeypatch):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", request.param)
    mamba_utils.get_conv_state_layout.cache_clear()
    assert mamba_utils.is_conv_state_dim_first() == (request.param == "DS")
    yield
    mamba_utils.get_conv_state_layout.cache_clear()


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
def test_every_layout(hand_over, layout, sizes):
    assert hand_over([Attention()], layout, sizes)


def test_a_request_that_names_too_few_owners_does_not_affect_the_next(hand_over):
    assert hand_over([Attention()], "LBHNC", (2, 4), misled=True)


FORMATS = {
    "fp8": Attention(dtype=torch.float8_e4m3fn),
    "narrower values": Attention(head_size_v=WIDTH // 2),
    "kernel blocks": Attention(kernel_tokens=4),
    "MLA": Mla(),
    "compressed and padded MLA": Mla(tokens_per_state=4, alignment=4096),
    "slots by head": SlotsByHead(),
    "NVFP4": Nvfp4(),
}


@pytest.mark.parametrize("sizes", [(1, 8), (8, 2)], ids=str)
@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC"])
@pytest.mark.parametrize("name", FORMATS)
def test_page_formats(hand_over, name, layout, sizes):
    assert hand_over([FORMATS[name]], layout, sizes)


@pytest.mark.usefixtures("conv_layout")
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_attention_beside_mamba(hand_over, sizes):
    assert hand_over([Attention(kernel_tokens=8), Mamba2()], "LBHNC", sizes)


@pytest.mark.parametrize("sizes", [(1, 1), (1, 2), (2, 1), (4, 1), (8, 4)], ids=str)
def test_pages_that_cannot_be_split_move_only_whole(hand_over, sizes):
    assert hand_over([Planes()], "LBHNC", sizes) == (sizes[0] == sizes[1] or min(sizes) >= HEADS)

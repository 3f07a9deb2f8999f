"""The types of the names that Python blocks take from their scenes."""

IMPORTS = (
    "import asyncio, collections.abc as abc, math, signal, typing, numpy as np, "
    "numpy.typing as npt, torch, tensorferry as ferry"
)

_ARRAY = "npt.NDArray[np.float32]"
_MODULE = "torch.nn.Module"
_LAYERS = "list[torch.Tensor]"

EVERYWHERE = {
    "client": "ferry.Client",
    "graph": "ferry.Graph",
    "layers": _LAYERS,
    "master": "str",
    "model": _MODULE,
    "optimizer": "torch.optim.Optimizer",
    "rollout": _MODULE,
    "session": "ferry.Session",
    "ticket": "str",
    "worker": "ferry.Worker",
}

BY_PAGE = {
    "README.md": {
        "batches": f"list[{_ARRAY}]",
        "step": "abc.Callable[[torch.Tensor], None]",
        "trainer": _MODULE,
    },
    "blocks.md": {
        "my_layers": _LAYERS,
        "pool": "ferry.Pool",
        "remote": "ferry.RemotePool",
        "route": "abc.Callable[[str], None]",
    },
    "broadcast.md": {"gradient": "torch.Tensor", "weights": "torch.Tensor"},
    "deltas.md": {
        "agree_on": "abc.Callable[[int], None]",
        "generate": f"abc.Callable[[{_MODULE}], None]",
        "step": "int",
    },
    "graphs.md": {"index": "str", "rows": "str"},
    "jobs.md": {
        "load_images": f"abc.Callable[[int, int], {_ARRAY}]",
        "load_labels": f"abc.Callable[[int, int], {_ARRAY}]",
        "step": "abc.Callable[[torch.Tensor, torch.Tensor], None]",
        "trainer": "ferry.Worker",
    },
    "monitoring.md": {"token": "str"},
    "python.md": {"images": "npt.NDArray[np.uint8]"},
    "ray.md": {"rollout": "typing.Any", "weights": "typing.Any"},
    "torchft.md": {
        "load_state_dict": "abc.Callable[[dict[str, object]], None]",
        "state_dict": "abc.Callable[[], dict[str, object]]",
    },
    "vllm-weights.md": {"rank": "int", "url": "str"},
    "weights.md": {
        "D": "int",
        "N": "int",
        "load_weights": "abc.Callable[[abc.Iterable[tuple[str, torch.Tensor]]], None]",
        "n": "int",
        "qkv": "torch.Tensor",
        "rank": "int",
        "step": "int",
        "train": f"abc.Callable[[{_MODULE}], None]",
    },
}

"""Refuses tensors that vLLM's loaders would take, although they leave old or wrong weights."""

import math
from collections import defaultdict
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload.bake import Targets, trace_loads
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from ..._errors import InvalidArgument

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def target_of(write: Any) -> str:
    """The name of the parameter that one write of vLLM's plan fills."""
    return f"{write.module}.{write.tensor}" if write.module else str(write.tensor)


def check_plan(model: Any, model_config: Any, loads: Any) -> None:
    """The model must be in the reload in which vLLM made the plan."""
    views: dict[tuple[str, str], list[torch.Tensor]] = defaultdict(list)
    for name, entry in loads.entries.items():
        if entry.writes:
            _check_not_larger(model, entry)
            for write, (_, view) in zip(entry.writes, loads.get_dest(name), strict=True):
                views[write.module, write.tensor].append(view)

    targets = Targets(model)
    unplanned = {
        name: ParamMeta(name, entry.dtype, entry.shape)
        for name, entry in loads.entries.items()
        if entry.writes is None
    }
    copies = trace_loads(model, unplanned, targets).copies if unplanned else {}
    if not all(map(copies.get, unplanned)):
        return  # Nothing says where some tensors go. vLLM checks again as the reload ends.
    written = {copy.storage for each in copies.values() for copy in each}

    missing = []
    for (module, key), parts in views.items():
        tensor = targets.by_name[module, key].real
        may_be_padded = "scale" in key or _is_padded(model.get_submodule(module), tensor)
        if _storage_of(tensor) not in written and not may_be_padded and _has_rest(tensor, parts):
            missing.append(f"a part of {module}.{key}")
    written |= {_storage_of(parts[0]) for parts in views.values()}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    missing += [
        name
        for name in vars(model).get("_required_params") or weight_names(model)
        if name in parameters and _storage_of(parameters[name]) not in written
        if not any(fnmatchcase(name, each) for each in model_config.sleep_preserve_parameter_names)
    ]
    _refuse(missing)


def weight_names(model: Any) -> list[str]:
    """The parameters that any checkpoint has. Tied ones count once."""
    return [name for name, _ in model.named_parameters() if name.endswith(".weight")]


def check_layers_loaded(model: Any, names: Collection[str]) -> None:
    """Call it before a reload by layers ends, which would only warn. `names` are from before it."""
    missing = []
    for name in names:
        layer = model.get_submodule(name.removesuffix(".weight"))
        info = get_layerwise_info(layer)
        if info.can_load():
            needed = 1 if _is_padded(layer, layer.weight) else layer.weight.numel()
            if info.load_numel < needed:
                missing.append(f"a part of {name}" if info.load_numel else name)
    _refuse(missing)


def _check_not_larger(model: Any, entry: Any) -> None:
    """A linear layer's loader cuts its slice out of a tensor of any larger shape."""
    layers = [model.get_submodule(write.module) for write in entry.writes]
    if all(
        isinstance(each, LinearBase) and not getattr(each, "padding_size", 0) for each in layers
    ):
        taken = sum(math.prod(stop - start for start, stop in box) for box in entry.boxes)
        if taken * max(each.tp_size for each in layers) < math.prod(entry.shape):
            raise InvalidArgument(
                f"the trainer's {entry.name} has the shape {list(entry.shape)}, which is larger "
                "than the server's"
            )


def _is_padded(layer: Any, tensor: torch.Tensor) -> bool:
    return isinstance(layer, VocabParallelEmbedding) or getattr(tensor, "fill_on_reload", False)


def _has_rest(tensor: torch.Tensor, parts: list[torch.Tensor]) -> bool:
    """Whether it has elements outside its parts, other than padding, which is zero."""
    if sum(each.nbytes for each in parts) >= tensor.nbytes:
        return False
    return _count_nonzero(tensor) > sum(map(_count_nonzero, parts))


def _count_nonzero(tensor: torch.Tensor) -> int:
    return int(tensor.detach().view(_INTEGERS[tensor.itemsize]).count_nonzero())


def _storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _refuse(missing: list[str]) -> None:
    if missing:
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        raise InvalidArgument(
            f"the trainer has no tensor for {', '.join(sorted(missing)[:5])}{more}"
        )

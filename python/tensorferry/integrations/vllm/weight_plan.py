"""Finds where each of the trainer's tensors goes in one rank's model, which it leaves unchanged."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload import check_plannable, plan_loads, start_reload
from vllm.model_executor.model_loader.reload.direct import loadable_tensors

from ..._errors import InvalidArgument
from ..._tensors.shards import Shard
from .weight_checks import check_plan, target_of
from .weight_protocol import published_dtype

_logger = init_logger("vllm.tensorferry")
# Every attention layer has these float32 buffers, which no checkpoint fills directly.
_ATTENTION_SCALES = ("._q_scale", "._k_scale", "._v_scale", "._prob_scale")


@dataclass
class Plan:
    live: dict[str, list[Shard]] = field(default_factory=dict)
    """Views of the parameters, which a prefetch may compare with."""
    cleared: dict[str, list[Shard]] = field(default_factory=dict)
    """Views of those that vLLM zeroes as a reload starts. They can be filled only after that."""
    unplanned: dict[str, ParamMeta] = field(default_factory=dict)
    """What `load_weights` takes whole, in the dtype in which it is published."""
    targets: set[str] = field(default_factory=set)
    """The parameters of all the views."""
    exact: set[str] = field(default_factory=set)
    """The tensors that must not be rounded to the model's dtype."""

    @property
    def unplanned_bytes(self) -> int:
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in self.unplanned.values())


def make_plan(model: Any, model_config: Any, metadata: list[ParamMeta]) -> Plan:
    """Raises `InvalidArgument` if vLLM's plan shows that the tensors do not fit the model."""
    plan, dtype = Plan(), model_config.dtype
    tensors = dict(loadable_tensors(model))
    has_wider = any(
        each.is_floating_point() and each.itemsize > dtype.itemsize
        for name, each in tensors.items()
        if not name.endswith(_ATTENTION_SCALES)
    )
    rounded = [ParamMeta(m.name, published_dtype(m.dtype, dtype), m.shape) for m in metadata]
    # vLLM warns of each cast that it traces. Quantized loaders may depend on their scales' dtypes.
    loads = _plan_loads(model, model_config, metadata if model_config.quantization else rounded)
    for meta, rounded_meta in zip(metadata, rounded, strict=True):
        if loads and loads.get_boxes(meta.name) is None:
            continue  # It belongs to other ranks, or is tied to another.
        if loads and (shards := _shards_of(meta, loads.get_dest(meta.name))):
            targets = set(map(target_of, loads.entries[meta.name].writes))
            is_cleared = any(getattr(tensors[each], "fill_on_reload", False) for each in targets)
            (plan.cleared if is_cleared else plan.live)[meta.name] = shards
            plan.targets |= targets
            if any(each.tensor.dtype != dtype for each in shards):
                plan.exact.add(meta.name)
        elif has_wider:
            plan.unplanned[meta.name] = meta
            plan.exact.add(meta.name)
        else:
            plan.unplanned[meta.name] = rounded_meta
    return plan


def _plan_loads(model: Any, model_config: Any, metadata: list[ParamMeta]) -> Any:
    """vLLM's own plan, or None for a model that can have none."""
    try:
        check_plannable(model)
    except RuntimeError as error:
        _logger.info("All weights will go through load_weights: %s", error)
        return None
    with _unchanged(model):
        start_reload(model)
        try:
            loads = plan_loads(model, metadata)
        except RuntimeError as error:
            # Its cause is a loader's own error, unless the loader merely cannot be traced.
            refusal = error.__cause__
            if refusal is not None and refusal.__cause__ is None:
                raise InvalidArgument(
                    f"vLLM's loader refuses the trainer's names or shapes: {refusal!r}"
                ) from error
            _logger.info("All weights will go through load_weights: %s", error)
            return None
        check_plan(model, model_config, loads)
    return loads


def _shards_of(meta: ParamMeta, parts: list[tuple[Any, torch.Tensor]] | None) -> list[Shard] | None:
    """None unless a fetch can fill each part: its view needs the shape of its box."""
    shards = []
    for box, tensor in parts or ():
        shape = tuple(stop - start for start, stop in box)
        are_floats = tensor.is_floating_point() and meta.dtype.is_floating_point
        if tensor.shape != shape or not (are_floats or tensor.dtype == meta.dtype):
            return None
        shards.append(Shard(tensor.detach(), [start for start, _ in box], meta.shape))
    return shards or None


@contextlib.contextmanager
def _unchanged(model: Any) -> Iterator[None]:
    """vLLM plans only within a reload, which changes layouts and lets loaders write."""
    before = [(tensor, tensor.data, dict(vars(tensor))) for _, tensor in loadable_tensors(model)]
    held = [
        value
        for module in model.modules()
        for values in (vars(module), module._parameters, module._buffers)
        for value in values.values()
        if isinstance(value, torch.Tensor) and value.layout == torch.strided
    ]
    try:
        with _SkipWrites({each.untyped_storage()._cdata for each in held}):
            yield
    finally:
        for tensor, data, attributes in before:
            tensor.data = data
            vars(tensor).update(attributes)


class _SkipWrites(TorchDispatchMode):
    """Leaves out the in-place operations on the given storages."""

    def __init__(self, storages: set[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = storages

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for place, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[place] if place < len(args) else kwargs.get(argument.name)
                if self._protects(value):
                    return value
        return func(*args, **kwargs)

    def _protects(self, value: object) -> bool:
        return (
            isinstance(value, torch.Tensor)
            and not value.is_meta
            and value.untyped_storage()._cdata in self._storages
        )

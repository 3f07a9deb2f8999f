"""What must be equal on two servers for one to use the other's cache."""

import os
from collections.abc import Mapping
from typing import Any

import vllm
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from ..._errors import InvalidArgument

_REMEDIES = {
    "model": "; if both are the same weights, give both servers the same model_id setting",
    "block size": "; give both servers the same --block-size",
}


def describe_format(config: Any, cache_config: Any, model_id: str | None) -> dict[str, str]:
    """For a worker, since the scheduler does not know the layouts."""
    model = config.model_config
    speculation = config.speculative_config
    draft = speculation.draft_model_config if speculation else None
    groups = cache_config.transfer_groups
    # Of a recurrent group only the last state moves, so its block size does not matter.
    paged = [group for group in groups if not issubclass(group.manager_cls, MambaManager)]
    facts = {
        "model": model_id or _name_of(model),
        "draft model": draft and (model_id or _name_of(draft)),
        "architecture": model.architecture,
        "position encoding": getattr(model.hf_text_config, "rope_parameters", None),
        "quantization": model.quantization,
        "dtype": model.dtype,
        "cache dtype": config.cache_config.cache_dtype,
        "sliding window's cache dtype": config.cache_config.sliding_window_cache_dtype,
        "cache layout": cache_config.kv_cache_layout,
        "convolution state layout": len(paged) < len(groups) and get_conv_state_layout(),
        "list of cache groups": [group.manager_cls.__name__ for group in groups],
        "block size": [group.block_size for group in paged],
        "vLLM version": vllm.__version__,
    }
    return {name: _as_text(value) for name, value in facts.items()}


def check_format(theirs: Mapping[str, str], ours: Mapping[str, str]) -> None:
    differences = [
        f"{name} is {theirs.get(name)!r} there and {value!r} here{_REMEDIES.get(name, '')}"
        for name, value in ours.items()
        if theirs.get(name) != value
    ]
    if differences:
        raise InvalidArgument(f"the prefill server differs. The {'. The '.join(differences)}")


def _name_of(model: Any) -> str:
    name: str = os.path.realpath(model.model) if os.path.exists(model.model) else model.model
    return f"{name}@{model.revision}" if model.revision else name


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return str(value or "none").removeprefix("torch.")

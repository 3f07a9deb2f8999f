"""A `torch.nn.Module` as the tensors to send or to fill."""

import itertools
import sys
from collections.abc import Callable
from typing import Any

from .._errors import InvalidArgument
from .dtensor import is_dtensor


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def tensors_of(value: Any) -> Any:
    """A module's state dict, and anything else as it is."""
    return _without_none(value.state_dict()) if is_module(value) else value


def destination_of(out: Any) -> tuple[Any, Callable[[], None] | None]:
    """What to fill for `out`, and for a module what to call then."""
    if not is_module(out):
        return out, None
    state = out.state_dict()

    def load_copies() -> None:
        # Only now, since the module may have moved its tensors meanwhile.
        own = {_storage_of(each) for each in itertools.chain(out.parameters(), out.buffers())}
        tensor = sys.modules["torch"].Tensor
        copies = [
            name
            for name, value in state.items()
            if hasattr(value, "shape")
            and not (isinstance(value, tensor) and _storage_of(value) in own)
        ]
        try:
            if copies:
                out.load_state_dict(state)
        except RuntimeError as error:
            raise InvalidArgument(
                f"the model's state dict has copies, such as {copies[0]!r}, and the model cannot "
                f"load them back, so it is only partly updated: {error}"
            ) from error

    return _without_none(state), load_copies


def _without_none(state: dict[str, Any]) -> dict[str, Any]:
    """A layer's `get_extra_state` may give None."""
    return {name: value for name, value in state.items() if value is not None}


def _storage_of(tensor: Any) -> int:
    local = tensor.detach().to_local() if is_dtensor(tensor) else tensor
    return (
        int(local.untyped_storage()._cdata) if local.layout == sys.modules["torch"].strided else 0
    )

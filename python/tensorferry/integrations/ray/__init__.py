"""A tensor transport for Ray Direct Transport: see docs/ray.md."""

import contextlib

__all__ = ["register"]


def register() -> None:
    """Makes `tensor_transport="tensorferry"` known to Ray in this process. Repeatable.

    Call it before defining the actors that name the transport. It starts nothing.
    """
    # The master's actor imports this package too, and has no use for PyTorch.
    import torch
    from ray.experimental import register_tensor_transport

    from ._transport import NAME, Transport

    with contextlib.suppress(ValueError):  # Ray refuses a name that it already has.
        register_tensor_transport(NAME, ["cpu", "cuda"], Transport, torch.Tensor)

"""What the trainer tells vLLM's ranks during a weight update.

vLLM gives an engine one call that works while the server generates, `init_weight_transfer_engine`.
So that call carries each `Action`, and the ranks answer with Tensorferry messages.
"""

from dataclasses import dataclass, field
from typing import Literal

import torch
from vllm.distributed.weight_transfer.base import WeightTransferInitInfo, WeightTransferUpdateInfo

BACKEND = "tensorferry"
CONNECT_TIMEOUT = 30.0  # Seconds. A server does not generate while it connects.

# Publications of the trainer.
WEIGHTS = "weights"
METADATA = "metadata"  # The name, dtype and shape of each tensor, as the trainer has it.

# Messages from each of vLLM's ranks, whose step is the version.
PLANNED = "planned"
PREFETCHED = "prefetched"
APPLIED = "applied"

# `cast=True` converts among these and the float8 dtypes.
ORDINARY_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Action = Literal[
    "prefetch", "begin", "abandon", "check_old", "check_new", "invalidate", "end", "leave"
]


@dataclass
class Request(WeightTransferInitInfo):
    action: Action
    master: str
    session: str
    """Each start of a trainer has its own. It is also the job of the trainer's workers."""
    version: int
    timeout: float
    staging_limit: int
    token: str | None = field(default=None, repr=False)
    server: int = 0
    """The place of this server's client among the trainer's."""
    url: str | None = None
    """Where the trainer reaches this server, if it does so over HTTP."""
    paused: bool = False
    """Whether the server's pause is the update's own, which must end with a resume."""
    label: str | None = None
    """What vLLM calls the weight version."""


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):
    session: str
    version: int


def dtype_named(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    return dtype


def published_dtype(own: torch.dtype, served: torch.dtype) -> torch.dtype:
    """A wider float is rounded before it is published, since most steps then leave it as it was."""
    return served if own in ORDINARY_FLOATS and own.itemsize >= served.itemsize else own

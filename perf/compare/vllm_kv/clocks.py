"""Figures that the servers write and the driver reads, through a mapped file."""

import os
from typing import Any

import numpy as np

VARIABLE = "COMPARE_CLOCKS"
CONNECTORS = "tensorferry", "nixl"
ROLES = "kv_producer", "kv_consumer"
IN_CALLS, LONGEST_CALL, HAND_OVER = range(3)


def open_clocks(create: bool = False) -> Any:
    """Seconds, by connector, role and figure."""
    shape = len(CONNECTORS), len(ROLES), 3
    return np.asarray(np.memmap(os.environ[VARIABLE], "f8", "w+" if create else "r+", shape=shape))

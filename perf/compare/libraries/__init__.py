"""Measures Tensorferry and its peers from Python, on equal terms, over TCP on loopback.

The loops in `workloads` own the buffers, the clock and the checks. A `*_driver` only moves bytes.
"""

from .catalog import version_of
from .measurement import measure

__all__ = ["measure", "version_of"]

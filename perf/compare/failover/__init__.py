"""Measures how long a transfer stalls when one of its NICs is cut."""

from .stall import Cut, stall_seconds

__all__ = ["Cut", "stall_seconds"]

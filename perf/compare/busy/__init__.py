"""Makes the cores scarce, and times Python's round trips on them."""

from .scarcity import busy_loops, cpu_quota

__all__ = ["busy_loops", "cpu_quota"]

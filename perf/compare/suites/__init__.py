"""Each module is a suite of scripts/compare, and lists its `targets()`."""

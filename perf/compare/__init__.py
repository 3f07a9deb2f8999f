"""Measures Tensorferry beside its baselines. scripts/compare runs it."""

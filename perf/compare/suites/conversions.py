"""Casts and transposes between two processes, beside one PyTorch thread."""

from ..target import Target


def targets() -> list[Target]:
    return []

"""Transfers from mapped memory, beside memcpy."""

from ..target import Target


def targets() -> list[Target]:
    return []

"""Small round trips on busy cores, beside a plain socket."""

from ..target import Target


def targets() -> list[Target]:
    return []

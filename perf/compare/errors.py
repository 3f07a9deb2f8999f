"""The two ways in which a measurement fails."""


class Unavailable(Exception):
    """The library is not installed, or cannot run here."""


class WrongBytes(RuntimeError):
    """The library ran, but what arrived is not what was sent."""

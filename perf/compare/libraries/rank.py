"""One process's place in a measurement."""

from multiprocessing.connection import Connection
from typing import Any

from .plan import SENDER, Plan


class Rank:
    """Its line to the other rank is a Unix socket, which is silent while the clock runs."""

    def __init__(self, plan: Plan, number: int, line: int) -> None:
        self.plan = plan
        self.number = number
        self.other = 1 - number
        self.sends = number == SENDER
        self._line = Connection(line)

    def exchange(self, value: object = None) -> Any:
        """Waits for the other rank to call it too, and returns that rank's small value."""
        self._line.send(value)
        return self._line.recv()

"""What a measurement and its two processes agree on."""

from dataclasses import dataclass
from pathlib import Path

# The ranks are named by the way that the bytes go, whichever of them starts a transfer.
SENDER, RECEIVER = 0, 1
WRONG_BYTES_STATUS = 65


@dataclass(frozen=True)
class Plan:
    library: str
    work: str
    size: int
    window: int
    seconds: float
    folder: str
    encrypted: bool

    @property
    def time_limit(self) -> float:
        return 90 + 2 * self.seconds

    @property
    def figure_file(self) -> Path:
        return Path(self.folder, "figure")

    def log_file(self, rank: int) -> Path:
        return Path(self.folder, f"log-{rank}")

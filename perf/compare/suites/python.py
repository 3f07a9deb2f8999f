"""What Python adds to a transfer, beside C++, NumPy and torch.multiprocessing."""

from ..target import Target


def targets() -> list[Target]:
    return []

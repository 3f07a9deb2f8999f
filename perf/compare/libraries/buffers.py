"""The memory that every library moves, and the stamps that show that it moved."""

import numpy as np
from numpy.typing import NDArray

from ..errors import WrongBytes

Array = NDArray[np.int64]
STAMP_EVERY = 16 << 10


class Buffers:
    """Reused buffers of `size` bytes: rows of one array, so that one registration will do."""

    def __init__(self, rows: int, size: int) -> None:
        # Filling it touches every page. NumPy asks for huge ones, as `tensorferry bench` does.
        self.array: Array = np.full((rows, size // 8), -1, np.int64)
        self.stamps: Array = self.array[:, :: STAMP_EVERY // 8]


def check(stamps: Array, expected: int | Array) -> None:
    if not (stamps == expected).all():
        raise WrongBytes("wrong bytes arrived")

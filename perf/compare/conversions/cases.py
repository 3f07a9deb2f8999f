"""What is converted. Both processes and the suite read this list."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    """One with two dtypes is a fetch from a snapshot, and any other a send."""

    name: str
    shape: tuple[int, int]
    source_dtype: str
    destination_dtype: str
    transposed: str = ""

    @property
    def casts(self) -> bool:
        return self.source_dtype != self.destination_dtype


CASES = [
    Case(f"A fetch that casts, float32 to {dtype}", (4096, 8192), "float32", dtype)
    for dtype in ("bfloat16", "float16", "float8_e4m3fn")
] + [
    Case(f"A transposed {side}, {rows}x{columns} {dtype}", (rows, columns), dtype, dtype, side)
    for side in ("source", "destination")
    for rows, columns, dtype in ((4096, 4096, "float32"), (5000, 7001, "bfloat16"))
]

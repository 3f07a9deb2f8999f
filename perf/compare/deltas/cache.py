"""Where the versions are kept, so that no training competes with a measurement."""

import json
import math
from pathlib import Path

MODEL = "distilbert/distilgpt2"
RATES = "1e-6", "1e-5"
DENSE = "dense"
# How many consecutive steps there are of each change, which is a learning rate or DENSE.
STEPS = dict.fromkeys(RATES, 4) | {DENSE: 2}

FOLDER = Path(__file__).parents[3] / "build" / "delta-steps"
SHAPES = FOLDER / "shapes.json"  # Written last, so it also says that the rest is complete.


def step_file(change: str, number: int) -> Path:
    """It holds the float32 tensors end to end, in the order of SHAPES."""
    return FOLDER / f"{change}-{number}.bin"


def version_file(change: str, version: int) -> Path:
    """Versions walk the steps back and forth. A step back changes the same elements."""
    last = STEPS[change] - 1
    return step_file(change, abs((version + last) % (2 * last) - last))


def shapes() -> dict[str, list[int]]:
    return dict(json.loads(SHAPES.read_text()))


def elements() -> int:
    return sum(math.prod(shape) for shape in shapes().values())


def model_bytes() -> int:
    """In bfloat16."""
    return 2 * elements()

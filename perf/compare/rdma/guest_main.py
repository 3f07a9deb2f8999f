"""The guest's program: it is the reader, and starts the owner."""

import importlib
import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

from ..errors import WrongBytes
from ..libraries.plan import WRONG_BYTES_STATUS
from . import measurements
from .end import End


def run(end: End, result: str, library: str, measurement: str, *numbers: str) -> None:
    """Skips the libraries' teardown, which can crash or wait for a peer that has gone."""
    try:
        driver = importlib.import_module(f"{__package__}.{library}_driver").Driver(end)
        figures = getattr(measurements, measurement)(end, driver, *map(int, numbers))
        if not end.owns:
            Path(result).write_text(json.dumps(figures))
        end.exchange()
    except Exception as error:
        traceback.print_exc()
        os._exit(WRONG_BYTES_STATUS if isinstance(error, WrongBytes) else 1)
    os._exit(0)


def main(result: str, library: str, measurement: str, *numbers: str) -> None:
    if measurement == "instructions":  # So that an address tells the ends apart.
        Path("/proc/sys/kernel/randomize_va_space").write_text("2")
    ours, theirs = multiprocessing.Pipe()
    arguments = result, library, measurement, *numbers
    spawn = multiprocessing.get_context("spawn")
    spawn.Process(target=run, args=(End(True, theirs), *arguments)).start()
    theirs.close()
    run(End(False, ours), *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The instructions that one more block costs, in all and by function."""

import re
import subprocess
import tempfile
from bisect import bisect
from collections import Counter
from functools import cache
from pathlib import Path

from ..results import Figures
from .guest import BUILD, PROBE, measure

FOLDER = BUILD / "profiles"
Place = tuple[str, str, str]  # The end, the file and the function.


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


@cache
def _functions(path: str) -> list[tuple[int, int, str]]:
    """The start, end and name of each, in order."""
    found = set()
    tables = [[path], ["--dynamic", path]]
    if build := re.search(r"Build ID: (..)(\w+)", _output("readelf", "--notes", path)):
        tables.append([f"/usr/lib/debug/.build-id/{build[1]}/{build[2]}.debug"])
    for table in tables:
        for line in _output(
            "nm", "--demangle", "--print-size", "--defined-only", *table
        ).splitlines():
            start, size, *rest = line.split(maxsplit=3)
            if len(size) > 1:  # Or it has none.
                found.add((int(start, 16), int(start, 16) + int(size, 16), rest[1].split("@")[0]))
    return sorted(found)


class Layout:
    """Where the two ends have their code."""

    def __init__(self, maps: dict[str, str]) -> None:
        self._code = []
        for end, text in maps.items():
            bases: dict[str, int] = {}
            for line in text.splitlines():
                span, access, *_, path = line.split(maxsplit=5)
                start, stop = (int(edge, 16) for edge in span.split("-"))
                base = bases.setdefault(path, start)
                if "x" in access:  # A program at a low address is not relocated.
                    self._code.append((start, stop, end, path, base if base >> 32 else 0))

    def place_of(self, address: int) -> Place:
        for start, stop, end, path, base in self._code:
            if start <= address < stop:
                functions = _functions(path)
                after = bisect(functions, address - base, key=lambda function: function[0])
                named = after > 0 and address - base < functions[after - 1][1]
                return end, Path(path).name, functions[after - 1][2] if named else "(unnamed)"
        return "neither", "", "(unnamed)"


def _profile(line: str, layout: Layout) -> Counter[Place]:
    profile: Counter[Place] = Counter()
    for entry in line.split():
        address, count = map(int, entry.split(":"))
        if (place := layout.place_of(address))[1] != PROBE.name:
            profile[place] += count
    return profile


def _save(profile: Counter[Place], blocks: int, path: Path) -> None:
    files: Counter[tuple[str, ...]] = Counter()
    for place, count in profile.items():
        files[place[:2]] += count
    path.parent.mkdir(exist_ok=True)
    with path.open("w") as out:
        for title, table in ("file", files), ("function, without those that it calls", profile):
            print(f"Instructions for each block, by {title}", file=out)
            for where, count in table.most_common():
                if abs(count) >= blocks / 2:
                    print(f"{count / blocks:9.1f}", *where, sep="  ", file=out)


def instructions_per_block(library: str, few: int, many: int, size: int) -> Figures:
    """The slope between two lengths of list. It leaves the profile in FOLDER."""
    with tempfile.NamedTemporaryFile("r") as counts:
        result = measure(library, "instructions", few, many, size, counts_to=Path(counts.name))
        lines = counts.read().splitlines()[-len(result["runs"]) :]
    layout = Layout(result["maps"])
    reads = [(run, _profile(line, layout)) for run, line in zip(result["runs"], lines, strict=True)]
    # Whatever else happens meanwhile only adds, so the cheapest read of each length counts.
    reads.sort(key=lambda read: read[1].total())
    (short, fixed), (long, profile) = (
        next(read for read in reads if read[0]["blocks"] == count) for count in (few, many)
    )
    profile.subtract(fixed)
    _save(profile, many - few, FOLDER / f"{library}-{size}.txt")
    return {
        "instructions": profile.total() / (many - few),
        "empty_polls": (long["empty_polls"] - short["empty_polls"]) / (many - few),
    }

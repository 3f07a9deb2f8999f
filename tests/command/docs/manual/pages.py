"""Reads the manual's Markdown: its fenced blocks, code spans, links and anchors."""

import collections
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[4]
SCENES = Path(__file__).parent / "scenes"

_FENCE = re.compile(
    r"^(?: *<!-- not run: (?P<reason>[^\n]+?) -->\n+)?"
    r" *(?P<fence>`{3,}|~{3,})(?P<language>[^\n]*)\n(?P<text>.*?)^ *(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)
_SPAN = re.compile(r"`([^`]+)`")


@dataclass(frozen=True)
class Block:
    path: Path
    line: int
    """Of its text's first line."""
    language: str
    text: str
    reason: str | None
    """Why it is not run."""

    def __str__(self):
        return f"{self.path.relative_to(ROOT)}:{self.line}"


class Page:
    def __init__(self, path):
        self.path = path
        self.text = path.read_text()
        self.prose = _FENCE.sub("", self.text)
        self.scene = SCENES / f"{path.stem.lower()}.py"
        self.blocks = [
            Block(
                path,
                self.text.count("\n", 0, found.start("text")) + 1,
                found["language"].strip(),
                textwrap.dedent(found["text"]),
                found["reason"],
            )
            for found in _FENCE.finditer(self.text)
        ]
        self.runnable = [block for block in self.blocks if not block.reason]

    def __str__(self):
        return str(self.path.relative_to(ROOT))

    def links(self):
        text = _SPAN.sub("code", self.prose)
        return re.findall(r"\]\(([^)\s]+)\)", text) + re.findall(r"(?m)^\[.+\]: (\S+)", text)

    def anchors(self):
        """As GitHub makes them."""
        seen = collections.Counter()
        for heading in re.findall(r"(?m)^#+ (.+)", self.prose):
            words = re.sub(r"\]\(.*?\)", "", heading).lower()
            anchor = re.sub(r"[^\w\- ]", "", words).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def spans(text):
    return [" ".join(span.split()) for span in _SPAN.findall(text)]


def all_pages():
    paths = *sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))
    return [Page(path) for path in paths]

"""Draws sync time against link speed."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from .cluster import Link

# The background is transparent, and these have a contrast of 3.5 or more on white and near black.
INK = "#777f89"
COLORS = "#d55e00", "#009e73", "#2f81d8"
MARKERS = "s", "^", "o"
STYLE = {
    "font.size": 11,
    "svg.fonttype": "none",  # Text stays text, which keeps the file small.
    "svg.hashsalt": "deltas",  # The same figures give the same file.
    "axes.spines.top": False,
    "axes.spines.right": False,
} | dict.fromkeys(
    ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), INK
)


def draw(links: Sequence[Link], milliseconds: Mapping[str, Sequence[float]], path: Path) -> None:
    """Each line has a figure for each link. The last link is the unlimited one."""
    # By name, since it is installed only when a plot is wanted.
    pyplot = importlib.import_module("matplotlib.pyplot")
    pyplot.switch_backend("svg")
    speeds = [link.gbit_per_s for link in links if link.gbit_per_s]
    unlimited = 3 * speeds[-1]
    with pyplot.rc_context(STYLE):
        figure, axes = pyplot.subplots(figsize=(6.8, 3.8), layout="constrained")
        for (label, times), color, marker in zip(
            milliseconds.items(), COLORS, MARKERS, strict=True
        ):
            axes.loglog(speeds, times[:-1], color=color, marker=marker, label=label)
            # Dotted, since that link has no place on the scale.
            axes.loglog([speeds[-1], unlimited], times[-2:], ":", color=color, marker=marker)
        axes.set_xticks([*speeds, unlimited], [*(f"{speed:g}" for speed in speeds), "unlimited"])
        axes.yaxis.set_major_locator(pyplot.LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.minorticks_off()
        axes.grid(color=INK, alpha=0.25)
        axes.set(xlabel="Link speed, Gbit/s", ylabel="From publish to the end of fetch, ms")
        axes.legend(frameon=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, transparent=True, metadata={"Date": None})

"""Runs the chosen work, and prints each comparison as a row of a Markdown table."""

import sys
import traceback

import torch
from gpu_cluster import start_cluster
from gpu_timing import Comparison, Speed
from gpu_work import WORK


def _speed(speed: Speed) -> str:
    return f"{speed.seconds * 1e3:.3f} ms, {speed.rate / 1e9:.1f} GB/s"


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _print_comparison(work: str, each: Comparison) -> None:
    ratio = each.ours.rate / each.baseline.rate
    _print_row(
        work,
        _speed(each.ours),
        f"{each.baseline_name}: {_speed(each.baseline)}",
        f"{ratio:.3f}x",
        f"{each.target:g}x",
        "met" if ratio >= each.target else "missed",
    )


def measure_and_print(filters: list[str]) -> int:
    """Returns the exit status. Work that fails does not stop the rest."""
    chosen = [
        name for name in WORK if any(text.lower() in name.lower() for text in filters or [""])
    ]
    if not chosen:
        print("no work has such a name; there are:", *WORK, sep="\n  ", file=sys.stderr)
        return 2
    status = 0
    with start_cluster() as cluster:
        gpus = "one GPU" if cluster.owners_gpu == cluster.gpu else "a GPU each"
        print(
            f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, two processes, {gpus}."
        )
        print("Times are wall-clock medians for one transfer, and ratios are of GB/s.\n")
        _print_row("Work", "Ours", "Baseline", "Ratio", "Target", "Result")
        print("|---|---|---|---|---|---|")
        for name in chosen:
            try:
                for comparison in WORK[name](cluster):
                    _print_comparison(name, comparison)
            except Exception:
                traceback.print_exc()
                _print_row(name, "", "", "", "", "failed")
                status = 1
    return status

"""Measures the GPU targets between two processes, each beside its baseline, and prints a table.

Usage: benchmarks.py [TEXT...]    Measures only the work whose name holds one of the texts.

It needs the installed package and a PyTorch with a GPU, and exits with 77 without those. Nothing
else should use the GPU meanwhile. A missed target is no failure, but an error or a wrong byte is.
"""

import sys

SKIPPED = 77


def reason_to_skip() -> str | None:
    try:
        import torch
    except ImportError as error:
        return f"PyTorch cannot be imported: {error}"
    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} finds no CUDA GPU"
    return None


def main(filters: list[str]) -> int:
    if {"-h", "--help"} & set(filters):
        print(__doc__)
        return 0
    if reason := reason_to_skip():
        print(reason)
        return SKIPPED
    from gpu_report import measure_and_print

    return measure_and_print(filters)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
